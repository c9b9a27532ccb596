// The segments of all nodes: where a block goes, and when its place may be used again.
#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "allocator.h"
#include "index.h"

namespace kvpool {

struct Segment {
  Allocator allocator;
  bool up = false;
  uint64_t blocks = 0, stored_bytes = 0;  // The rest of what is allocated cannot be evicted.
};

class Space {
 public:
  static constexpr uint64_t kQuarantineMs = 3000;

  std::vector<Segment> segments;  // By node slot.

  uint64_t live_bytes() const {
    uint64_t total = 0;
    for (const Segment& segment : segments) total += segment.up ? segment.allocator.capacity() : 0;
    return total;
  }

  // The nodes to try, best first: the caller's, then the emptiest.
  std::vector<uint16_t> ranked(std::span<const uint16_t> preferred) const {
    std::vector<uint16_t> nodes;
    for (size_t node = 0; node < segments.size(); ++node)
      if (segments[node].up) nodes.push_back(node);
    std::ranges::stable_sort(nodes, std::greater(), [&](uint16_t node) {
      return std::pair(std::ranges::count(preferred, node), segments[node].allocator.free_bytes());
    });
    return nodes;
  }

  bool place(EntryId id, Entry& entry, uint16_t node, uint32_t size) {
    if (!segments[node].allocator.allocate(size, scratch_)) return false;
    entry.node = node, entry.size = size;
    entry.offset = scratch_.size() == 1 ? scratch_[0].offset : kScattered;
    if (entry.offset == kScattered) scattered_[id] = scratch_;
    return true;
  }

  Ticket ticket(EntryId id, const Entry& entry, std::vector<Extent>& extents) const {
    Ticket ticket{entry.write_id, entry.offset, entry.size, entry.node, 1};
    if (entry.offset == kScattered) {
      const std::vector<Extent>& own = scattered_.at(id);
      ticket.offset = extents.size(), ticket.extent_count = own.size();
      extents.insert(extents.end(), own.begin(), own.end());
    }
    return ticket;
  }

  void free(EntryId id, const Entry& entry) {
    vacate(id, entry, [&](Extent extent) { segments[entry.node].allocator.free(extent); });
  }

  // For a place that its writer may still write to. Late bytes would only cost the next block
  // there its checksum; waiting makes even that rare.
  void quarantine(EntryId id, const Entry& entry, uint64_t now_ms) {
    vacate(id, entry, [&](Extent extent) {
      quarantine_.push_back({now_ms + kQuarantineMs, entry.node, extent});
    });
  }

  void advance(uint64_t now_ms) {
    for (; !quarantine_.empty() && quarantine_[0].end_ms <= now_ms; quarantine_.pop_front())
      segments[quarantine_[0].node].allocator.free(quarantine_[0].extent);
  }

  // No entry may still be on the node.
  void remove(uint16_t node) {
    std::erase_if(quarantine_, [&](const Held& held) { return held.node == node; });
    segments[node] = Segment();
  }

 private:
  static constexpr uint64_t kScattered = UINT64_MAX;

  struct Held {
    uint64_t end_ms;
    uint16_t node;
    Extent extent;
  };

  template <class Visit>
  void vacate(EntryId id, const Entry& entry, Visit visit) {
    if (entry.offset != kScattered) return visit({entry.offset, Allocator::footprint(entry.size)});
    for (Extent extent : scattered_.at(id)) visit(extent);
    scattered_.erase(id);
  }

  std::unordered_map<EntryId, std::vector<Extent>> scattered_;
  std::deque<Held> quarantine_;
  std::vector<Extent> scratch_;
};

}  // namespace kvpool
