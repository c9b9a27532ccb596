// Chooses the segment in which a call's next block goes.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <unordered_set>
#include <vector>

#include "kvpool_server/master/native/tier/outcome.h"
#include "kvpool_server/master/native/tier/tier.h"

namespace kvpool {

// What may be evicted to make room.
enum class EvictionMode { kNothing, kUnleased, kAny };

// Where one call's blocks may go, and at what price.
struct PlacementRules {
  EvictionMode eviction = EvictionMode::kAny;
  SegmentSlots preferred{};  // One that is named more often ranks higher.
  bool is_preferred_only = false;
  bool is_move = false;     // The block's place elsewhere is then needed no more.
  SegmentSlots avoided{};   // These, and slow segments that are not preferred, are the last resort.
  SegmentSlots excluded{};  // These are never used.
  // A segment that is being emptied. Its victims are evicted first, for as long as they cost less.
  std::optional<SegmentSlot> drained{};
  // The entries to which the caller has references. Neither they nor their ancestors can be
  // evicted. The caller may fill in more of them between blocks.
  std::span<const EntryId> referenced{};
};

// One call's choice among a tier's segments. It takes the first of these that is cheap enough:
//
//   1. the segment of the call's previous block
//   2. a preferred segment
//   3. the segment of the block's parent
//   4. the cheapest: the emptiest that has room, or else the one whose victim costs least
//
// A segment is cheap enough if it need evict no block. If no segment has room, it is also cheap
// enough if its victim costs only a little more than the cheapest.
class SegmentChoice {
 public:
  SegmentChoice(Tier& tier, const PlacementRules& rules) : tier_(tier), rules_(rules) {
    find_usable();
  }

  // Whether only slow and avoided segments are left to choose from.
  bool is_last_resort() const { return is_last_resort_; }

  // Returns kGranted if evicting could make such a block fit, and otherwise why not.
  Outcome check_fit(uint32_t size) {
    if (current_ && could_fit(*current_, size)) return Outcome::kGranted;
    Outcome outcome = Outcome::kNoNode;
    for (size_t slot = 0; slot < is_usable_.size(); ++slot) {
      if (!is_usable_[slot]) continue;
      if (could_fit(slot, size)) return Outcome::kGranted;
      if (size <= capacity_bytes(slot)) outcome = Outcome::kNoSpace;
      if (outcome == Outcome::kNoNode) outcome = Outcome::kTooLarge;
    }
    return outcome;
  }

  // Returns nothing if no segment in which the block could fit has room or a victim. Call it again
  // after each eviction.
  std::optional<SegmentSlot> choose(uint32_t size, std::optional<SegmentSlot> parents) {
    if (current_ && is_cheap_enough(*current_, size, kToleranceToStay)) return current_;
    cheapest_.reset();
    current_ = choose_anew(size, parents);
    return current_;
  }

  // Ends the use of a segment for this call.
  void give_up(SegmentSlot slot) {
    is_usable_[slot] = false;
    cheapest_.reset();
  }

  // The place that the segment would evict next, or kNoEntry. A spare goes before any block, unless
  // it is leased and the block is not.
  EntryId victim(SegmentSlot slot) {
    if (rules_.eviction == EvictionMode::kNothing) return kNoEntry;
    const EntryId spare = tier_.replicas().oldest_spare(slot);
    if (spare && !tier_.is_leased(spare)) return spare;
    const EntryId block = tier_.evictor().victim(slot);
    if (block && !tier_.is_leased(block)) return block;
    if (rules_.eviction == EvictionMode::kUnleased) return kNoEntry;
    return spare ? spare : block;
  }

  // Measures what it costs to evict the segment's next block. A spare says nothing of what the
  // segment's blocks are worth, so it does not count.
  VictimCost measure(SegmentSlot slot) {
    const EntryId block = tier_.evictor().victim(slot);
    VictimCost cost = VictimCost::none();
    if (block) cost = {tier_.is_leased(block), tier_.evictor().cost(block)};
    tier_.victim_costs().set(slot, cost);
    return cost;
  }

