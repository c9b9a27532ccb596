// The per-byte work around a carrier that cannot cancel: the Transfer Engine.
//
// A task's staging slot holds its staged bytes from the start, and its checksums after the place
// where all of its bytes would end.
#pragma once

#include "transfer.h"

namespace kvpool {

// What to ask of the Transfer Engine: three lists with one element per piece.
struct Plan {
  std::vector<uint64_t> local, remote, sizes;
  uint64_t staged_bytes = 0;
};

inline uint8_t* staged_checksums(Slices slices, uint8_t* slot) {
  for (const Slice& slice : slices) slot += slice.bytes - 8 * (slice.end_part - slice.first_part);
  return slot;
}

// Plans a task. A put sends pieces straight from `registered` memory (sorted, disjoint), and
// gathers only those outside it or too small for a NIC. A get lands in the slot.
inline Plan plan(const Task& task, uint8_t* slot, uint64_t remote_base,
                 std::span<const Extent> registered) {
  constexpr uint64_t kSmallestDirectPiece = 4096;
  const Transfer& transfer = *task.transfer;
  Plan result;
  const Extent* last_region = nullptr;
  // One piece cannot span two registrations. A null region is the slot.
  auto add = [&](const Extent* region, uint8_t* memory, uint64_t at, uint64_t size) {
    uint64_t local = uintptr_t(memory), remote = remote_base + at;
    if (!result.sizes.empty() && region == last_region &&
        result.local.back() + result.sizes.back() == local &&
        result.remote.back() + result.sizes.back() == remote) {
      result.sizes.back() += size;
      return;
    }
    result.local.push_back(local), result.remote.push_back(remote), result.sizes.push_back(size);
    last_region = region;
  };
  auto direct_region = [&](uint64_t address, uint64_t size) -> const Extent* {
    if (!transfer.is_put || size < kSmallestDirectPiece) return nullptr;
    auto after = std::ranges::upper_bound(registered, address, {}, &Extent::offset);
    if (after == registered.begin()) return nullptr;
    return address + size <= after[-1].offset + after[-1].size ? &after[-1] : nullptr;
  };

  uint8_t* const checksums = staged_checksums(task.slices, slot);
  uint8_t* next = checksums;
  for_each_part(task.slices, [&](size_t row, size_t part) {
    Checksum checksum = transfer.new_checksum(row, part);
    transfer.for_each_pair(row, part, [&](uint8_t* memory, uint64_t at, uint64_t size) {
      const Extent* region = direct_region(uintptr_t(memory), size);
      uint8_t* staged = region ? nullptr : slot + result.staged_bytes;
      if (transfer.is_put) checksum.copy(staged, memory, size);
      add(region, region ? memory : staged, at, size);
      if (staged) result.staged_bytes += size;
    });
    uint64_t value = checksum.value();
    std::memcpy(next, &value, 8);
    next += 8;
  });
  next = checksums;
  for_each_part(task.slices, [&](size_t row, size_t part) {
    transfer.for_each_checksum_pair(row, part, next, [&](uint8_t* memory, uint64_t at, uint64_t n) {
      add(nullptr, memory, at, n);
    });
    next += 8;
  });
  publish_copies();
  return result;
}

// Verifies a get that has landed in its slot and scatters it, in one pass.
inline void scatter(const Task& task, uint8_t* slot) {
  std::vector<uint64_t> checksums;
  copy_parts(*task.transfer, task.slices, checksums, reader(slot));
  verify(*task.transfer, task.slices, checksums.data(), staged_checksums(task.slices, slot));
}

}  // namespace kvpool
