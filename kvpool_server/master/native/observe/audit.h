// Checks the table's books against its entries. The simulation and the fuzzers call it.
#pragma once

#include "kvpool_server/master/native/pool.h"

namespace kvpool {

inline void require(bool is_so, const char* problem) {
  if (!is_so) throw std::logic_error(problem);
}

// Each byte of a segment is free, or has exactly one owner: an entry, a copy or the quarantine.
inline void audit_space(Tier& tier, const CopyPlanner& moves) {
  std::vector<std::vector<Extent>> owned(tier.space.segments.size());
  std::vector<uint64_t> blocks(owned.size()), unfinished(owned.size());
  auto own = [&](uint16_t node, Extent extent) { owned[node].push_back(extent); };
  for (EntryId id = 1; id < tier.index.end_id(); ++id) {
    const Entry& entry = tier.index[id];
    if (entry.state <= State::kHole) continue;
    ++(entry.state == State::kWriting ? unfinished : blocks)[entry.node];
    for (Extent extent : tier.space.extents(id, entry)) own(entry.node, extent);
  }
  tier.space.for_each_quarantined(own), moves.for_each_target(tier, own);
  for (size_t node = 0; node < owned.size(); ++node) {
    const Segment& segment = tier.space.segments[node];
    require(segment.blocks == blocks[node] && segment.unfinished == unfinished[node],
            "a segment's count of blocks is wrong");
    if (!segment.is_lent) continue;
    for (auto [offset, size] : segment.allocator.gaps()) own(node, {offset, size});
    std::ranges::sort(owned[node], {}, &Extent::offset);
    uint64_t end = 0;
    for (Extent extent : owned[node]) {
      require(extent.offset >= end, "a slot has two owners");
      require(extent.offset == end, "space has leaked");
      end += extent.size;
    }
    require(end == segment.allocator.capacity(), "space has leaked");
  }
}

// Between calls, only its children hold an entry.
inline void audit_holds(Tier& tier) {
  std::vector<uint32_t> children(tier.index.end_id());
  auto is_hashed = [](const Entry& e) { return e.state >= State::kHole && e.state != State::kCopy; };
  for (EntryId id = 1; id < tier.index.end_id(); ++id)
    if (is_hashed(tier.index[id])) ++children[tier.index[id].parent];
  for (EntryId id = 1; id < tier.index.end_id(); ++id)
    if (const Entry& entry = tier.index[id]; is_hashed(entry))
      require(entry.holds == children[id] && (entry.holds || entry.state != State::kHole),
              "an entry is held by nothing, or not by its child");
}

inline void audit(Pool& pool) {
  for (Tier* tier : {&pool.memory, &pool.disk}) audit_space(*tier, pool.moves), audit_holds(*tier);
}

}  // namespace kvpool
