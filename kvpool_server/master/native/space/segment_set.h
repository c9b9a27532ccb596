// Keeps the segments of one tier: their state, their free space, and the places of blocks in them.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "kvpool_server/master/native/index/entry.h"
#include "kvpool_server/master/native/space/allocator.h"

namespace kvpool {

// What the master knows of the segment in one slot.
struct SegmentState {
  Allocator allocator;
  // False once the segment is removed. Its entries remain until a sweep has found them.
  bool is_registered = false;
  bool is_up = false;    // While it is down, its blocks are kept but are not hits.
  bool is_open = false;  // To new blocks.
  bool is_slow = false;  // For most of the clients on other hosts.
  bool has_evicted = false;
  bool can_wipe = false;
  bool wipes_expired = false;  // It wipes the place of each block that has an expiry.
  uint32_t host = 0;           // Segments on one host have the same number.
  uint64_t stored_blocks = 0;
  uint64_t stored_bytes = 0;       // The rest of what is allocated cannot be evicted.
  uint64_t unfinished_blocks = 0;  // Those that clients are writing.

  bool accepts_blocks() const { return is_up && is_open; }

  // Whether another segment may have the slot.
  bool is_vacant() const { return !is_registered && !stored_blocks && !unfinished_blocks; }
};

// The extents that hold one block.
struct Place {
  SegmentSlot slot;
  std::vector<Extent> extents;
};

// The segments of one tier, by slot. The slots of the other tier's segments are vacant here.
class SegmentSet {
 public:
  static constexpr uint64_t kQuarantineMs = 3000;

  explicit SegmentSet(uint64_t alignment_bytes) : alignment_bytes_(alignment_bytes) {}

  // Ends the quarantines that are due.
  void advance(uint64_t now_ms) {
    now_ms_ = now_ms;
    while (!quarantine_.empty() && quarantine_.front().end_ms <= now_ms) {
      free(quarantine_.front().slot, {&quarantine_.front().extent, 1});
      quarantine_.pop_front();
    }
  }

  uint64_t now_ms() const { return now_ms_; }

  // Segments.

  const SegmentState& operator[](SegmentSlot slot) const { return segments_[slot]; }
  size_t slot_count() const { return segments_.size(); }
  bool contains(SegmentSlot slot) const {
    return slot < slot_count() && segments_[slot].is_registered;
  }
  bool is_vacant(SegmentSlot slot) const {
    return slot >= slot_count() || segments_[slot].is_vacant();
  }

  // The capacity of the segments that are up.
  uint64_t live_bytes() const {
    uint64_t total = 0;
    for (const SegmentState& segment : segments_) {
      if (segment.is_up) total += segment.allocator.capacity_bytes();
    }
    return total;
  }

  // The same, with those that are down.
  uint64_t registered_bytes() const {
    uint64_t total = 0;
    for (const SegmentState& segment : segments_) total += segment.allocator.capacity_bytes();
    return total;
  }

  void add(SegmentSlot slot, uint64_t capacity_bytes, uint32_t host) {
    if (slot >= segments_.size()) {
      segments_.resize(slot + 1);
      accepts_blocks_.resize(slot + 1);
      may_have_room_.resize(slot + 1);
    }
    segments_[slot] = {.allocator = Allocator(round_down(capacity_bytes)),
                       .is_registered = true,
                       .is_up = true,
                       .is_open = true,
                       .host = host};
    accepts_blocks_[slot] = true;
    may_have_room_[slot] = true;
    slots_by_host_[host].push_back(slot);
  }

  // The segment's counts of blocks remain, and fall as its entries are removed.
  void remove(SegmentSlot slot) {
    std::erase_if(quarantine_, [&](const QuarantinedExtent& item) { return item.slot == slot; });
    SegmentState& segment = segments_[slot];
    segment.allocator = Allocator();
    segment.is_registered = false;
    segment.is_up = false;
    segment.is_open = false;
    segment.can_wipe = false;
    accepts_blocks_[slot] = false;
    slow_slots_.erase(slot);
    std::erase(slots_by_host_[segment.host], slot);
    if (slots_by_host_[segment.host].empty()) slots_by_host_.erase(segment.host);
  }

