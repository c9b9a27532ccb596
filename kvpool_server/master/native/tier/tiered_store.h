// Joins the memory tier and the disk tier, and carries out what segments and admins ask of them.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "kvpool_server/master/native/index/call_times.h"
#include "kvpool_server/master/native/index/tombstones.h"
#include "kvpool_server/master/native/tier/copy_planner.h"
#include "kvpool_server/master/native/tier/namespace_rules.h"
#include "kvpool_server/master/native/tier/recovery.h"

namespace kvpool {

// Counters that only grow.
struct TableTotals {
  uint64_t evicted_blocks = 0;    // To make room for puts.
  uint64_t abandoned_blocks = 0;  // Their reservation expired, or their writer's stream ended.
  uint64_t lost_blocks = 0;       // Were in a segment when it was removed.
  uint64_t corrupt_blocks = 0;
  uint64_t expired_blocks = 0;
  uint64_t recovered_blocks = 0;  // From inventories.
  uint64_t stored_bytes = 0;
  uint64_t spared_bytes = 0;  // That puts did not have to write, since the block was present.
  uint64_t located_bytes = 0;
};

// A key that entered or left the pool as a whole, for the Watch RPC.
struct KeyChange {
  NamespaceId namespace_id;
  Key key;
  uint8_t is_stored;
};
static_assert(sizeof(KeyChange) == 49);

// The pool's two tiers, with the operations on segments, copies and namespaces. PolicyStore
// and Table add more.
//
// Work that touches every entry is done by a sweep, a slice at a time, so that no call takes long.
// The owner must call sweep() and plan_copies() for as long as has_work().
class TieredStore {
 public:
  static constexpr uint64_t kDiskAlignmentBytes = 4096;  // For direct I/O.

  // `policy` is that of memory. Disks always use LRU.
  TieredStore(uint64_t seed, EvictionPolicy policy, uint64_t copy_timeout_ms)
      : memory_(seed, policy, Allocator::kAlignmentBytes, /*is_disk=*/false, labels_, logs_,
                [this](EntryId id) {
                  add_tombstone(memory_, id);
                  copy_planner_.on_discard(memory_.entry(id));
                }),
        disk_(mix(seed), EvictionPolicy::kLru, kDiskAlignmentBytes, /*is_disk=*/true, labels_,
              logs_, [this](EntryId id) { add_tombstone(disk_, id); }),
        tombstones_(mix(seed + 1)),
        copy_planner_(memory_, disk_, namespaces_, copy_timeout_ms) {}

  // Read-only views.

  const Tier& memory() const { return memory_; }
  const Tier& disk() const { return disk_; }
  const NamespaceRegistry& namespaces() const { return namespaces_; }
  const LabelTable& labels() const { return labels_; }
  const CallTimes& call_times() const { return call_times_; }
  const CopyPlanner& copy_planner() const { return copy_planner_; }
  const TableTotals& totals() const { return totals_; }
  size_t entry_count() const { return memory_.index().size() + disk_.index().size(); }

  // Segments. A function that needs a segment throws std::invalid_argument if the slot has none.

  // Whether a new segment may have this slot. A removed segment keeps it until it has been swept.
  bool is_vacant(SegmentSlot slot) const {
    return memory_.segments().is_vacant(slot) && disk_.segments().is_vacant(slot);
  }

  const SegmentState& segment(SegmentSlot slot) const {
    return (is_disk(slot) ? disk_ : memory_).segments()[slot];
  }

  // Segments on one host have the same number in `host`.
  void add_segment(SegmentSlot slot, uint64_t capacity_bytes, bool is_disk, uint32_t host) {
    if (!is_vacant(slot)) throw std::invalid_argument("the slot is taken");
    Tier& tier = is_disk ? disk_ : memory_;
    tier.add_segment(slot, capacity_bytes, host);
    segments_changed_ms_ = now_ms_;
    update_capacity();
  }

  // Records that two segments are one node's memory and one of its disks.
  void pair_segments(SegmentSlot one, SegmentSlot other) {
    copy_planner_.targets().pair_segments(one, other);
  }

  // A segment that is down keeps its blocks, but they are not hits, and it gets no new ones.
  void set_segment_up(SegmentSlot slot, bool is_up) {
    tier_of(slot).segments().set_up(slot, is_up);
    update_capacity();
  }

  // A slow segment is the last choice for the puts and reads of other hosts, and for copies.
  void set_segment_slow(SegmentSlot slot, bool is_slow) {
    tier_of(slot).segments().set_slow(slot, is_slow);
  }

  // A closed segment gets no new blocks. Opening it again calls off a drain.
  void set_segment_open(SegmentSlot slot, bool is_open) {
    tier_of(slot).segments().set_open(slot, is_open);
    if (!is_open) return;
    emptying_.erase(slot);
    copy_planner_.cancel_drain(slot);
  }

