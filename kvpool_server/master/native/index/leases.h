// Leases on blocks just written or located, and the clock that ends them.
#pragma once

#include "kvpool_server/master/native/index/index.h"

namespace kvpool {

class Leases {
 public:
  static constexpr uint32_t kTickMs = 100, kTicks = 20;

  void advance(uint64_t now_ms) {
    uint32_t tick = now_ms / kTickMs;
    for (uint32_t i = 1; now_ + i <= tick && i <= kRing; ++i) ending_[(now_ + i) % kRing] = 0;
    now_ = std::max(now_, tick);
  }

  bool covers(const Entry& entry) const { return entry.lease_end > now_; }

  void grant(Entry& entry) {
    revoke(entry);
    entry.lease_end = now_ + kTicks;
    ++ending_[entry.lease_end % kRing];
  }

  void revoke(Entry& entry) {
    if (covers(entry)) --ending_[entry.lease_end % kRing];
    entry.lease_end = 0;
  }

  uint64_t count() const {
    uint64_t total = 0;
    for (uint64_t count : ending_) total += count;
    return total;
  }

 private:
  static constexpr uint32_t kRing = kTicks + 1;

  uint32_t now_ = 0;
  std::array<uint64_t, kRing> ending_{};  // How many leases end at each coming tick.
};

}  // namespace kvpool
