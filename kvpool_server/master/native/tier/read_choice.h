// Chooses which of a block's places a caller reads.
#pragma once

#include <algorithm>
#include <tuple>

#include "kvpool_server/master/native/tier/tier.h"

namespace kvpool {

// What a caller says of the segments.
struct CallerSegments {
  SegmentSlots local;  // On its host. One that is named more often is nearer.
  SegmentSlots slow;
  SegmentSlots unreachable;
  // Those of the last two on which the pool agrees. The caller's puts move blocks off them.
  SegmentSlots sick;
};

// One locate's order of preference among places: not slow, then in memory, then near. Otherwise it
// chooses at random, and ranks the segments alike for all the blocks of the call.
class ReadChoice {
 public:
  struct Chosen {
    EntryId place;  // kNoEntry if the caller can reach none.
    bool is_in_memory;
  };

  ReadChoice(const CallerSegments& caller, uint64_t shuffle_seed)
      : caller_(caller), shuffle_seed_(shuffle_seed) {}

  // Takes the block's entry in each tier, in any state.
  Chosen choose(const Tier& memory, EntryId in_memory, const Tier& disk, EntryId on_disk) const {
    const EntryId memory_place = best_place(memory, in_memory);
    if (memory_place && !(on_disk && is_slow(memory, memory_place))) return {memory_place, true};
    const EntryId disk_place = best_place(disk, on_disk);
    if (memory_place && (!disk_place || is_slow(disk, disk_place))) return {memory_place, true};
    return {disk_place, false};
  }

 private:
  EntryId best_place(const Tier& tier, EntryId primary) const {
    if (!tier.is_hit(primary)) return kNoEntry;
    EntryId best = primary;
    if (tier.entry(primary).has_replicas) {
      for (EntryId replica : tier.replicas().of(primary)) {
        if (rank(tier, replica) > rank(tier, best)) best = replica;
      }
    }
    return is_reachable(tier, best) ? best : kNoEntry;
  }

  std::tuple<bool, bool, int64_t, uint64_t> rank(const Tier& tier, EntryId place) const {
    const SegmentSlot slot = tier.entry(place).slot;
    return {is_reachable(tier, place), !is_slow(tier, place),
            std::ranges::count(caller_.local, slot), mix(shuffle_seed_ + slot)};
  }

  bool is_reachable(const Tier& tier, EntryId place) const {
    return tier.segment_of(place).is_up &&
           !std::ranges::count(caller_.unreachable, tier.entry(place).slot);
  }

  bool is_slow(const Tier& tier, EntryId place) const {
    const SegmentSlot slot = tier.entry(place).slot;
    if (std::ranges::count(caller_.slow, slot)) return true;
    return tier.segment_of(place).is_slow && !std::ranges::count(caller_.local, slot);
  }

  const CallerSegments caller_;
  const uint64_t shuffle_seed_;
};

}  // namespace kvpool
