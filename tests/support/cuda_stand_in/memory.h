// The stand-in's memory: what is on the "device", and which host memory is pinned.
//
// A device address is a host address with a high bit set. Nothing can be mapped there, so the CPU
// faults if it touches one, and only the stand-in's copies and kernel reach the bytes.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

namespace stand_in {

// A real NIC can register the "device's" memory only in a build that sets this to 0.
#ifndef STAND_IN_DEVICE_BIT
#define STAND_IN_DEVICE_BIT uint64_t(1) << 54
#endif
constexpr uint64_t kDeviceBit = STAND_IN_DEVICE_BIT;

// Aborts the test. It is called at what would be a crash or wrong bytes on a GPU.
[[noreturn]] inline void refuse(const char* what) {
  std::fprintf(stderr, "stand-in driver: %s\n", what);
  std::abort();
}

// A half-open range of addresses.
struct Range {
  uint64_t start = 0, end = 0;

  bool holds(uint64_t address, uint64_t size) const {
    return start <= address && address + size <= end;
  }
};

// Disjoint ranges of addresses. Thread-safe.
class Ranges {
 public:
  // False if it overlaps another.
  bool add(uint64_t address, uint64_t size) {
    std::lock_guard lock(mutex_);
    const auto after = ends_.lower_bound(address + size);
    if (after != ends_.begin() && std::prev(after)->second > address) return false;
    ends_[address] = address + size;
    bytes_ += size;
    return true;
  }

  // The range's size, or 0 if none starts there.
  uint64_t remove(uint64_t address) {
    std::lock_guard lock(mutex_);
    const auto found = ends_.find(address);
    if (found == ends_.end()) return 0;
    const uint64_t size = found->second - address;
    ends_.erase(found);
    bytes_ -= size;
    return size;
  }

  // The one that starts at or before an address.
  Range near(uint64_t address) {
    std::lock_guard lock(mutex_);
    const auto after = ends_.upper_bound(address);
    if (after == ends_.begin()) return {};
    return {std::prev(after)->first, std::prev(after)->second};
  }

  uint64_t bytes() {
    std::lock_guard lock(mutex_);
    return bytes_;
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, uint64_t> ends_;
  uint64_t bytes_ = 0;
};

// Never destroyed, since streams may run while the process exits.
inline Ranges& device_memory = *new Ranges;
inline Ranges& pinned_memory = *new Ranges;

[[gnu::noinline]] inline Range allocation_of(uint64_t address, uint64_t size) {
  const Range range = device_memory.near(address);
  if (!range.holds(address, size)) refuse("an access outside any one device allocation");
  return range;
}

// Checks one access to device memory, and returns where those bytes really are.
inline void* device_bytes(uint64_t address, uint64_t size) {
  allocation_of(address, size);
  return reinterpret_cast<void*>(address ^ kDeviceBit);
}

inline void check_pinned(const void* host, uint64_t size) {
  if (!pinned_memory.near(uintptr_t(host)).holds(uintptr_t(host), size))
    refuse("a copy of host memory that is not in one pinned range");
}

}  // namespace stand_in