  // Whether the block would fit in this segment once everything evictable there was evicted. For a
  // small block it may ignore the caller's references, to save a walk over their ancestors. Being
  // wrong then costs less than the block's own size in evictions.
  bool could_fit(SegmentSlot slot, uint64_t size) {
    if (slot >= is_usable_.size() || !is_usable_[slot]) return false;
    const SegmentState& segment = tier_.segments()[slot];
    if (kLargeBlocksPerSegment * size >= capacity_bytes(slot)) count_referenced_bytes();
    const uint64_t kept_bytes = referenced_bytes_.empty() ? 0 : referenced_bytes_[slot];
    return size + kept_bytes <= segment.allocator.free_bytes() + segment.stored_bytes;
  }

  // Makes could_fit() exact from now on.
  void count_referenced_bytes() {
    if (!referenced_bytes_.empty()) return;
    referenced_bytes_.resize(tier_.segments().slot_count());
    std::unordered_set<EntryId> seen;
    for (EntryId start : rules_.referenced) {
      for (EntryId id = start; id && !seen.contains(id); id = tier_.entry(id).parent) {
        seen.insert(id);
        if (!tier_.is_hit(id)) continue;
        const Entry& entry = tier_.entry(id);
        referenced_bytes_[entry.slot] += tier_.segments().footprint(entry.size);
      }
    }
  }

 private:
  // A block is large if a segment holds at most this many of its size.
  static constexpr uint64_t kLargeBlocksPerSegment = 1024;
  // In units of Evictor::cost(). The second is the larger, so that a prompt's blocks stay together.
  static constexpr float kToleranceToStart = 1;
  static constexpr float kToleranceToStay = 2;
  // A segment that has been full has room again once one part in so many of it is free, or holds
  // spares. Less is left for the segment's own writers, since filling it would scatter prompts.
  static constexpr uint64_t kFreePartsForRoom = 32;
  static constexpr uint64_t kSparePartsForRoom = 8;

  struct Cheapest {
    std::optional<SegmentSlot> slot;
    bool has_room;
    VictimCost cost;  // Unless it has room.
  };

  uint64_t capacity_bytes(SegmentSlot slot) const {
    return tier_.segments()[slot].allocator.capacity_bytes();
  }
  uint64_t free_bytes(SegmentSlot slot) const {
    return tier_.segments()[slot].allocator.free_bytes();
  }

  void find_usable() {
    const SegmentSet& segments = tier_.segments();
    const auto clear = [&](std::vector<uint8_t>& flags, SegmentSlots slots) {
      for (SegmentSlot slot : slots) {
        if (slot < flags.size()) flags[slot] = false;
      }
    };
    std::vector<uint8_t> is_allowed = segments.accepts_blocks_by_slot();
    clear(is_allowed, rules_.excluded);
    is_usable_ = is_allowed;
    for (SegmentSlot slot : segments.slow_slots()) {
      if (!std::ranges::count(rules_.preferred, slot)) is_usable_[slot] = false;
    }
    clear(is_usable_, rules_.avoided);
    is_last_resort_ = std::ranges::find(is_usable_, true) == is_usable_.end();
    if (is_last_resort_) is_usable_ = std::move(is_allowed);
  }

  std::optional<SegmentSlot> choose_anew(uint32_t size, std::optional<SegmentSlot> parents) {
    for (SegmentSlot slot : preferred_in_order(parents)) {
      const float tolerance =
          slot == parents || rules_.is_move ? kToleranceToStay : kToleranceToStart;
      if (is_cheap_enough(slot, size, tolerance)) return slot;
    }
    if (rules_.is_preferred_only) return std::nullopt;
    if (parents && is_cheap_enough(*parents, size, kToleranceToStay)) return parents;
    return cheapest(size).slot;
  }