  void set_up(SegmentSlot slot, bool is_up) {
    segments_[slot].is_up = is_up;
    accepts_blocks_[slot] = segments_[slot].accepts_blocks();
  }
  void set_open(SegmentSlot slot, bool is_open) {
    segments_[slot].is_open = is_open;
    accepts_blocks_[slot] = segments_[slot].accepts_blocks();
  }
  void set_slow(SegmentSlot slot, bool is_slow) {
    segments_[slot].is_slow = is_slow;
    slow_slots_.erase(slot);
    if (is_slow) slow_slots_.insert(slot);
  }
  void enable_wipes(SegmentSlot slot, bool wipes_expired) {
    segments_[slot].can_wipe = true;
    segments_[slot].wipes_expired = wipes_expired;
  }
  void note_eviction(SegmentSlot slot) { segments_[slot].has_evicted = true; }

  // These spare each put a look at every segment's state, of which a large pool has thousands.

  const std::vector<uint8_t>& accepts_blocks_by_slot() const { return accepts_blocks_; }
  bool any_accepts_blocks() const { return std::ranges::count(accepts_blocks_, true); }
  const std::set<SegmentSlot>& slow_slots() const { return slow_slots_; }

  // False if the segment was found to be full, and has got no free bytes or spare since.
  bool may_have_room(SegmentSlot slot) const { return may_have_room_[slot]; }
  void set_may_have_room(SegmentSlot slot, bool may) { may_have_room_[slot] = may; }

  // The segments that would be lost together with this one: those on its host. If the tier has only
  // one host, it is the segment alone.
  std::vector<SegmentSlot> failure_domain(SegmentSlot slot) const {
    const auto same_host = slots_by_host_.find(segments_[slot].host);
    if (same_host == slots_by_host_.end() || slots_by_host_.size() == 1) return {slot};
    return same_host->second;
  }

  // The best of these segments that accepts blocks: the one that is named most often, and then the
  // one with the most free bytes.
  std::optional<SegmentSlot> best_of(SegmentSlots slots) const {
    std::optional<SegmentSlot> best;
    for (SegmentSlot slot : slots) {
      if (slot >= segments_.size() || !segments_[slot].accepts_blocks()) continue;
      if (!best || preference(slot, slots) > preference(*best, slots)) best = slot;
    }
    return best;
  }

  HostTag host_tag(SegmentSlot slot) const { return tag_of_host(segments_[slot].host); }

  // Free space.

  // The bytes that a block of this size takes up in this tier.
  uint64_t footprint(uint64_t size) const { return round_down(size + alignment_bytes_ - 1); }

  // Fills `place` and returns true if the segment has room in at most so many extents.
  bool allocate(SegmentSlot slot, uint32_t size, size_t max_extents, Place& place) {
    place.slot = slot;
    return segments_[slot].allocator.allocate(footprint(size), max_extents, place.extents);
  }

  // Allocates exactly the place that an inventory reports. Returns false, and changes nothing, if
  // no block of that size can lie there.
  bool allocate_at(const Place& place, uint32_t size) {
    uint64_t taken_bytes = 0;
    size_t taken_extents = 0;
    for (Extent extent : place.extents) {
      if (extent.offset % alignment_bytes_ || extent.size % alignment_bytes_) break;
      const bool was_free = segments_[place.slot].allocator.allocate_at(extent);
      if (!was_free) break;
      taken_bytes += extent.size;
      ++taken_extents;
    }
    const bool is_valid =
        size && taken_extents == place.extents.size() && taken_bytes == footprint(size);
    if (!is_valid) free(place.slot, std::span(place.extents).first(taken_extents));
    return is_valid;
  }

  // Allocates an extent that is free.
  void take(SegmentSlot slot, Extent extent) { segments_[slot].allocator.allocate_at(extent); }

  void free(SegmentSlot slot, std::span<const Extent> extents) {
    if (!segments_[slot].is_registered) return;
    for (Extent extent : extents) segments_[slot].allocator.free(extent);
    may_have_room_[slot] = true;
  }

  // Frees a place after kQuarantineMs, since its writer may still write to it. Late bytes would
  // only make the next block there fail its checksum, and waiting makes even that rare.
  void quarantine(SegmentSlot slot, std::span<const Extent> extents) {
    if (!segments_[slot].is_registered) return;
    for (Extent extent : extents) quarantine_.push_back({now_ms_ + kQuarantineMs, slot, extent});
  }

