// The caller's memory that is registered with a NIC.
#pragma once

#include "transfer.h"

namespace kvpool {

// A set of disjoint address ranges. A put sends what lies in them without a copy, and gathers the
// rest into a staging buffer.
class Regions {
 public:
  Regions() = default;
  explicit Regions(std::vector<Extent> ranges) : ranges_(std::move(ranges)) {
    std::ranges::sort(ranges_, {}, &Extent::offset);
  }

  // The region from which a NIC reads this stripe, or null if the stripe must be gathered.
  const Extent* find(const Stripe& stripe) const {
    if (!stripe.suits_nic) return nullptr;
    auto after = std::ranges::upper_bound(ranges_, stripe.address, {}, &Extent::offset);
    if (after == ranges_.begin()) return nullptr;
    const Extent& region = *std::prev(after);
    return stripe.address + stripe.bytes() <= region.offset + region.size ? &region : nullptr;
  }

 private:
  std::vector<Extent> ranges_;
};

inline const Regions kNoRegions;

}  // namespace kvpool
