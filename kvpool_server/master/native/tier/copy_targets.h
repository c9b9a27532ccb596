// Finds the place to which a block is copied, by the copy's purpose.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "kvpool_server/master/native/tier/placement.h"

namespace kvpool {

enum class CopyPurpose : uint8_t {
  kToDisk,   // From memory to disk.
  kRestore,  // From disk to memory, after a read.
  kSpread,   // To a reader's host: a spare of a hot block, or a move to its only user.
  kDrain,    // Off a segment that is being drained.
  kBackup,   // A backup of a shared head, on a second host.
};

// One block that needs a place for its copy.
struct BlockToCopy {
  CopyPurpose purpose;
  Tier& tier;
  EntryId id;
  SegmentSlot source;
  std::optional<SegmentSlot> reader;          // A segment on the reader's host.
  std::optional<SegmentSlot> parents_target;  // Where its parent is being copied to.
};

// A place that was allocated for a copy.
struct CopyTarget {
  Tier* tier;
  Place place;
};

// What one search for a target found, and what it evicted.
struct TargetSearch {
  std::optional<CopyTarget> target{};
  uint64_t memory_evictions = 0;
  uint64_t disk_evictions = 0;
  bool is_cut_short = false;  // It evicted as much as one search may, so another may succeed.
};

// The rules for each purpose, and which segments belong to one node.
class CopyTargets {
 public:
  CopyTargets(Tier& memory, Tier& disk) : memory_(memory), disk_(disk) {}

  // Records that two segments are one node's memory and one of its disks.
  void pair_segments(SegmentSlot one, SegmentSlot other) {
    siblings_[one].push_back(other);
    siblings_[other].push_back(one);
  }

  // The same node's segments in the other tier.
  SegmentSlots siblings_of(SegmentSlot slot) const {
    const auto found = siblings_.find(slot);
    return found == siblings_.end() ? SegmentSlots() : found->second;
  }

  void remove_segment(SegmentSlot slot) {
    for (SegmentSlot sibling : siblings_of(slot)) std::erase(siblings_[sibling], slot);
    siblings_.erase(slot);
  }

  // Finds no target if the block needs no copy, or if there is no room.
  TargetSearch find(const BlockToCopy& block) {
    const Entry& entry = block.tier.entry(block.id);
    const SegmentSlots near =
        block.reader ? SegmentSlots(&*block.reader, 1) : siblings_of(block.source);
    switch (block.purpose) {
      case CopyPurpose::kToDisk:
        if (disk_.is_hit(entry.ns, entry.key)) return {};
        return allocate(block, disk_, {.preferred = near});
      case CopyPurpose::kRestore:
        if (memory_.is_hit(entry.ns, entry.key)) return {};
        return allocate(block, memory_, {.eviction = EvictionMode::kUnleased, .preferred = near});
      case CopyPurpose::kSpread:
        if (memory_.place_in(block.id, *block.reader)) return {};
        return allocate(block, memory_,
                        {.eviction = EvictionMode::kUnleased,
                         .preferred = near,
                         .is_preferred_only = true,
                         .is_move = memory_.is_only_user(block.id, *block.reader)});
      case CopyPurpose::kBackup: {
        std::vector<SegmentSlot> excluded = memory_.segments().failure_domain(entry.slot);
        for (EntryId place : memory_.places(block.id))
          excluded.push_back(memory_.entry(place).slot);
        return allocate(block, memory_, {.excluded = excluded});
      }
      case CopyPurpose::kDrain:
        if (&block.tier == &disk_ && !disk_.segments().any_accepts_blocks()) {
          return allocate(block, memory_, {.eviction = EvictionMode::kNothing});
        }
        return allocate(block, block.tier, {.drained = block.source});
    }
    return {};
  }

 private:
  TargetSearch allocate(const BlockToCopy& block, Tier& target_tier, PlacementRules rules) {
    const Entry& entry = block.tier.entry(block.id);
    // Within one tier the copy is a replica, which no cap counts and which must not evict its
    // block.
    const bool is_replica = &target_tier == &block.tier;
    const EntryId referenced[] = {is_replica ? block.id : kNoEntry};
    rules.referenced = referenced;
    block.tier.add_ref(referenced[0]);
    Placement placement(target_tier, rules);
    bool has_room = placement.check_fit(entry.size) == Outcome::kGranted;
    if (has_room && !is_replica) has_room = placement.make_room_under_cap(entry.ns, entry.size);
    if (has_room) has_room = placement.allocate(entry.size, parents_segment(block, target_tier));
    block.tier.release_ref(referenced[0]);

    TargetSearch search{.is_cut_short = !has_room && placement.is_over_futile_limit()};
    if (has_room) search.target = CopyTarget{&target_tier, placement.place()};
    (&target_tier == &disk_ ? search.disk_evictions : search.memory_evictions) =
        placement.evicted_blocks();
    return search;
  }

  // The segment of the target tier that has the block's parent or is about to, unless the parent is
  // a shared head.
  static std::optional<SegmentSlot> parents_segment(const BlockToCopy& block, const Tier& target) {
    if (block.parents_target) return block.parents_target;
    const EntryId parent_id = block.tier.entry(block.id).parent;
    const Entry& parent = block.tier.entry(parent_id);
    if (!parent_id || parent.ref_count >= kSharedHeadChildren) return std::nullopt;
    const Entry& in_target = target.entry(target.index().find(parent.ns, parent.key));
    if (!in_target.has_place()) return std::nullopt;
    return in_target.slot;
  }

  Tier& memory_;
  Tier& disk_;
  std::map<SegmentSlot, std::vector<SegmentSlot>> siblings_;
};

}  // namespace kvpool
