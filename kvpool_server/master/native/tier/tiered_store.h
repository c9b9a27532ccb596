// The memory and disk tiers, as nodes come and go and operators step in.
#pragma once

#include <ranges>
#include <stdexcept>
#include <utility>

#include "kvpool_server/master/native/observe/tombstones.h"
#include "kvpool_server/master/native/space/copy_planner.h"

namespace kvpool {

using Keys = std::span<const Key>;

struct Totals {
  uint64_t evicted_blocks = 0, abandoned_blocks = 0, lost_blocks = 0, corrupt_blocks = 0;
  uint64_t stored_bytes = 0, spared_bytes = 0, located_bytes = 0, recovered_blocks = 0;
};

// Whatever touches every entry is done by a sweep, a slice at a time, so that no call pauses.
class Pool {
 public:
  static constexpr uint64_t kDiskAlignment = 4096;  // For direct I/O.

  Pool(uint64_t seed, Policy policy)
      : memory(seed, policy, Allocator::kAlignment, logs),
        disk(mix(seed), Policy::kLru, kDiskAlignment, logs),
        departures(mix(seed + 1)) {
    for (Tier* tier : {&memory, &disk})
      tier->on_discard = [this, tier](EntryId id) { note_departure(*tier, id); };
  }

  Names names;
  Logs logs{names};
  Tier memory, disk;
  Tombstones departures;
  CopyPlanner moves{memory, disk, names};
  Totals totals;
  uint64_t now_ms = 0;

  void advance(uint64_t to_ms) {
    now_ms = to_ms;
    for (Tier* tier : {&memory, &disk}) tier->leases.advance(now_ms), tier->space.advance(now_ms);
    memory.uses.advance(now_ms), memory.reservations.advance(now_ms);
    departures.advance(now_ms, std::max(memory.index.end_id(), disk.index.end_id()));
  }

  // Nodes.

  bool is_vacant(uint16_t node) {
    return std::ranges::all_of(std::array{&memory, &disk}, [&](Tier* tier) {
      return node >= tier->space.segments.size() || tier->space.segments[node].is_vacant();
    });
  }

  const Segment& segment(uint16_t node) { return tier_of(node).space.segments[node]; }

  void add_node(uint16_t node, uint64_t capacity, bool is_disk) {
    if (!is_vacant(node)) throw std::invalid_argument("the slot is taken");
    (is_disk ? disk : memory).space.add(node, capacity);
    recount();
  }

  // A node that is down keeps its blocks, but they are not hits and it gets no new ones.
  void set_node_up(uint16_t node, bool up) {
    tier_of(node).space.segments[node].up = up;
    recount();
  }

  void set_node_open(uint16_t node, bool is_open) {
    tier_of(node).space.segments[node].is_open = is_open;
    if (is_open) emptying_.erase(node), moves.stop_draining(node);
  }

  void remove_node(uint16_t node) {
    Tier& tier = tier_of(node);
    totals.lost_blocks += segment(node).blocks;
    moves.forget(node), logs.close(node), emptying_.erase(node);
    tier.space.remove(node);
    recount(), begin_sweep();
  }

  // Closes a node, and wishes each of its blocks to be saved or drained.
  void empty_node(uint16_t node, Purpose purpose) {
    set_node_open(node, false);
    emptying_[node] = purpose;
    begin_sweep();
  }

  void save_all() { is_saving_ = true, begin_sweep(); }

  bool is_emptying(uint16_t node) { return emptying_.contains(node) || moves.is_busy(node); }

  // Takes in part of a node's inventory. The node is told to forget what is refused.
  void recover(uint16_t node, std::span<const Record> records, std::span<const uint8_t> purged) {
    if (purged.size() != records.size()) throw std::invalid_argument("one flag for each record");
    Tier& tier = tier_of(node);
    Place place{node, {}};
    for (size_t first = 0, end; first < records.size(); first = end) {
      const Record& record = records[first];
      place.extents.clear();
      for (end = first; end < records.size() && (end == first || records[end].extent); ++end)
        place.extents.push_back({records[end].offset, records[end].extent_bytes});
      const bool is_whole = record.write_id && !record.extent && record.extent_count == end - first &&
                            record.extent_count <= Allocator::kMaxExtents;
      if (is_whole && !purged[first] && tier.space.take(place, record.size)) {
        Block block{number(record.namespace_id), record.key, {}, record.write_id, record.size};
        if (record.has_parent) block.parent = record.parent;
        if (tier.settle(block, place, true)) {
          ++totals.recovered_blocks;
          continue;
        }
        tier.space.free(node, place.extents);
      }
      for (Extent extent : place.extents) logs.free(node, extent.offset);
    }
  }

  // Namespaces.

  void purge_keys(const NamespaceId& id, Keys keys) {
    for (Tier* tier : {&memory, &disk})
      for (EntryId entry : tier->index.find_all(names.find(id), keys))
        if (tier->index[entry].state >= State::kWriting)
          tier->discard(entry), departures.add(id, tier->index[entry].key, Reason::kPurged);
  }

