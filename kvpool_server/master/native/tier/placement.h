// Finds places for the blocks of one call, and evicts other blocks to make room.
#pragma once

#include <algorithm>
#include <span>
#include <unordered_set>
#include <vector>

#include "kvpool_server/master/native/tier/outcome.h"
#include "kvpool_server/master/native/tier/tier.h"

namespace kvpool {

// What a Placement may evict. The evictor's next victim may lie in a segment where evicting cannot
// make room, such as one that is down or too small. The modes differ mostly in what happens then.
enum class EvictionMode {
  // Evicts nothing.
  kFreeSpaceOnly,
  // Uses only the preferred segments. Evicts their unleased blocks, if those are among the next
  // victims.
  kPreferredOnly,
  // As kNormal, but never evicts a leased block.
  kUnleasedOnly,
  // Evicts where that makes room. Skips a limited number of other victims, then evicts those too.
  kNormal,
  // Evicts the next victim, wherever it is.
  kStrictOrder,
};

// One call's search for places in one tier. It keeps a reference to each victim that it skips, so
// that the evictor moves on to the next, and releases those when it is destroyed.
class Placement {
 public:
  // `referenced` are the entries to which the caller has references. Neither they nor their
  // ancestors can be evicted. The caller may fill in more of them between calls.
  Placement(Tier& tier, EvictionMode mode, size_t max_skipped, SegmentSlots preferred,
            std::span<const EntryId> referenced)
      : tier_(tier),
        mode_(mode),
        max_skipped_(mode == EvictionMode::kStrictOrder ? 0 : max_skipped),
        slots_(tier.segments().ranked(preferred)),
        referenced_(referenced) {
    if (mode == EvictionMode::kPreferredOnly) {
      std::erase_if(slots_, [&](SegmentSlot slot) { return !std::ranges::count(preferred, slot); });
    }
  }
  Placement(const Placement&) = delete;
  ~Placement() { release_skipped(); }

  // The place that the last successful allocate() found.
  const Place& place() const { return place_; }

  uint64_t evicted_blocks() const { return evicted_blocks_; }

  // Returns kGranted if evicting could make such a block fit, and otherwise why not.
  Outcome check_fit(uint32_t size) {
    for (SegmentSlot slot : slots_) {
      if (could_fit(slot, size)) return Outcome::kGranted;
    }
    for (SegmentSlot slot : slots_) {
      if (size <= tier_.segments()[slot].allocator.capacity_bytes()) return Outcome::kNoSpace;
    }
    return slots_.empty() ? Outcome::kNoNode : Outcome::kTooLarge;
  }

  // Evicts the namespace's own blocks until its cap allows one more. Returns whether it does.
  bool make_room_under_cap(NamespaceNumber ns, uint32_t size) {
    NamespaceCaps& caps = tier_.caps();
    const uint64_t cap_bytes = caps.usage(ns).cap_bytes;
    if (!cap_bytes) return true;
    const uint64_t bytes = tier_.segments().footprint(size);
    if (bytes > cap_bytes) return false;
    while (caps.usage(ns).bytes + bytes > cap_bytes) {
      EntryId victim = caps.victim(ns);
      if (!victim) {
        release_skipped();
        victim = caps.victim(ns);
      }
      if (!victim) return false;
      evict(victim);
    }
    return true;
  }

  // Allocates a place, and evicts for it as the mode allows. Returns whether it found one.
  bool allocate(uint32_t size) {
    for (SegmentSlot slot : slots_) {
      const bool is_allocated = tier_.segments().allocate(slot, size, place_);
      if (is_allocated) return true;
    }
    if (mode_ == EvictionMode::kFreeSpaceOnly) return false;
    return evict_and_allocate(size);
  }

 private:
  // A block is large if a segment holds at most this many of its size.
  static constexpr uint64_t kLargeBlocksPerSegment = 1024;

