// Checks that the table's counts and free space agree with its entries. The simulation and the
// fuzzers call it.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "kvpool_server/master/native/tier/tiered_store.h"

namespace kvpool {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::logic_error(problem);
}

// Checks that these extents cover a whole segment exactly once.
inline void audit_coverage(std::vector<Extent> extents, uint64_t capacity_bytes) {
  std::ranges::sort(extents, {}, &Extent::offset);
  uint64_t end = 0;
  for (Extent extent : extents) {
    require(extent.offset >= end, "an extent has two owners");
    require(extent.offset == end, "space has leaked");
    end += extent.size;
  }
  require(end == capacity_bytes, "space has leaked");
}

// Each byte of a segment is free, or has one owner: an entry, a copy, a wipe or the quarantine.
inline void audit_space(const Tier& tier, const CopyPlanner& copy_planner) {
  const size_t slot_count = tier.segments().slot_count();
  std::vector<std::vector<Extent>> extents(slot_count);
  std::vector<uint64_t> stored(slot_count);
  std::vector<uint64_t> unfinished(slot_count);
  const auto add_extent = [&](SegmentSlot slot, Extent extent) { extents[slot].push_back(extent); };
  for (EntryId id = 1; id < tier.index().end_id(); ++id) {
    const Entry& entry = tier.entry(id);
    if (!entry.has_place()) continue;
    if (entry.state == EntryState::kWriting) {
      ++unfinished[entry.slot];
    } else {
      ++stored[entry.slot];
    }
    for (Extent extent : tier.extents(id)) add_extent(entry.slot, extent);
  }
  tier.segments().for_each_quarantined(add_extent);
  tier.wipes().for_each_extent(add_extent);
  copy_planner.for_each_target_extent(tier, add_extent);
  for (size_t slot = 0; slot < slot_count; ++slot) {
    const SegmentState& segment = tier.segments()[slot];
    require(segment.stored_blocks == stored[slot] && segment.unfinished_blocks == unfinished[slot],
            "a segment's count of blocks is wrong");
    if (!segment.is_registered) continue;
    for (const auto& [offset, size] : segment.allocator.gaps()) add_extent(slot, {offset, size});
    audit_coverage(std::move(extents[slot]), segment.allocator.capacity_bytes());
  }
}

// Between calls, an entry has one reference for each child, and every placeholder has a child.
inline void audit_references(const Tier& tier) {
  const auto has_key = [](const Entry& entry) {
    return entry.state != EntryState::kUnused && entry.state != EntryState::kReplica;
  };
  const EntryId end_id = tier.index().end_id();
  std::vector<uint32_t> children(end_id);
  for (EntryId id = 1; id < end_id; ++id) {
    if (has_key(tier.entry(id))) ++children[tier.entry(id).parent];
  }
  for (EntryId id = 1; id < end_id; ++id) {
    const Entry& entry = tier.entry(id);
    if (!has_key(entry)) continue;
    require(entry.ref_count == children[id] + tier.is_retained(id),
            "an entry's references are not its children");
    require(entry.ref_count > 0 || entry.state != EntryState::kPlaceholder,
            "a placeholder has no children");
  }
}

// Each label lists and counts its blocks, and the retained and unsearchable ones add up.
inline void audit_labels(const Tier& tier) {
  std::map<LabelId, std::vector<EntryId>> by_label;
  uint64_t retained_bytes = 0, unsearchable_blocks = 0;
  for (EntryId id = 1; id < tier.index().end_id(); ++id) {
    const Entry& entry = tier.entry(id);
    require(entry.is_writing_or_stored() || entry.label == kPlainLabel, "a label has no block");
    if (has_policy(entry.label)) by_label[entry.label].push_back(id);
    unsearchable_blocks += tier.label_of(id).is_unsearchable;
    if (!tier.is_retained(id)) continue;
    retained_bytes += tier.segments().footprint(entry.size);
    require(tier.has_retained_child(entry.parent), "a retained child is not counted");
  }
  require(retained_bytes == tier.caps().retained_bytes(), "the retained bytes are wrong");
  require(unsearchable_blocks == tier.unsearchable_blocks(), "the unsearchable blocks are wrong");
  for (const auto& [label, ids] : by_label) {
    LabelHolders holders = tier.labels().holders(label, tier.is_disk());
    std::ranges::sort(holders.ids);
    require(holders.blocks == ids.size() && std::ranges::includes(holders.ids, ids),
            "a label does not list its blocks");
  }
}

// Throws std::logic_error at the first inconsistency.
inline void audit(const TieredStore& store) {
  for (const Tier* tier : {&store.memory(), &store.disk()}) {
    audit_space(*tier, store.copy_planner());
    audit_references(*tier);
    audit_labels(*tier);
  }
}

}  // namespace kvpool