  // Among those that are named equally often, the parent's is first, and then the cheapest.
  std::vector<SegmentSlot> preferred_in_order(std::optional<SegmentSlot> parents) {
    std::vector<SegmentSlot> named(rules_.preferred.begin(), rules_.preferred.end());
    std::erase_if(named,
                  [&](size_t slot) { return slot >= is_usable_.size() || !is_usable_[slot]; });
    if (named.size() < 2) return named;
    std::ranges::sort(named);
    std::vector<SegmentSlot> slots;
    std::ranges::unique_copy(named, std::back_inserter(slots));
    std::ranges::stable_sort(slots, {}, [&](SegmentSlot slot) {
      const int64_t room_bytes = has_room(slot, 1) ? free_bytes(slot) : 0;
      return std::tuple(-std::ssize(std::ranges::equal_range(named, slot)), slot != parents,
                        -room_bytes, tier_.victim_costs()[slot]);
    });
    return slots;
  }

  bool is_cheap_enough(SegmentSlot slot, uint32_t size, float tolerance) {
    if (!could_fit(slot, size)) return false;
    if (tier_.segments().footprint(size) <= free_bytes(slot)) return true;
    const EntryId place = victim(slot);
    if (!place) return false;
    if (is_unleased_spare(place)) return true;
    const Cheapest& best = cheapest(size);
    if (best.has_room) return false;
    if (!best.cost.is_leased && tier_.leases().is_newly_leased(tier_.entry(place))) return false;
    return measure(slot).value <= best.cost.value + tolerance;
  }

  bool is_unleased_spare(EntryId place) const {
    return tier_.entry(place).state == EntryState::kReplica && !tier_.is_leased(place);
  }

  bool has_room(SegmentSlot slot, uint32_t size) {
    const uint64_t free = free_bytes(slot);
    const bool has_been_full = tier_.segments()[slot].has_evicted;
    const bool has_free_room = !has_been_full || free * kFreePartsForRoom >= capacity_bytes(slot);
    if (has_free_room && tier_.segments().footprint(size) <= free) return true;
    if (tier_.replicas().spare_bytes(slot) * kSparePartsForRoom >= capacity_bytes(slot)) {
      return is_unleased_spare(victim(slot));
    }
    if (!has_free_room) tier_.segments().set_may_have_room(slot, false);
    return false;
  }

  // It is kept until the segment is chosen anew.
  const Cheapest& cheapest(uint32_t size) {
    if (!cheapest_) cheapest_ = find_cheapest(size);
    return *cheapest_;
  }

  Cheapest find_cheapest(uint32_t size) {
    const SegmentSet& segments = tier_.segments();
    const auto emptiest_where = [&](bool needs_room, auto accepts) {
      std::optional<SegmentSlot> emptiest;
      for (size_t slot = 0; slot < is_usable_.size(); ++slot) {
        if (needs_room && !segments.may_have_room(slot)) continue;
        if (!is_usable_[slot] || (emptiest && free_bytes(slot) <= free_bytes(*emptiest))) continue;
        if (accepts(slot) && could_fit(slot, size)) emptiest = slot;
      }
      return emptiest;
    };
    const auto roomy =
        emptiest_where(/*needs_room=*/true, [&](SegmentSlot slot) { return has_room(slot, size); });
    if (roomy) return {roomy, true, {}};

    const std::optional<SegmentSlot> coldest =
        tier_.victim_costs().cheapest([&](SegmentSlot slot) { return could_fit(slot, size); },
                                      [&](SegmentSlot slot) { measure(slot); });
    if (coldest && victim(*coldest)) return {coldest, false, tier_.victim_costs()[*coldest]};

    const auto last = emptiest_where(/*needs_room=*/false, [&](SegmentSlot slot) {
      return tier_.segments().footprint(size) <= free_bytes(slot) || victim(slot);
    });
    return {last, false, VictimCost::none()};
  }

  Tier& tier_;
  const PlacementRules rules_;
  std::vector<uint8_t> is_usable_;          // By slot.
  std::vector<uint64_t> referenced_bytes_;  // By slot, with ancestors. Empty until needed.
  std::optional<SegmentSlot> current_;      // The last choice.
  std::optional<Cheapest> cheapest_;
  bool is_last_resort_ = false;
};

}  // namespace kvpool
