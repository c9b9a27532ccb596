// The shapes of the caches that the scenarios move, and a plain model of where their blocks lie.
#pragma once

#include <array>
#include <memory>

#include "../check.h"
#include "kvpool_client/_transfer/native/blocks/layout.h"

namespace kvpool::test {

// Where each of a cache's blocks lies. The addresses count from the start of the cache.
struct Shape {
  explicit Shape(uint64_t block_count) : block_count(block_count) {}

  uint64_t block_count;
  uint64_t cache_bytes = 64;  // No block has the first bytes, or the last.
  std::vector<Run> runs;
  std::vector<Part> parts;  // If there are none, the block is cut into even parts.
  uint64_t payload_bytes = 0, part_count = 0;

  // Gives each block `count` pieces, with `gap` bytes after each. They start `shift` bytes after a
  // 16-byte boundary.
  void add_layer(uint64_t size, uint64_t count = 1, uint64_t gap = 0, uint64_t shift = 0) {
    const uint64_t start = cache_bytes + shift, block_stride = count * (size + gap);
    for (uint64_t i = 0; i < count; ++i)
      runs.push_back({start + i * (size + gap), block_stride, size});
    cache_bytes = (start + block_count * block_stride + 64) / 16 * 16;
  }

  // The stored block's next part. One that another rank holds is not in this cache.
  void add_part(uint64_t size, bool is_held = true) {
    if (is_held) parts.push_back({part_count, payload_bytes, size});
    ++part_count;
    payload_bytes += size;
  }

  uint64_t block_bytes() const {
    uint64_t total = 0;
    for (const Run& run : runs) total += run.size;
    return total;
  }

  std::shared_ptr<const Layout> layout_at(uint64_t address) const {
    std::vector<Run> placed = runs;
    for (Run& run : placed) run.address += address;
    if (!part_count) return std::make_shared<Layout>(placed);
    return std::make_shared<Layout>(placed, parts, payload_bytes, part_count);
  }

  void copy_block(Bytes& to, const Bytes& from, uint64_t block) const {
    for (const Run& run : runs) {
      const uint64_t at = run.address + block * run.block_stride;
      std::memcpy(&to[at], &from[at], run.size);
    }
  }

  void zero_block(Bytes& cache, uint64_t block) const {
    for (const Run& run : runs)
      std::memset(&cache[run.address + block * run.block_stride], 0, run.size);
  }
};

// Two aligned layers, as most models have.
inline Shape plain_shape(uint64_t block_count, uint64_t block_bytes) {
  Shape shape(block_count);
  shape.add_layer(block_bytes / 2);
  shape.add_layer(block_bytes / 2);
  return shape;
}

// Cuts a block at multiples of `unit`. Some parts are empty, and some are another rank's.
inline void add_random_parts(Shape& shape, uint64_t unit, Random& random) {
  uint64_t left = shape.block_bytes() / unit;
  do {
    const bool adds_foreign_part = random.one_in(4);
    if (adds_foreign_part) shape.add_part(random.below(100) * unit, false);
    const bool adds_empty_part = random.one_in(4);
    if (adds_empty_part) shape.add_part(0);
    const bool is_tiny = random.one_in(3);
    const uint64_t wanted = random.between(1, is_tiny ? 12 : left + 1);
    const uint64_t size = std::min(wanted, left);
    shape.add_part(size * unit);
    left -= size;
  } while (left);
}

// Its sizes and addresses are all multiples of 1, 2, 8 or 16. Only the last takes the kernel's fast
// path throughout.
inline Shape random_shape(Random& random) {
  const uint64_t unit = std::array{1, 1, 2, 8, 16, 16}[random.below(6)];
  const auto up_to = [&](uint64_t bytes) { return random.between(1, bytes / unit) * unit; };
  Shape shape(random.between(1, 6));
  for (uint64_t layers = random.between(1, 5); layers; --layers) {
    const bool is_dense = random.one_in(3);
    const uint64_t gap = is_dense ? 0 : up_to(64);
    const uint64_t shift = up_to(16) % 16;
    const uint64_t kind = random.below(8);
    if (kind == 0) {
      shape.add_layer(0);
    } else if (kind == 1) {
      shape.add_layer(up_to(16), 1, gap, shift);
    } else if (kind < 5) {
      shape.add_layer(up_to(40'000), 1, gap, shift);
    } else {
      const uint64_t count = random.between(2, 100);
      shape.add_layer(up_to(400), count, gap, shift);
      if (kind == 7) std::reverse(shape.runs.end() - count, shape.runs.end());
    }
  }
  const bool has_even_parts = random.one_in(4);
  if (!has_even_parts) add_random_parts(shape, unit, random);
  return shape;
}

}  // namespace kvpool::test
