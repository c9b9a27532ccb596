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

constexpr uint64_t kChecksumBytes = sizeof(uint64_t);

// A run is a contiguous range of the caller's memory that every block of a cache has. For block b,
// it starts at address + b * block_stride.
struct Run {
  uint64_t address, block_stride, size;
};

// A part is the range of a block that one checksum covers.
struct Part {
  uint64_t index, offset, size;  // In the stored block.
};

// A stripe is a series of equal, evenly spaced pieces of one part. It keeps the list short for a
// token-major cache, which has a piece for every token.
struct Stripe {
  uint64_t address, block_stride, piece_bytes;
  uint64_t piece_count = 1;
  uint64_t piece_stride = 0;
  bool suits_nic = false;  // It is one piece, cut from a run of at least kSmallestNicPiece bytes.

  uint64_t bytes() const { return piece_bytes * piece_count; }
};

// The map between a stored block and the caller's memory: the block's parts, and the stripes that
// hold each. All blocks of a cache share one.
class Layout {
 public:
  static constexpr uint64_t kEvenPartBytes = 256 << 10;
  // Below this size, a NIC's cost for each piece is more than the cost of gathering it.
  static constexpr uint64_t kSmallestNicPiece = 4096;

  // For a caller that holds only some of a block's parts. `runs`, end to end, are the bytes of
  // `parts`.
  Layout(std::span<const Run> runs, std::vector<Part> parts, uint64_t payload_bytes,
         uint64_t part_count)
      : parts_(std::move(parts)), payload_bytes_(payload_bytes), part_count_(part_count) {
    cut_at_parts(runs);
  }

  // For a whole block. It is cut into parts of kEvenPartBytes, which do not depend on how the
  // caller's pieces divide it.
  explicit Layout(std::span<const Run> runs) {
    for (const Run& run : runs) payload_bytes_ += run.size;
    do {
      uint64_t offset = part_count_ * kEvenPartBytes;
      parts_.push_back({part_count_, offset, std::min(kEvenPartBytes, payload_bytes_ - offset)});
      ++part_count_;
    } while (part_count_ * kEvenPartBytes < payload_bytes_);
    cut_at_parts(runs);
  }

  // The inverse of stored_bytes(), for a block in even parts.
  static uint64_t even_payload_bytes(uint64_t stored_bytes) {
    constexpr uint64_t kStoredPartBytes = kEvenPartBytes + kChecksumBytes;
    const uint64_t part_count = (stored_bytes + kStoredPartBytes - 1) / kStoredPartBytes;
    return stored_bytes - kChecksumBytes * part_count;
  }

  const std::vector<Part>& parts() const { return parts_; }
  uint64_t payload_bytes() const { return payload_bytes_; }
  uint64_t stored_bytes() const { return payload_bytes_ + kChecksumBytes * part_count_; }
  uint64_t checksum_offset(size_t part) const {
    return payload_bytes_ + kChecksumBytes * parts_[part].index;
  }

  // The stripes of a part. End to end, they are its bytes.
  std::span<const Stripe> stripes(size_t part) const {
    const size_t first = part ? stripe_ends_[part - 1] : 0;
    return std::span(stripes_).subspan(first, stripe_ends_[part] - first);
  }

 private:
  // Removes the first run, together with any small ones that continue it in memory.
  static Run take_run(std::span<const Run>& runs) {
    if (runs.empty()) throw std::invalid_argument("the runs do not fill the parts");
    Run run = runs[0];
    for (runs = runs.subspan(1); !runs.empty(); runs = runs.subspan(1)) {
      const Run& next = runs[0];
      const bool continues =
          next.address == run.address + run.size && next.block_stride == run.block_stride;
      if (!continues || std::min(run.size, next.size) >= kSmallestNicPiece) break;
      run.size += next.size;
    }
    return run;
  }

  // Turns the runs into stripes, none of which crosses the end of a part.
  void cut_at_parts(std::span<const Run> runs) {
    Run rest{};
    bool suits_nic = false;
    for (const Part& part : parts_) {
      if (part.index >= part_count_ || part.offset + part.size > payload_bytes_)
        throw std::invalid_argument("a part lies outside its block");
      for (uint64_t missing = part.size; missing;) {
        while (!rest.size) {
          rest = take_run(runs);
          suits_nic = rest.size >= kSmallestNicPiece;
        }
        const uint64_t size = std::min(missing, rest.size);
        const Stripe piece{rest.address, rest.block_stride, size, 1, 0, suits_nic};
        const bool is_first = missing == part.size;
        if (!is_first && can_extend(stripes_.back(), piece))
          extend(stripes_.back(), piece);
        else
          stripes_.push_back(piece);
        rest.address += size;
        rest.size -= size;
        missing -= size;
      }
      stripe_ends_.push_back(stripes_.size());
    }
  }

  static bool can_extend(const Stripe& stripe, const Stripe& piece) {
    const uint64_t next_address = stripe.address + stripe.piece_count * stripe.piece_stride;
    return !stripe.suits_nic && !piece.suits_nic && piece.piece_bytes == stripe.piece_bytes &&
           piece.block_stride == stripe.block_stride &&
           (stripe.piece_count == 1 || piece.address == next_address);
  }

  static void extend(Stripe& stripe, const Stripe& piece) {
    if (stripe.piece_count == 1) stripe.piece_stride = piece.address - stripe.address;
    ++stripe.piece_count;
  }

  std::vector<Part> parts_;
  std::vector<Stripe> stripes_;
  std::vector<size_t> stripe_ends_;  // For each part, the index after its last stripe.
  uint64_t payload_bytes_ = 0;
  uint64_t part_count_ = 0;  // Of the whole block, including parts that the caller does not hold.
};

}  // namespace kvpool
