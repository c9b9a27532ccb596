// Where a block's bytes lie in the caller's memory, and how they divide into parts.
//
// A stored block is its payload followed by a trailer: one 8-byte checksum for each part.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <vector>

namespace kvpool {

// A contiguous piece. For block b of a cache, it starts at address + b * block_stride.
struct Run {
  uint64_t address, block_stride, size;
};

struct Part {
  uint64_t index, offset, size;  // In the stored block.
};

class Layout {
 public:
  static constexpr uint64_t kEvenPartBytes = 256 << 10;

  // A caller that holds some of a block's parts. `runs`, end to end, are the bytes of `parts`.
  Layout(std::span<const Run> runs, std::vector<Part> parts, uint64_t payload_bytes,
         uint64_t part_count)
      : parts_(std::move(parts)), payload_bytes_(payload_bytes), part_count_(part_count) {
    cut_at_parts(runs);
  }

  // A whole block in even parts, which do not depend on how the caller's pieces divide it.
  explicit Layout(std::span<const Run> runs) {
    for (const Run& run : runs) payload_bytes_ += run.size;
    do {
      uint64_t offset = part_count_ * kEvenPartBytes;
      parts_.push_back({part_count_++, offset, std::min(kEvenPartBytes, payload_bytes_ - offset)});
    } while (part_count_ * kEvenPartBytes < payload_bytes_);
    cut_at_parts(runs);
  }

  // The inverse of stored_bytes(), for a block in even parts.
  static uint64_t even_payload_bytes(uint64_t stored_bytes) {
    return stored_bytes - 8 * ((stored_bytes + kEvenPartBytes + 7) / (kEvenPartBytes + 8));
  }

  const std::vector<Part>& parts() const { return parts_; }
  uint64_t payload_bytes() const { return payload_bytes_; }
  uint64_t stored_bytes() const { return payload_bytes_ + 8 * part_count_; }
  uint64_t checksum_offset(size_t part) const { return payload_bytes_ + 8 * parts_[part].index; }

  // Calls visit(memory, size) for each piece of a part, in order.
  template <class Visit>
  void for_each_piece(uint64_t block, size_t part, Visit visit) const {
    for (size_t i = part ? run_ends_[part - 1] : 0; i < run_ends_[part]; ++i) {
      const Run& run = runs_[i];
      visit(reinterpret_cast<uint8_t*>(run.address + block * run.block_stride), run.size);
    }
  }

 private:
  void cut_at_parts(std::span<const Run> runs) {
    size_t next = 0;
    Run rest{};
    runs_.reserve(runs.size() + parts_.size());
    for (const Part& part : parts_) {
      if (part.index >= part_count_ || part.offset + part.size > payload_bytes_)
        throw std::invalid_argument("a part lies outside its block");
      for (uint64_t missing = part.size; missing;) {
        while (!rest.size) {
          if (next == runs.size()) throw std::invalid_argument("the runs do not fill the parts");
          rest = runs[next++];
        }
        uint64_t size = std::min(missing, rest.size);
        runs_.push_back({rest.address, rest.block_stride, size});
        rest.address += size, rest.size -= size, missing -= size;
      }
      run_ends_.push_back(runs_.size());
    }
  }

  std::vector<Part> parts_;
  std::vector<Run> runs_;
  std::vector<size_t> run_ends_;
  uint64_t payload_bytes_ = 0, part_count_ = 0;
};

}  // namespace kvpool