  // Its blocks miss at once, and a sweep removes their entries.
  void remove_segment(SegmentSlot slot) {
    Tier& tier = tier_of(slot);
    totals_.lost_blocks += tier.segments()[slot].stored_blocks;
    copy_planner_.remove_segment(slot);
    logs_.close(slot);
    emptying_.erase(slot);
    tier.wipes().remove_segment(slot);
    tier.segments().remove(slot);
    segments_changed_ms_ = now_ms_;
    update_capacity();
    begin_sweep();
  }

  // Closes a segment, and requests a copy of each of its blocks, with kToDisk or kDrain.
  void empty_segment(SegmentSlot slot, CopyPurpose purpose) {
    set_segment_open(slot, false);
    emptying_[slot] = purpose;
    begin_sweep();
  }

  bool is_emptying(SegmentSlot slot) const {
    return emptying_.contains(slot) || copy_planner_.is_copying_from(slot);
  }

  // Ledgers.

  void open_log(SegmentSlot slot) { logs_.open(slot); }
  size_t log_size(SegmentSlot slot) const { return logs_.size(slot); }
  bool has_long_log() const { return logs_.has_long_log(); }
  std::vector<SegmentSlot> slots_with_log(size_t min_records) const {
    return logs_.slots_with(min_records);
  }
  void take_log(SegmentSlot slot, size_t max_records, auto allocate) {
    logs_.take(slot, max_records, allocate);
  }

  // Adds the blocks in part of a segment's inventory. `purged` flags the records of blocks that
  // were purged. A block that is refused is logged as freed, so that the ledger drops it.
  void recover(SegmentSlot slot, std::span<const LedgerRecord> records,
               std::span<const uint8_t> purged, const PurgedTags& purged_tags) {
    if (purged.size() != records.size()) throw std::invalid_argument("one flag for each record");
    Recovery recovery(tier_of(slot), slot, logs_, rules_, purged_tags);
    const auto number_of = [this](const NamespaceId& id) { return find_or_add_namespace(id); };
    for (size_t first = 0; first < records.size();) {
      const std::span<const LedgerRecord> block = first_block(records.subspan(first));
      if (!purged[first] && recovery.add(block, number_of)) {
        ++totals_.recovered_blocks;
      } else {
        logs_.log_refused(slot, block);
      }
      first += block.size();
    }
  }

  // Says whether blocks that came from an inventory are hits.
  void trust_recovered(bool is_trusted) {
    for (Tier* tier : {&memory_, &disk_}) tier->trust_recovered(is_trusted);
  }

  // Copies.

  // Requests a copy to disk of every block in memory that no disk has.
  void save_all() {
    is_saving_all_ = true;
    begin_sweep();
  }

  std::vector<CopyOrder> plan_copies() { return copy_planner_.plan(now_ms_); }

  void finish_copy(uint64_t number, SegmentSlot target, bool is_copied) {
    copy_planner_.finish(number, target, is_copied);
  }

  // Wipes. A segment is wiped only after enable_wipes().

  void enable_wipes(SegmentSlot slot, bool wipes_expired) {
    tier_of(slot).segments().enable_wipes(slot, wipes_expired);
  }

  void wipe_free_space(SegmentSlot slot) { tier_of(slot).wipes().begin_pass(slot); }

  // Whether the last wipe_free_space(), or any wipe from before it, has yet to end.
  bool is_wiping(SegmentSlot slot) { return tier_of(slot).wipes().is_wiping(slot); }

  std::vector<WipeOrder> plan_wipes() {
    std::vector<WipeOrder> orders;
    for (Tier* tier : {&memory_, &disk_}) {
      tier->wipes().plan(now_ms_, {copy_planner_.oldest_number(), copy_planner_.last_number()},
                         orders);
    }
    return orders;
  }

  void finish_wipe(SegmentSlot slot, bool is_wiped) {
    tier_of(slot).wipes().finish(slot, is_wiped, now_ms_);
  }

  // Namespaces.

  // Returns how many of the keys had a block.
  uint64_t purge_keys(const NamespaceId& id, Keys keys, FreeMode mode) {
    std::vector<uint8_t> had_block(keys.size());
    for (Tier* tier : {&memory_, &disk_}) {
      const std::vector<EntryId> ids = tier->index().find_all(namespaces_.find(id), keys);
      for (size_t i = 0; i < keys.size(); ++i) {
        if (!tier->entry(ids[i]).is_writing_or_stored()) continue;
        tier->discard(ids[i], mode);
        tombstones_.add(id, keys[i], MissReason::kPurged);
        had_block[i] = true;
      }
    }
    return std::ranges::count(had_block, true);
  }

