// A lease protects a block from eviction for 2 s after it is written or located.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>

#include "kvpool_server/master/native/index/entry.h"

namespace kvpool {

// The clock that ends one tier's leases, and a count of them. Each entry holds its own lease's end.
class Leases {
 public:
  static constexpr uint32_t kTickMs = 100;

  void advance(uint64_t now_ms) {
    const uint32_t tick = now_ms / kTickMs;
    for (uint32_t i = 1; now_tick_ + i <= tick && i <= kRingSize; ++i) {
      ending_at_[(now_tick_ + i) % kRingSize] = 0;
    }
    now_tick_ = std::max(now_tick_, tick);
  }

  bool is_leased(const Entry& entry) const { return entry.lease_end_tick > now_tick_; }

  // Whether its lease is in the first half, when a reader is most likely to be at work.
  bool is_newly_leased(const Entry& entry) const {
    return entry.lease_end_tick > now_tick_ + kLeaseTicks / 2;
  }

  // Starts a lease, which replaces any that the entry has.
  void grant(Entry& entry) {
    cancel(entry);
    entry.lease_end_tick = now_tick_ + kLeaseTicks;
    ++ending_at_[entry.lease_end_tick % kRingSize];
  }

  void cancel(Entry& entry) {
    if (is_leased(entry)) --ending_at_[entry.lease_end_tick % kRingSize];
    entry.lease_end_tick = 0;
  }

  uint64_t count() const {
    return std::accumulate(ending_at_.begin(), ending_at_.end(), uint64_t(0));
  }

 private:
  static constexpr uint32_t kLeaseTicks = 20;
  static constexpr uint32_t kRingSize = kLeaseTicks + 1;

  uint32_t now_tick_ = 0;
  std::array<uint64_t, kRingSize> ending_at_{};  // How many leases end at each coming tick.
};

}  // namespace kvpool
