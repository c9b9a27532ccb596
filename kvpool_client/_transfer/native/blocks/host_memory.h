// Host memory that blocks are copied to and from: a node's segment, or a staging buffer.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "transfer.h"

namespace kvpool {

// A range of host memory, and how much of it is pinned. It unmaps the range only if map() made it.
class HostMemory {
 public:
  // Wraps memory that the caller keeps until the data plane is closed.
  HostMemory(uint8_t* address, uint64_t size) : address(address), size(size) {}
  HostMemory(const HostMemory&) = delete;
  ~HostMemory() {
    if (is_own_mapping_) munmap(address, size);
  }

  // Maps a file, or fresh memory if `fd` is -1. It asks for a huge-page boundary, but only as a
  // hint: a MAP_FIXED that fails leaves a hole, which another thread may fill at once.
  static std::shared_ptr<HostMemory> map(int fd, uint64_t size) {
    constexpr uint64_t kHugePageBytes = 2 << 20;
    const int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
    // A trial mapping finds a free range of addresses that has such a boundary in it.
    void* room = checked(mmap(nullptr, size + kHugePageBytes, PROT_NONE, anonymous, -1, 0));
    munmap(room, size + kHugePageBytes);
    void* hint = pointer(uintptr_t(room) + -uintptr_t(room) % kHugePageBytes);
    const int flags = fd < 0 ? anonymous : MAP_SHARED;
    void* mapped = checked(mmap(hint, size, PROT_READ | PROT_WRITE, flags, fd, 0));
    for (int advice : {MADV_HUGEPAGE, MADV_DONTFORK, MADV_DONTDUMP}) madvise(mapped, size, advice);
    auto memory = std::make_shared<HostMemory>(static_cast<uint8_t*>(mapped), size);
    memory->is_own_mapping_ = true;
    return memory;
  }

  uint8_t* const address;
  const uint64_t size;

  // How many bytes, counted from its start, are pinned for DMA.
  std::atomic<uint64_t> pinned_bytes = 0;
  // Whether it has been handed to the pinner.
  std::atomic<bool> is_pinning = false;
  // Set by its owner once no copy uses it or ever will. It is then unpinned.
  std::atomic<bool> is_retired = false;

 private:
  static void* checked(void* mapped) {
    if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    return mapped;
  }

  bool is_own_mapping_ = false;
};

// Removes and returns the ranges of the first `bytes` bytes of a list.
inline std::vector<Extent> take(std::span<Extent>& ranges, uint64_t bytes) {
  std::vector<Extent> taken;
  while (bytes) {
    Extent& first = ranges[0];
    const uint64_t count = std::min(bytes, first.size);
    taken.push_back({first.offset, count});
    first.offset += count;
    first.size -= count;
    bytes -= count;
    if (!first.size) ranges = ranges.subspan(1);
  }
  return taken;
}

// Copies bytes that lie end to end into ranges of a memory.
inline void copy_to_ranges(HostMemory& to, std::span<const Extent> ranges, const void* from) {
  const auto* next = static_cast<const uint8_t*>(from);
  for (Extent range : ranges) {
    std::memcpy(to.address + range.offset, next, range.size);
    next += range.size;
  }
}

// Copies ranges of a memory to `to`, end to end.
inline void copy_from_ranges(void* to, const HostMemory& from, std::span<const Extent> ranges) {
  auto* next = static_cast<uint8_t*>(to);
  for (Extent range : ranges) {
    std::memcpy(next, from.address + range.offset, range.size);
    next += range.size;
  }
}

}  // namespace kvpool