  // Frees the extent at this offset now, if it is in quarantine.
  void end_quarantine(SegmentSlot slot, uint64_t offset) {
    const auto found = std::ranges::find_if(quarantine_, [&](const QuarantinedExtent& item) {
      return item.slot == slot && item.extent.offset == offset;
    });
    if (found == quarantine_.end()) return;
    free(slot, {&found->extent, 1});
    quarantine_.erase(found);
  }

  // When the last of a segment's present quarantines ends, or 0 if it has none.
  uint64_t quarantine_end_ms(SegmentSlot slot) const {
    const auto is_its = [&](const QuarantinedExtent& item) { return item.slot == slot; };
    const auto last = std::find_if(quarantine_.rbegin(), quarantine_.rend(), is_its);
    return last == quarantine_.rend() ? 0 : last->end_ms;
  }

  // Calls `visit(slot, extent)`.
  void for_each_quarantined(auto visit) const {
    for (const QuarantinedExtent& item : quarantine_) visit(item.slot, item.extent);
  }

  // The places of entries.

  // Records an allocated place in an entry.
  void set_place(EntryId id, Entry& entry, const Place& place, uint32_t size) {
    entry.slot = place.slot;
    entry.size = size;
    entry.offset = place.extents.size() == 1 ? place.extents[0].offset : kScattered;
    if (entry.offset == kScattered) scattered_extents_[id] = place.extents;
  }

  // Undoes set_place(). It does not free the bytes.
  void clear_place(EntryId id, const Entry& entry) {
    if (entry.offset == kScattered) scattered_extents_.erase(id);
  }

  // The result is valid until the next call.
  std::span<const Extent> extents(EntryId id, const Entry& entry) const {
    if (entry.offset == kScattered) return scattered_extents_.at(id);
    only_extent_ = {entry.offset, footprint(entry.size)};
    return {&only_extent_, 1};
  }

  // If the block has several extents, they are appended to `extents`, and the ticket points there.
  Ticket ticket(EntryId id, const Entry& entry, std::vector<Extent>& extents) const {
    Ticket ticket{entry.write_id, entry.offset, entry.size, entry.slot, 1};
    if (entry.offset == kScattered) {
      const std::vector<Extent>& own = scattered_extents_.at(id);
      ticket.offset = extents.size();
      ticket.extent_count = own.size();
      extents.insert(extents.end(), own.begin(), own.end());
    }
    return ticket;
  }

  void count_write_begun(const Entry& entry) { ++segments_[entry.slot].unfinished_blocks; }
  void count_write_ended(const Entry& entry) { --segments_[entry.slot].unfinished_blocks; }

  void count_stored(const Entry& entry) {
    ++segments_[entry.slot].stored_blocks;
    segments_[entry.slot].stored_bytes += footprint(entry.size);
  }

  void count_removed(const Entry& entry) {
    --segments_[entry.slot].stored_blocks;
    segments_[entry.slot].stored_bytes -= footprint(entry.size);
  }

 private:
  // The offset of an entry whose extents are in scattered_extents_.
  static constexpr uint64_t kScattered = (uint64_t(1) << 56) - 1;

  struct QuarantinedExtent {
    uint64_t end_ms;
    SegmentSlot slot;
    Extent extent;
  };

  uint64_t round_down(uint64_t bytes) const { return bytes & ~(alignment_bytes_ - 1); }

  // A sort key: the higher, the better the segment is for a new block.
  std::pair<int64_t, uint64_t> preference(SegmentSlot slot, SegmentSlots preferred) const {
    return {std::ranges::count(preferred, slot), segments_[slot].allocator.free_bytes()};
  }

  const uint64_t alignment_bytes_;
  std::vector<SegmentState> segments_;
  std::vector<uint8_t> accepts_blocks_;  // By slot.
  std::vector<uint8_t> may_have_room_;   // By slot.
  std::set<SegmentSlot> slow_slots_;
  std::unordered_map<uint32_t, std::vector<SegmentSlot>> slots_by_host_;  // Registered ones.
  std::unordered_map<EntryId, std::vector<Extent>> scattered_extents_;
  std::deque<QuarantinedExtent> quarantine_;  // The oldest first.
  mutable Extent only_extent_;                // What extents() returns for a contiguous block.
  uint64_t now_ms_ = 0;
};

}  // namespace kvpool
