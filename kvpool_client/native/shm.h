// Carries blocks to and from a segment mapped into this process.
#pragma once

#include "transfer.h"

namespace kvpool {

// The caller keeps the mapping until the lane is closed.
struct ShmCarrier {
  static constexpr uint64_t kTaskBytes = Transfer::kSliceBytes;

  uint8_t* segment;
  uint64_t segment_bytes;

  bool operator()(Transfer& transfer, Slices slices) const {
    if (!transfer.lies_within(slices, segment_bytes)) return false;
    for_each_part(slices, [&](size_t row, size_t part) {
      transfer.is_put ? put(transfer, row, part) : get(transfer, row, part);
    });
    publish_copies();
    return true;
  }

  void put(Transfer& transfer, size_t row, size_t part) const {
    Checksum checksum = transfer.new_checksum(row, part);
    transfer.for_each_pair(row, part, [&](uint8_t* memory, uint64_t at, uint64_t size) {
      checksum.copy(segment + at, memory, size);
    });
    uint64_t value = checksum.value();
    transfer.for_each_checksum_pair(row, part, &value, [&](uint8_t* from, uint64_t at, uint64_t n) {
      std::memcpy(segment + at, from, n);
    });
  }

  void get(Transfer& transfer, size_t row, size_t part) const {
    Checksum checksum = transfer.new_checksum(row, part);
    transfer.for_each_pair(row, part, [&](uint8_t* memory, uint64_t at, uint64_t size) {
      checksum.copy(memory, segment + at, size);
    });
    uint64_t stored = 0;
    transfer.for_each_checksum_pair(row, part, &stored, [&](uint8_t* to, uint64_t at, uint64_t n) {
      std::memcpy(to, segment + at, n);
    });
    if (stored != checksum.value()) transfer.mark_corrupt(row);
  }
};

}  // namespace kvpool
