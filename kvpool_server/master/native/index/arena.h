// Memory for the large tables that are read at random, and that only grow.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>
#include <span>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace kvpool {

// Hands out zeroed arrays, and frees them all when it is destroyed.
//
// Past its first few megabytes it asks for huge pages. With small ones, each access to a large
// table would also miss in the CPU's cache of page addresses, which costs more than the access.
//
// In a virtual machine, the first write to a huge page can take 30 ms. So while one region is being
// handed out, another thread makes the first writes to the next.
class Arena {
 public:
  static constexpr size_t kMaxArrayBytes = 1 << 20;

  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena() {
    preparer_ = {};
    for (std::span<char> mapping : mappings_) munmap(mapping.data(), mapping.size());
  }

  // All zeros must be a valid T.
  template <class T, size_t kCount>
  T* allocate() {
    constexpr size_t kBytes = round_up(kCount * sizeof(T), kCacheLineBytes);
    static_assert(kBytes <= kMaxArrayBytes);
    if (mappings_.empty()) unused_ = map_region(kFirstRegionBytes, MADV_NOHUGEPAGE);
    if (kBytes > unused_.size()) {
      preparer_ = {};  // This stops the thread, and waits for it.
      unused_ = std::exchange(next_, {});
    }
    if (next_.empty() && unused_.size() < next_region_bytes()) prepare_next_region();
    char* const start = unused_.data();
    unused_ = unused_.subspan(kBytes);
    return reinterpret_cast<T*>(start);
  }

 private:
  static constexpr size_t kCacheLineBytes = 64;
  static constexpr size_t kSmallPageBytes = 4 << 10;
  static constexpr size_t kHugePageBytes = 2 << 20;
  static constexpr size_t kFirstRegionBytes = 8 << 20;
  static constexpr size_t kMaxRegionBytes = 32 << 20;
  static constexpr size_t kGrowthParts = 16;  // A region adds about one part in so many.

  static constexpr size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
  }

  size_t next_region_bytes() const {
    return std::min(round_up(total_bytes_ / kGrowthParts, kHugePageBytes), kMaxRegionBytes);
  }

  // The region starts at a huge page's boundary.
  std::span<char> map_region(size_t bytes, int advice) {
    const size_t mapped_bytes = bytes + kHugePageBytes;
    void* start =
        mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    mappings_.emplace_back(static_cast<char*>(start), mapped_bytes);
    total_bytes_ += bytes;
    char* const aligned = reinterpret_cast<char*>(round_up(uintptr_t(start), kHugePageBytes));
    madvise(aligned, bytes, advice);  // It is only advice.
    return {aligned, bytes};
  }

  void prepare_next_region() {
    next_ = map_region(next_region_bytes(), MADV_HUGEPAGE);
    try {
      preparer_ = std::jthread([region = next_](std::stop_token stop) {
        pthread_setname_np(pthread_self(), "kvpool-pages");
        for (size_t at = 0; at < region.size() && !stop.stop_requested(); at += kSmallPageBytes) {
          region[at] = 0;
        }
      });
    } catch (const std::system_error&) {
      // With no thread to spare, each page is taken when it is first used.
    }
  }

  std::vector<std::span<char>> mappings_;
  size_t total_bytes_ = 0;
  std::span<char> unused_;  // The rest of the current region.
  std::span<char> next_;    // Empty until the current region has little left.
  std::jthread preparer_;
};

}  // namespace kvpool