  // The blocks miss at once, and a sweep frees them. Returns how many the fuller tier had.
  uint64_t purge_namespace(const NamespaceId& id, FreeMode mode) {
    const NamespaceNumber ns = namespaces_.find(id);
    if (ns == kUnknownNamespace) return 0;
    const uint64_t blocks =
        std::max(memory_.caps().usage(ns).blocks, disk_.caps().usage(ns).blocks);
    namespaces_.retire(ns);
    is_purging_ = true;
    if (mode == FreeMode::kWipe) purge_mode_ = mode;
    begin_sweep();
    return blocks;
  }

  // Whether the blocks of a purged namespace are still being freed.
  bool is_purging() const { return is_purging_; }

  // NamespaceRules describes these.
  void set_namespace(const NamespaceId& id, uint64_t cap_bytes, TenantNumber tenant) {
    if (rules_.set_namespace(id, cap_bytes, tenant)) begin_sweep();
  }
  void forget_namespace(const NamespaceId& id) { rules_.forget_namespace(id); }

  void set_defaults(uint64_t cap_bytes, uint64_t ttl_ms, double retain_share) {
    rules_.default_cap_bytes = cap_bytes;
    rules_.default_ttl_ms = ttl_ms;
    copy_planner_.retain_share = retain_share;
  }

  double retain_share() const { return copy_planner_.retain_share; }

  // Returns each namespace's evictions from memory since the last call, if it had any.
  std::vector<std::pair<NamespaceId, uint64_t>> take_evictions() {
    std::vector<std::pair<NamespaceId, uint64_t>> counts;
    for (NamespaceNumber ns = 0; ns < namespaces_.end_number(); ++ns) {
      const uint64_t count = memory_.caps().take_evictions(ns);
      if (count) counts.emplace_back(namespaces_.id(ns), count);
    }
    return counts;
  }

  // Sweeps.

  bool has_work() const { return unswept_entries_ > 0 || copy_planner_.can_plan(); }

  // Visits the next slice of entries, if a sweep is under way.
  void sweep() {
    for (size_t count = 0; count < kEntriesPerSlice && unswept_entries_ > 0; ++count) {
      --unswept_entries_;
      ++sweep_cursor_;
      if (sweep_cursor_ >= sweep_end_) sweep_cursor_ = 0;
      for (Tier* tier : {&memory_, &disk_}) {
        if (sweep_cursor_ < tier->index().end_id()) sweep_entry(*tier, sweep_cursor_);
      }
    }
    if (unswept_entries_ > 0) return;
    is_purging_ = false;
    purge_mode_ = FreeMode::kPlain;
    is_saving_all_ = false;
    emptying_.clear();
  }

  // Changes, for the Watch RPC.

  // Starts or stops recording the keys that enter or leave the pool as a whole. Those of a purged
  // namespace are left out.
  void record_changes(bool is_on) {
    changes_.clear();
    memory_.set_change_listener(is_on ? change_recorder(disk_) : nullptr);
    disk_.set_change_listener(is_on ? change_recorder(memory_) : nullptr);
  }

  std::vector<KeyChange> take_changes() { return std::exchange(changes_, {}); }

 protected:
  // What PolicyStore and Table need.

  Tier& mutable_memory() { return memory_; }
  Tier& mutable_disk() { return disk_; }
  CopyPlanner& mutable_copy_planner() { return copy_planner_; }
  LabelTable& mutable_labels() { return labels_; }
  NamespaceRules& mutable_rules() { return rules_; }
  TableTotals& mutable_totals() { return totals_; }
  Tombstones& tombstones() { return tombstones_; }
  uint64_t now_ms() const { return now_ms_; }
  uint64_t live_memory_bytes() const { return live_memory_bytes_; }
  uint64_t segments_changed_ms() const { return segments_changed_ms_; }
  bool is_sweeping() const { return unswept_entries_ > 0; }
  uint64_t live_disk_bytes() const { return live_disk_bytes_; }
  bool has_live_disk() const { return live_disk_bytes_ > 0; }

  void advance_clock(uint64_t now_ms, uint64_t wall_ms) {
    now_ms_ = now_ms;
    labels_.advance(now_ms, wall_ms);
    labels_.collect();
    call_times_.advance(now_ms, memory_.call_count());
    memory_.advance(now_ms);
    disk_.advance(now_ms);
    tombstones_.advance(now_ms, end_entry_id());
  }

  NamespaceNumber find_or_add_namespace(const NamespaceId& id) {
    const NamespaceNumber known = namespaces_.find(id);
    if (known != kUnknownNamespace) return known;
    const NamespaceNumber added = namespaces_.add(id, [&](NamespaceNumber ns) {
      return memory_.index().key_count(ns) == 0 && disk_.index().key_count(ns) == 0;
    });
    rules_.apply(added);
    return added;
  }