  bool evict_and_allocate(uint32_t size) {
    const bool respects_leases =
        mode_ == EvictionMode::kPreferredOnly || mode_ == EvictionMode::kUnleasedOnly;
    bool may_skip = true;
    while (true) {
      const EntryId victim = next_victim();
      if (respects_leases && (!victim || tier_.is_leased(victim))) return false;
      if (!victim) {
        if (skipped_.empty()) return false;
        // The skipped blocks must go after all, since evicting their parents may make room.
        release_skipped();
        may_skip = false;
        continue;
      }
      const SegmentSlot slot = tier_.entry(victim).slot;
      if (could_fit(slot, size)) {
        evict(victim);
        const bool is_allocated = tier_.segments().allocate(slot, size, place_);
        if (is_allocated) return true;
        continue;
      }
      if (is_worth_keeping(victim)) {
        if (may_skip && skipped_.size() < max_skipped_) {
          tier_.add_ref(victim);
          skipped_.push_back(victim);
          continue;
        }
        if (mode_ == EvictionMode::kPreferredOnly) return false;
      }
      tier_.count_futile_eviction();
      if (tier_.is_over_futile_limit()) return false;
      evict(victim);
    }
  }

  // A replica goes before any block, unless it is leased and the evictor's victim is not.
  EntryId next_victim() {
    const EntryId replica = tier_.oldest_replica();
    if (replica && !tier_.is_leased(replica)) return replica;
    const EntryId block = tier_.evictor().victim();
    if (replica && (!block || tier_.is_leased(block))) return replica;
    return block;
  }

  // False for a replica, and for a block whose segment was removed.
  bool is_worth_keeping(EntryId id) const {
    return tier_.entry(id).state == EntryState::kStored && tier_.segment_of(id).is_registered;
  }

  void evict(EntryId id) {
    if (is_worth_keeping(id)) {
      ++evicted_blocks_;
      tier_.caps().count_eviction(tier_.entry(id).ns);
    }
    if (tier_.entry(id).state == EntryState::kStored) {
      tier_.discard(id);
    } else {
      tier_.remove_place(id);
    }
  }

  // Whether the block would fit in this segment once everything evictable there was evicted. For a
  // small block it ignores the caller's references, to save a walk over their ancestors. Being
  // wrong then costs less than the block's own size in evictions.
  bool could_fit(SegmentSlot slot, uint64_t size) {
    const SegmentState& segment = tier_.segments()[slot];
    if (!segment.accepts_blocks()) return false;
    if (mode_ == EvictionMode::kPreferredOnly && !std::ranges::count(slots_, slot)) return false;
    const bool is_large = kLargeBlocksPerSegment * size >= segment.allocator.capacity_bytes();
    if (is_large && referenced_bytes_.empty()) count_referenced_bytes();
    const uint64_t kept_bytes = is_large ? referenced_bytes_[slot] : 0;
    return size + kept_bytes <= segment.allocator.free_bytes() + segment.stored_bytes;
  }

  void count_referenced_bytes() {
    referenced_bytes_.resize(tier_.segments().slot_count());
    std::unordered_set<EntryId> seen;
    for (EntryId start : referenced_) {
      for (EntryId id = start; id && !seen.contains(id); id = tier_.entry(id).parent) {
        seen.insert(id);
        if (!tier_.is_hit(id)) continue;
        const Entry& entry = tier_.entry(id);
        referenced_bytes_[entry.slot] += tier_.segments().footprint(entry.size);
      }
    }
  }

  // In reverse, so that an LRU list gets them back in their old order.
  void release_skipped() {
    while (!skipped_.empty()) {
      tier_.release_ref(skipped_.back());
      skipped_.pop_back();
    }
  }

  Tier& tier_;
  const EvictionMode mode_;
  const size_t max_skipped_;
  std::vector<SegmentSlot> slots_;  // The segments that may take a block, best first.
  std::span<const EntryId> referenced_;
  std::vector<uint64_t> referenced_bytes_;  // By slot, with ancestors. Empty until needed.
  std::vector<EntryId> skipped_;            // Victims whose eviction would make no room.
  Place place_;
  uint64_t evicted_blocks_ = 0;
};

}  // namespace kvpool
