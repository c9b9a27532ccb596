// Finds places for the blocks of one call, and evicts other blocks to make room.
#pragma once

#include <optional>

#include "kvpool_server/master/native/tier/segment_choice.h"

namespace kvpool {

// A block with this many children is a shared head: the end of a prefix that many prompts have.
constexpr uint32_t kSharedHeadChildren = 4;

// One call's search for places in one tier. SegmentChoice says in which segment to look.
class Placement {
 public:
  Placement(Tier& tier, const PlacementRules& rules)
      : tier_(tier), mode_(rules.eviction), drained_(rules.drained), choice_(tier, rules) {}
  Placement(const Placement&) = delete;

  // The place that the last successful allocate() found.
  const Place& place() const { return place_; }

  uint64_t evicted_blocks() const { return evicted_blocks_; }

  // Whether it has stopped evicting from segments that it cannot use. A later call goes on.
  bool is_over_futile_limit() const { return futile_evictions_ >= kMaxFutileEvictions; }

  bool is_last_resort() const { return choice_.is_last_resort(); }

  // Returns kGranted if evicting could make such a block fit, and otherwise why not.
  Outcome check_fit(uint32_t size) { return choice_.check_fit(size); }

  // Evicts the namespace's own blocks until its cap allows one more, and then its tenant's until
  // the quota does. Returns whether both do.
  bool make_room_under_cap(NamespaceNumber ns, uint32_t size) {
    const uint64_t bytes = tier_.segments().footprint(size);
    const std::array<Account*, 2> accounts = tier_.caps().accounts_of(ns);
    for (const Account* account : accounts) {
      if (account->usage.cap_bytes && bytes > account->usage.cap_bytes) return false;
    }
    for (Account* account : accounts) {
      while (!account->has_room_for(bytes)) {
        const EntryId victim = tier_.caps().victim(*account);
        // A quota that was lowered is met by a sweep, and not by one long call.
        futile_evictions_ += !account->has_room_for(0);
        if (!victim || is_over_futile_limit()) return false;
        freed_by_cap_ = tier_.entry(victim).slot;
        evict(victim);
      }
    }
    return true;
  }

  // Allocates a place, and evicts for it as the rules allow. Returns whether it found one.
  // `parents` is the segment of the block's parent, if the block should follow that.
  bool allocate(uint32_t size, std::optional<SegmentSlot> parents) {
    const std::optional<SegmentSlot> freed_by_cap = std::exchange(freed_by_cap_, std::nullopt);
    while (true) {
      const std::optional<SegmentSlot> slot = choice_.choose(size, parents);
      if (slot && allocate_unfragmented(*slot, size)) return true;
      // A namespace at its cap takes the space that it has freed, and so evicts from no other.
      if (freed_by_cap && choice_.could_fit(*freed_by_cap, size) &&
          allocate_anyhow(*freed_by_cap, size)) {
        return true;
      }
      if (!slot) {
        if (!evict_last_resort(size)) return false;
      } else if (drained_ && choice_.measure(*drained_) < choice_.measure(*slot)) {
        if (is_over_futile_limit()) return false;
        ++futile_evictions_;
        evict(tier_.evictor().victim(*drained_));
      } else if (const EntryId victim = choice_.victim(*slot)) {
        tier_.segments().note_eviction(*slot);
        evict(victim);
        if (allocate_unfragmented(*slot, size)) return true;
      } else if (allocate_anyhow(*slot, size)) {
        return true;
      } else {
        choice_.give_up(*slot);  // Its free space is in too many pieces.
      }
    }
  }

 private:
  // A block is split over more than a few gaps only once one part in so many of its segment is
  // free. Until then the segment evicts, so that gaps merge. Otherwise extents would only shrink.
  static constexpr uint64_t kFreePartsToFragment = 64;
  static constexpr size_t kFewExtents = 2;
  // A call evicts at most this many blocks from segments that it cannot use.
  static constexpr size_t kMaxFutileEvictions = 1 << 12;

  bool allocate_anyhow(SegmentSlot slot, uint32_t size) {
    return tier_.segments().allocate(slot, size, Allocator::kMaxExtents, place_);
  }

  bool allocate_unfragmented(SegmentSlot slot, uint32_t size) {
    const Allocator& allocator = tier_.segments()[slot].allocator;
    if (allocator.free_bytes() * kFreePartsToFragment >= allocator.capacity_bytes()) {
      return allocate_anyhow(slot, size);
    }
    return tier_.segments().allocate(slot, size, kFewExtents, place_);
  }

  // For when the segments that could hold the block have no victim. What they hold is then backups,
  // or blocks whose children lie elsewhere. Returns whether it evicted anything.
  bool evict_last_resort(uint32_t size) {
    if (mode_ != EvictionMode::kAny || is_over_futile_limit()) return false;
    choice_.count_referenced_bytes();
    if (choice_.check_fit(size) != Outcome::kGranted) return false;
    const size_t slot_count = tier_.segments().slot_count();
    for (size_t slot = 0; slot < slot_count; ++slot) {
      const EntryId backup = tier_.replicas().oldest_backup(slot);
      if (!backup || !choice_.could_fit(slot, size)) continue;
      evict(backup);
      return true;
    }
    for (size_t slot = 0; slot < slot_count; ++slot) {
      const EntryId leaf =
          tier_.segments().is_vacant(slot) ? kNoEntry : tier_.evictor().victim(slot);
      if (!leaf) continue;
      evict_chain(leaf, size);
      return true;
    }
    return false;
  }

  // Evicts a leaf and the ancestors that only it kept, up to one whose segment could hold the
  // block.
  void evict_chain(EntryId id, uint32_t size) {
    while (true) {
      const EntryId parent = tier_.entry(id).parent;
      evict(id);
      ++futile_evictions_;
      const Entry& entry = tier_.entry(parent);
      if (entry.state != EntryState::kStored || entry.ref_count > 0) return;
      if (choice_.could_fit(entry.slot, size) || is_over_futile_limit()) return;
      id = parent;
    }
  }

  void evict(EntryId id) {
    if (tier_.entry(id).state == EntryState::kReplica)
      return tier_.remove_place(id, FreeMode::kForReuse);
    prepare_next_evictions(id);
    if (tier_.segment_of(id).is_registered) {
      ++evicted_blocks_;
      tier_.caps().count_eviction(tier_.entry(id).ns);
    }
    tier_.discard(id, FreeMode::kForReuse);
  }

  // A prompt is evicted from its tail to its head. So this starts to fetch the memory that the
  // evictions of a block's ancestors will need, a few blocks ahead.
  void prepare_next_evictions(EntryId id) {
    const EntryId grandparent = tier_.entry(tier_.entry(id).parent).parent;
    tier_.index().prepare_to_erase(grandparent);
    tier_.index().prefetch_entry(tier_.entry(grandparent).parent);
  }

  Tier& tier_;
  const EvictionMode mode_;
  const std::optional<SegmentSlot> drained_;
  SegmentChoice choice_;
  Place place_;
  std::optional<SegmentSlot> freed_by_cap_;  // Where make_room_under_cap() last evicted.
  uint64_t evicted_blocks_ = 0;
  size_t futile_evictions_ = 0;
};

}  // namespace kvpool