  // Starts one whole round from where the cursor is. If each sweep started from the first entry,
  // frequent new sweeps could keep the later entries from ever being visited.
  void begin_sweep() {
    sweep_end_ = end_entry_id();
    unswept_entries_ = sweep_end_;
    sweep();
  }

 private:
  static constexpr size_t kEntriesPerSlice = 8192;

  bool is_disk(SegmentSlot slot) const {
    if (memory_.segments().contains(slot)) return false;
    if (disk_.segments().contains(slot)) return true;
    throw std::invalid_argument("no segment has that slot");
  }

  Tier& tier_of(SegmentSlot slot) { return is_disk(slot) ? disk_ : memory_; }

  EntryId end_entry_id() const {
    return std::max(memory_.index().end_id(), disk_.index().end_id());
  }

  void update_capacity() {
    live_memory_bytes_ = memory_.segments().live_bytes();
    live_disk_bytes_ = disk_.segments().live_bytes();
  }

  // Infers why a block is being discarded. A caller that knows a better reason adds it afterwards.
  void add_tombstone(const Tier& tier, EntryId id) {
    const Entry& entry = tier.entry(id);
    MissReason reason = MissReason::kEvicted;
    if (namespaces_.is_retired(entry.ns)) {
      reason = MissReason::kPurged;
    } else if (labels_.is_expired(entry.label)) {
      reason = MissReason::kExpired;
    } else if (!tier.segment_of(id).is_up) {
      reason = MissReason::kNodeDown;
    } else if (entry.state == EntryState::kWriting) {
      reason = MissReason::kAbandoned;
    }
    tombstones_.add(namespaces_.id(entry.ns), entry.key, reason);
  }

  // A change in one tier is a change to the pool only if the other tier does not have the block.
  Tier::ChangeListener change_recorder(const Tier& other_tier) {
    return [this, &other_tier](const Entry& entry, bool is_stored) {
      const Entry& other = other_tier.entry(other_tier.index().find(entry.ns, entry.key));
      if (other.state == EntryState::kStored || namespaces_.is_retired(entry.ns)) return;
      changes_.push_back({namespaces_.id(entry.ns), entry.key, is_stored});
    };
  }

  // Removes an entry of a removed segment or a purged namespace. A block that stays is added to its
  // cap's LRU list, and gets the copies that save_all() and empty_segment() ask for.
  void sweep_entry(Tier& tier, EntryId id) {
    const Entry& entry = tier.entry(id);
    if (!entry.has_place()) return;
    const bool is_segment_removed = !tier.segment_of(id).is_registered;
    if (entry.state == EntryState::kReplica) {
      if (is_segment_removed) tier.remove_place(id);
    } else if (namespaces_.is_retired(entry.ns)) {
      tier.discard(id, purge_mode_);
    } else if (entry.state == EntryState::kWriting) {
      if (is_segment_removed) tier.discard(id);
    } else if (is_segment_removed) {
      tier.remove_place(id);  // The block stays if it has a replica elsewhere.
    }
    if (entry.is_writing_or_stored())
      tier.relabel(id, rules_.with_default_expiry(entry.ns, entry.label));
    if (entry.state != EntryState::kStored) return;

    tier.caps().add_as_oldest(id);
    if (is_saving_all_ && &tier == &memory_ && !disk_.is_hit(entry.ns, entry.key)) {
      copy_planner_.request(CopyPurpose::kToDisk, memory_, id, entry.slot);
    }
    if (emptying_.empty()) return;
    for (EntryId place : tier.places(id)) {
      const SegmentSlot slot = tier.entry(place).slot;
      const auto found = emptying_.find(slot);
      if (found != emptying_.end()) copy_planner_.request(found->second, tier, id, slot);
    }
  }

  NamespaceRegistry namespaces_;
  LabelTable labels_;
  SegmentLogs logs_{namespaces_, labels_};
  Tier memory_;
  Tier disk_;
  NamespaceRules rules_{memory_, disk_, namespaces_};
  CallTimes call_times_;
  Tombstones tombstones_;
  CopyPlanner copy_planner_;
  TableTotals totals_;
  uint64_t now_ms_ = 0;
  uint64_t live_memory_bytes_ = 0;
  uint64_t live_disk_bytes_ = 0;
  uint64_t segments_changed_ms_ = 0;
  std::vector<KeyChange> changes_;

  // The current sweep, and what it is for.
  EntryId sweep_cursor_ = 0;
  EntryId sweep_end_ = 0;
  size_t unswept_entries_ = 0;
  bool is_purging_ = false;
  FreeMode purge_mode_ = FreeMode::kPlain;
  bool is_saving_all_ = false;
  std::map<SegmentSlot, CopyPurpose> emptying_;
};

}  // namespace kvpool
