// The segments of one tier: where a block goes, and when its place may be used again.
#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "kvpool_server/master/native/space/allocator.h"
#include "kvpool_server/master/native/index/index.h"

namespace kvpool {

struct Segment {
  Allocator allocator;
  bool is_lent = false;  // Its entries outlast it until a sweep has found them.
  bool up = false;
  bool is_open = false;  // To new blocks.
  uint64_t blocks = 0, stored_bytes = 0;  // The rest of what is allocated cannot be evicted.
  uint64_t unfinished = 0;                // Blocks that clients are writing.

  bool accepts() const { return up && is_open; }
  bool is_vacant() const { return !is_lent && !blocks && !unfinished; }
};

struct Place {
  uint16_t node;
  std::vector<Extent> extents;
};

class Space {
 public:
  static constexpr uint64_t kQuarantineMs = 3000;

  explicit Space(uint64_t alignment) : alignment_(alignment) {}

  std::vector<Segment> segments;  // By node slot.

  uint64_t footprint(uint64_t size) const { return (size + alignment_ - 1) & -alignment_; }

  uint64_t live_bytes() const {
    uint64_t total = 0;
    for (const Segment& segment : segments) total += segment.up ? segment.allocator.capacity() : 0;
    return total;
  }

  void add(uint16_t node, uint64_t capacity) {
    if (node >= segments.size()) segments.resize(node + 1);
    segments[node] = {Allocator(capacity & -alignment_), true, true, true};
  }

  void remove(uint16_t node) {
    std::erase_if(quarantine_, [&](const Held& held) { return held.node == node; });
    Segment& segment = segments[node];
    segment.allocator = Allocator(), segment.is_lent = segment.up = segment.is_open = false;
  }

  // The nodes to try, best first: those that the caller names most often, then the emptiest.
  std::vector<uint16_t> ranked(std::span<const uint16_t> preferred) const {
    std::vector<uint16_t> nodes;
    for (size_t node = 0; node < segments.size(); ++node)
      if (segments[node].accepts()) nodes.push_back(node);
    std::ranges::stable_sort(nodes, std::greater(), [&](uint16_t n) { return merit(n, preferred); });
    return nodes;
  }

  // Of these nodes, the one that would come first.
  std::optional<uint16_t> best_of(std::span<const uint16_t> nodes) const {
    std::optional<uint16_t> best;
    for (uint16_t node : nodes)
      if (node < segments.size() && segments[node].accepts())
        if (!best || merit(node, nodes) > merit(*best, nodes)) best = node;
    return best;
  }

  bool allocate(uint16_t node, uint32_t size, Place& place) {
    place.node = node;
    return segments[node].allocator.allocate(footprint(size), place.extents);
  }

  // Takes the very place that a node reports. False if no block of that size can lie there.
  bool take(const Place& place, uint32_t size) {
    uint64_t total = 0;
    size_t taken = 0;
    for (Extent extent : place.extents) {
      if ((extent.offset | extent.size) % alignment_) break;
      if (!segments[place.node].allocator.take(extent)) break;
      total += extent.size, ++taken;
    }
    if (size && taken == place.extents.size() && total == footprint(size)) return true;
    free(place.node, std::span(place.extents).first(taken));
    return false;
  }

  void free(uint16_t node, std::span<const Extent> extents) {
    if (segments[node].is_lent)
      for (Extent extent : extents) segments[node].allocator.free(extent);
  }

  // For a place that its writer may still write to. Late bytes would only cost the next block
  // there its checksum; waiting makes even that rare.
  void quarantine(uint16_t node, std::span<const Extent> extents) {
    if (segments[node].is_lent)
      for (Extent extent : extents) quarantine_.push_back({now_ms_ + kQuarantineMs, node, extent});
  }

  void for_each_quarantined(auto visit) const {
    for (const Held& held : quarantine_) visit(held.node, held.extent);
  }

  void advance(uint64_t now_ms) {
    now_ms_ = now_ms;
    for (; !quarantine_.empty() && quarantine_[0].end_ms <= now_ms; quarantine_.pop_front())
      segments[quarantine_[0].node].allocator.free(quarantine_[0].extent);
  }

  void occupy(EntryId id, Entry& entry, const Place& place, uint32_t size) {
    entry.node = place.node, entry.size = size;
    entry.offset = place.extents.size() == 1 ? place.extents[0].offset : kScattered;
    if (entry.offset == kScattered) scattered_[id] = place.extents;
  }

  void vacate(EntryId id, const Entry& entry) {
    if (entry.offset == kScattered) scattered_.erase(id);
  }

  // Valid until the next call.
  std::span<const Extent> extents(EntryId id, const Entry& entry) {
    if (entry.offset == kScattered) return scattered_.at(id);
    only_extent_ = {entry.offset, footprint(entry.size)};
    return {&only_extent_, 1};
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

 private:
  static constexpr uint64_t kScattered = UINT64_MAX;

  struct Held {
    uint64_t end_ms;
    uint16_t node;
    Extent extent;
  };

  std::pair<int64_t, uint64_t> merit(uint16_t node, std::span<const uint16_t> preferred) const {
    return {std::ranges::count(preferred, node), segments[node].allocator.free_bytes()};
  }

  const uint64_t alignment_;
  uint64_t now_ms_ = 0;
  std::unordered_map<EntryId, std::vector<Extent>> scattered_;
  std::deque<Held> quarantine_;
  Extent only_extent_;
};

}  // namespace kvpool