  // The blocks miss at once, and a sweep frees them.
  void purge_namespace(const NamespaceId& id) {
    const uint32_t name = names.find(id);
    if (name == Names::kEmpty) return;
    names.retire(name);
    is_purging = true;
    begin_sweep();
  }

  // For each tier. 0 means none.
  void set_cap(const NamespaceId& id, uint64_t bytes) {
    caps_[id] = bytes;
    if (const uint32_t name = names.find(id); name && memory.caps[name].cap_bytes != bytes)
      apply_cap(name), begin_sweep();
  }

  // It stays in force for as long as the namespace has blocks.
  void forget_cap(const NamespaceId& id) { caps_.erase(id); }

  uint64_t default_cap_bytes = 0;  // For a namespace whose fields are not known.

  // Sweeps.

  bool is_purging = false;
  bool is_sweeping() const { return unswept_; }

  void sweep() {
    for (size_t count = 0; unswept_ && count < kSweepEntries; ++count, --unswept_) {
      if (++cursor_ >= sweep_end_) cursor_ = 0;
      for (Tier* tier : {&memory, &disk})
        if (cursor_ < tier->index.end_id()) visit(*tier, cursor_);
    }
    if (!unswept_) is_purging = is_saving_ = false, emptying_.clear();
  }

  // Changes.

  // Keys that appear in or leave the pool as a whole. A purged namespace's are left out.
  void record_changes(bool is_on) {
    changes_.clear();
    for (auto [tier, other] : {std::pair(&memory, &disk), std::pair(&disk, &memory)}) {
      tier->on_change = [this, other = other](const Entry& entry, bool is_stored) {
        const EntryId twin = other->index.find(entry.space, entry.key);
        if (other->index[twin].state != State::kStored && !names.is_retired(entry.space))
          changes_.push_back({names.id(entry.space), entry.key, is_stored});
      };
      if (!is_on) tier->on_change = nullptr;
    }
  }

  std::vector<Change> take_changes() { return std::exchange(changes_, {}); }

 protected:
  uint32_t number(const NamespaceId& id) {
    if (uint32_t name = names.find(id)) return name;
    const uint32_t name = names.add(id, [&](uint32_t old) {
      return !memory.index.count(old) && !disk.index.count(old);
    });
    apply_cap(name);
    return name;
  }

  uint64_t live_bytes_ = 0;  // Of memory.
  bool has_disk_ = false;

 private:
  static constexpr size_t kSweepEntries = 8192;

  Tier& tier_of(uint16_t node) {
    for (Tier* tier : {&memory, &disk})
      if (node < tier->space.segments.size() && tier->space.segments[node].is_lent) return *tier;
    throw std::invalid_argument("no node has that slot");
  }

  // A caller that knows a better reason adds it afterwards.
  void note_departure(Tier& tier, EntryId id) {
    const Entry& entry = tier.index[id];
    Reason reason = entry.state == State::kWriting ? Reason::kAbandoned : Reason::kEvicted;
    if (!tier.segment_of(id).up) reason = Reason::kNodeDown;
    if (names.is_retired(entry.space)) reason = Reason::kPurged;
    departures.add(names.id(entry.space), entry.key, reason);
  }

  void recount() { live_bytes_ = memory.space.live_bytes(), has_disk_ = disk.space.live_bytes(); }

  void apply_cap(uint32_t name) {
    auto cap = caps_.find(names.id(name));
    for (Tier* tier : {&memory, &disk})
      tier->caps.set(name, cap == caps_.end() ? default_cap_bytes : cap->second);
  }

  // One whole round from where the last one is, so that a stream of reasons cannot keep the
  // later entries waiting.
  void begin_sweep() {
    unswept_ = sweep_end_ = std::max(memory.index.end_id(), disk.index.end_id());
    sweep();
  }

  void visit(Tier& tier, EntryId id) {
    Entry& entry = tier.index[id];
    if (entry.state <= State::kHole) return;
    if (entry.state == State::kCopy) return tier.segment_of(id).is_lent ? void() : tier.lose(id);
    if (names.is_retired(entry.space)) return tier.discard(id);
    if (entry.state == State::kWriting) return tier.segment_of(id).is_lent ? void() : tier.discard(id);
    if (!tier.segment_of(id).is_lent) tier.lose(id);
    if (entry.state != State::kStored) return;
    tier.caps.include(id);
    if (is_saving_ && &tier == &memory && !disk.is_hit(disk.index.find(entry.space, entry.key)))
      moves.wish(Purpose::kSave, memory, id, entry.node);
    if (emptying_.empty()) return;
    for (EntryId place : tier.places(id))
      if (auto found = emptying_.find(tier.index[place].node); found != emptying_.end())
        moves.wish(found->second, tier, id, found->first);
  }

  std::map<NamespaceId, uint64_t> caps_;
  std::map<uint16_t, Purpose> emptying_;  // Nodes whose blocks the sweep is looking for.
  bool is_saving_ = false;                // It is looking for blocks that no disk has.
  std::vector<Change> changes_;
  EntryId cursor_ = 0, sweep_end_ = 0, unswept_ = 0;
};

}  // namespace kvpool
