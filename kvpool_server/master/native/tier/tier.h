// A tier is all the memory segments, or all the disk segments, with the entries of their blocks.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <tuple>
#include <vector>

#include "kvpool_server/master/native/eviction/adaptive.h"
#include "kvpool_server/master/native/eviction/lru.h"
#include "kvpool_server/master/native/space/namespace_caps.h"
#include "kvpool_server/master/native/space/reservations.h"
#include "kvpool_server/master/native/space/segment_logs.h"
#include "kvpool_server/master/native/space/segment_set.h"
#include "kvpool_server/master/native/space/wipes.h"
#include "kvpool_server/master/native/tier/replicas.h"
#include "kvpool_server/master/native/tier/retained_children.h"
#include "kvpool_server/master/native/tier/victim_costs.h"

namespace kvpool {

// What becomes of the bytes in a place that is freed.
enum class FreeMode {
  kPlain,     // They are wiped only if the block has an expiry, and its segment wipes such blocks.
  kWipe,      // They are wiped before the place is used again.
  kForReuse,  // A new block is about to take the place.
};

enum class EvictionPolicy { kLru, kAdaptive };

// The blocks of one tier. Every change of an entry's state is made here, so that the index, the
// segments, the evictor, the caps and the logs always agree.
//
//   kPlaceholder --begin_write()--> kWriting --commit()--> kStored
//   kPlaceholder --adopt()--> kStored
//   kWriting or kStored --discard()--> kPlaceholder, which is erased once it has no references
//
// A stored entry holds its block's primary place. Each further place is an entry of state kReplica,
// whose parent is the primary. An id called `place` may be of either kind.
class Tier {
 public:
  // Called just before a block is discarded.
  using DiscardListener = std::function<void(EntryId)>;
  // Called when a block has been stored, or a stored one removed.
  using ChangeListener = std::function<void(const Entry&, bool is_stored)>;

  Tier(uint64_t seed, EvictionPolicy policy, uint64_t alignment_bytes, bool is_disk,
       LabelTable& labels, SegmentLogs& logs, DiscardListener on_discard)
      : index_(mix(seed)),
        accesses_(mix(~seed)),
        segments_(alignment_bytes),
        is_disk_(is_disk),
        labels_(labels),
        logs_(logs),
        on_discard_(std::move(on_discard)) {
    if (policy == EvictionPolicy::kLru) {
      evictor_ = std::make_unique<LruEvictor>(index_, call_count_);
    } else {
      evictor_ = std::make_unique<AdaptiveEvictor>(index_, leases_, accesses_, seed);
    }
  }
  Tier(const Tier&) = delete;

  // The parts. Entries and leases can only be read from outside.

  bool is_disk() const { return is_disk_; }
  const Index& index() const { return index_; }
  const LabelTable& labels() const { return labels_; }
  LabelTable& labels() { return labels_; }
  const Wipes& wipes() const { return wipes_; }
  Wipes& wipes() { return wipes_; }
  const Leases& leases() const { return leases_; }
  const SegmentSet& segments() const { return segments_; }
  SegmentSet& segments() { return segments_; }
  const NamespaceCaps& caps() const { return caps_; }
  NamespaceCaps& caps() { return caps_; }
  Reservations& reservations() { return reservations_; }
  AccessTracker& accesses() { return accesses_; }
  Evictor& evictor() { return *evictor_; }
  const Replicas& replicas() const { return replicas_; }
  Replicas& replicas() { return replicas_; }
  VictimCosts& victim_costs() { return victim_costs_; }

  void add_segment(SegmentSlot slot, uint64_t capacity_bytes, uint32_t host) {
    segments_.add(slot, capacity_bytes, host);
    evictor_->add_segment(slot);
    replicas_.add_segment(slot);
    victim_costs_.add_segment(slot);
  }

  // Moves the clock of Entry::used_at. Call it for each call of a client that may touch blocks.
  void count_call() { ++call_count_; }
  uint32_t call_count() const { return call_count_; }

  void advance(uint64_t now_ms) {
    leases_.advance(now_ms);
    segments_.advance(now_ms);
    accesses_.advance(now_ms);
    reservations_.advance(now_ms);
  }

  // Pass nullptr for none.
  void set_change_listener(ChangeListener on_change) { on_change_ = std::move(on_change); }

  // Says whether blocks that came from an inventory are hits.
  void trust_recovered(bool is_trusted) { trusts_recovered_ = is_trusted; }

  // Queries.

  const Entry& entry(EntryId id) const { return index_[id]; }
  const SegmentState& segment_of(EntryId place) const { return segments_[index_[place].slot]; }
  bool is_leased(EntryId place) const { return leases_.is_leased(index_[place]); }

  // The result is valid until the next call.
  std::span<const Extent> extents(EntryId place) const {
    return segments_.extents(place, index_[place]);
  }

  const Label& label_of(EntryId id) const { return labels_[index_[id].label]; }
  bool is_retained(EntryId id) const { return labels_.is_retained(index_[id].label); }
  bool has_retained_child(EntryId id) const { return retained_children_.contains(id); }
  const RetainedChildren& retained_children() const { return retained_children_; }
  uint64_t unsearchable_blocks() const { return unsearchable_blocks_; }

  // Whether the block is stored or unfinished, and has not expired.
  bool is_alive(EntryId id) const {
    return index_[id].is_writing_or_stored() && !labels_.is_expired(index_[id].label);
  }

  // Whether the block is stored, has not expired, and can be read from some segment that is up.
  bool is_hit(EntryId id) const {
    const Entry& entry = index_[id];
    if (entry.state != EntryState::kStored || labels_.is_expired(entry.label)) return false;
    if (entry.is_recovered && !trusts_recovered_) return false;
    const auto is_up = [&](EntryId place) { return segment_of(place).is_up; };
    return is_up(id) || (entry.has_replicas && std::ranges::any_of(replicas_.of(id), is_up));
  }

  bool is_hit(NamespaceNumber ns, const Key& key) const { return is_hit(index_.find(ns, key)); }

  // All the places of a block, the primary first.
  std::vector<EntryId> places(EntryId id) const {
    std::vector<EntryId> all{id};
    if (index_[id].has_replicas) std::ranges::copy(replicas_.of(id), std::back_inserter(all));
    return all;
  }

  // Whether this segment's host is the only one that has written or read the block.
  bool is_only_user(EntryId id, SegmentSlot slot) const {
    return index_[id].user_host == segments_.host_tag(slot);
  }

  // A stored block's place in this segment, or kNoEntry.
  EntryId place_in(EntryId id, SegmentSlot slot) const {
    if (index_[id].state != EntryState::kStored) return kNoEntry;
    if (index_[id].slot == slot) return id;
    if (!index_[id].has_replicas) return kNoEntry;
    for (EntryId place : replicas_.of(id)) {
      if (index_[place].slot == slot) return place;
    }
    return kNoEntry;
  }

  BlockDescription describe(EntryId id) const {
    const Entry& entry = index_[id];
    BlockDescription block{entry.ns,
                           entry.key,
                           std::nullopt,
                           entry.write_id,
                           entry.size,
                           entry.label,
                           uint8_t(entry.supplier_count)};
    if (entry.parent) block.parent = index_[entry.parent].key;
    return block;
  }

  // References. Both functions accept kNoEntry, and do nothing with it.

  // Keeps an entry from being evicted or erased.
  void add_ref(EntryId id) {
    if (!id) return;
    Entry& entry = index_[id];
    ++entry.ref_count;
    if (entry.ref_count == 1 && entry.state == EntryState::kStored) evictor_->on_referenced(id);
  }

  // A placeholder that loses its last reference is erased, which releases its parent in turn.
  void release_ref(EntryId id) {
    while (id) {
      Entry& entry = index_[id];
      --entry.ref_count;
      if (entry.ref_count > 0) return;
      if (entry.state == EntryState::kStored) {
        evictor_->on_unreferenced(id);
        caps_.add_as_oldest(id);
      }
      if (entry.state != EntryState::kPlaceholder) return;
      index_.erase(id);
      id = entry.parent;
    }
  }

  // Finds the key, or adds a placeholder with this parent. The caller gets a reference to it.
  EntryId find_or_add_ref(NamespaceNumber ns, const Key& key, EntryId parent) {
    const auto [id, is_new] = index_.find_or_insert(ns, key);
    if (is_new) {
      add_ref(parent);
      index_[id].parent = parent;
    }
    add_ref(id);
    return id;
  }

  // Reads.

  // Marks a place as just used, and gives it a lease.
  void touch(EntryId place) {
    if (index_[place].state == EntryState::kReplica) {
      replicas_.touch(place);
    } else {
      touch_primary(place);
    }
    leases_.grant(index_[place]);
  }

  // Records that a host writes or reads a block.
  void note_user(EntryId id, HostTag host) {
    Entry& entry = index_[id];
    entry.user_host = entry.user_host == kNoHost || entry.user_host == host ? host : kManyHosts;
  }

  // Counts a read from another host. Call it after note_user() and before touch(). Returns true if
  // the reader should get a copy. That is after every few such reads, if it is the block's only
  // user, or if each of them came while the block was still leased.
  bool count_remote_read(EntryId id) {
    Entry& entry = index_[id];
    const bool has_one_user = entry.user_host != kManyHosts;
    entry.remote_reads = has_one_user || leases_.is_leased(entry) ? entry.remote_reads + 1 : 1;
    if (entry.remote_reads < (has_one_user ? kReadsToMove : kHotReads)) return false;
    entry.remote_reads = 0;
    return true;
  }

  // Makes a block's spare in this segment its primary place. The old primary place becomes the
  // spare. It has the spare's lease, for a reader that may still be at work there.
  void swap_with_spare(EntryId id, SegmentSlot slot) {
    const EntryId spare = place_in(id, slot);
    if (!spare || spare == id || index_[spare].is_backup) return;
    const Place from = copy_of_place(id), to = copy_of_place(spare);
    evictor_->remove(id);
    replicas_.remove(spare);
    segments_.clear_place(id, index_[id]);
    segments_.clear_place(spare, index_[spare]);
    segments_.set_place(id, index_[id], to, index_[id].size);
    segments_.set_place(spare, index_[spare], from, index_[id].size);
    replicas_.add(spare);
    segments_.set_may_have_room(from.slot, true);
    touch(id);
  }

  // Raises a block's read level by one, if it is below `highest`.
  void count_read(EntryId id, uint8_t highest) {
    index_[id].read_level += index_[id].read_level < highest;
  }

  // Labels. These take an entry that is stored or unfinished.

  void relabel(EntryId id, LabelId label) {
    const LabelId earlier = index_[id].label;
    if (label == earlier) return;
    set_label(id, label);
    if (index_[id].state != EntryState::kStored) return;
    for (EntryId place : places(id)) {
      logs_.log_commit(index_[place].slot, describe(id), extents(place), earlier);
    }
  }

  void count_supplier(EntryId id) {
    index_[id].supplier_count += index_[id].supplier_count < kManySuppliers;
  }

  void uncount_supplier(EntryId id) {
    Entry& entry = index_[id];
    entry.supplier_count -= entry.supplier_count > 0 && entry.supplier_count < kManySuppliers;
  }

  // Adding blocks.

  // Gives a placeholder an allocated place, for a client to write.
  void begin_write(EntryId id, const Place& place, uint32_t size, uint64_t write_id,
                   uint32_t reservation, LabelId label, uint8_t supplier_count) {
    assign_place(id, place, size, write_id);
    set_label(id, label);
    Entry& entry = index_[id];
    entry.supplier_count = supplier_count;
    entry.state = EntryState::kWriting;
    entry.reservation = reservation;
    segments_.count_write_begun(entry);
  }

  // Makes a written block visible.
  void commit(EntryId id) {
    end_write(id, /*is_abandoned=*/false);
    mark_stored(id, /*is_recovered=*/false);
    leases_.grant(index_[id]);
  }

  // Adds a block whose bytes are already in an allocated place, after a copy or from an inventory.
  // If the same write is stored in another segment, the place becomes a replica. Returns false if
  // the place is not needed, and the caller then frees it.
  bool adopt(const BlockDescription& block, const Place& place, bool is_recovered) {
    const EntryId id = find_or_add_ref(block.ns, block.key, kNoEntry);
    if (block.parent && !index_[id].parent) link_to_parent(id, *block.parent);
    Entry& entry = index_[id];
    const bool is_same_write = entry.state == EntryState::kStored &&
                               entry.write_id == block.write_id && entry.size == block.size;
    const bool is_needed = is_same_write ? !place_in(id, place.slot)
                                         : !is_hit(id) && entry.state != EntryState::kWriting;
    if (is_needed && is_same_write) {
      add_replica(id, place, is_recovered);
      if (is_recovered && block.label != entry.label) merge_label(id, place, block.label);
      if (!segment_of(id).is_registered) remove_place(id);
    } else if (is_needed) {
      if (entry.state == EntryState::kStored) discard(id);
      assign_place(id, place, block.size, block.write_id);
      set_label(id, block.label);
      entry.supplier_count = block.supplier_count;
      entry.is_recovered = is_recovered;
      mark_stored(id, is_recovered);
    }
    release_ref(id);
    return is_needed;
  }

  void set_copy_state(EntryId id, CopyState state) { index_[id].copy_state = state; }

  // Removing blocks.

  // Removes a stored or unfinished block, with all its places.
  void discard(EntryId id, FreeMode mode = FreeMode::kPlain) {
    on_discard_(id);
    Entry& entry = index_[id];
    if (entry.state == EntryState::kWriting) {
      end_write(id, /*is_abandoned=*/true);
      wipes_.quarantine(entry.slot, extents(id));
      segments_.clear_place(id, entry);
    } else {
      while (entry.has_replicas) remove_place(replicas_.of(id).back(), mode);
      evictor_->remove(id);
      caps_.remove(id);
      leases_.cancel(entry);
      free_place(id, mode);
      if (on_change_) on_change_(entry, false);
    }
    caps_.count_removed(entry.ns, segments_.footprint(entry.size));
    entry.state = EntryState::kPlaceholder;
    entry.is_recovered = false;
    entry.copy_state = CopyState::kNone;
    entry.remote_reads = 0;
    entry.user_host = kNoHost;
    entry.read_level = 0;
    // This erases the placeholder, unless something else refers to it.
    add_ref(id);
    set_label(id, kPlainLabel);
    release_ref(id);
  }

  // Removes one place of a stored block, and the block too if that was its only place.
  void remove_place(EntryId place, FreeMode mode = FreeMode::kPlain) {
    const Entry& entry = index_[place];
    if (entry.state == EntryState::kReplica) {
      free_place(place, mode);
      erase_replica(place);
    } else if (entry.has_replicas) {
      free_place(place, mode);
      promote_replica(place);
    } else {
      discard(place, mode);
    }
  }

 private:
  static constexpr uint8_t kHotReads = 3;
  static constexpr uint8_t kReadsToMove = 2;        // Many blocks are read just once.
  static constexpr size_t kMaxAncestors = 1 << 14;  // That a check for a cycle follows.

  Place copy_of_place(EntryId place) const {
    const std::span<const Extent> own = extents(place);
    return {index_[place].slot, {own.begin(), own.end()}};
  }

  void touch_primary(EntryId id) {
    index_[id].used_at = call_count_;
    evictor_->touch(id);
    caps_.touch(id);
  }

  void assign_place(EntryId id, const Place& place, uint32_t size, uint64_t write_id) {
    Entry& entry = index_[id];
    segments_.set_place(id, entry, place, size);
    entry.write_id = write_id;
    caps_.count_added(entry.ns, segments_.footprint(size));
  }

  void end_write(EntryId id, bool is_abandoned) {
    Entry& entry = index_[id];
    reservations_.finish(entry, is_abandoned);
    entry.lease_end_tick = 0;  // It shares its bytes with `reservation`.
    segments_.count_write_ended(entry);
  }

  void mark_stored(EntryId id, bool is_recovered) {
    index_[id].state = EntryState::kStored;
    record_place(id, id, is_recovered);
    touch_primary(id);
    if (on_change_) on_change_(index_[id], true);
  }

  // Counts a new place, and logs it for the segment's ledger unless it came from that ledger.
  void record_place(EntryId place, EntryId primary, bool is_recovered) {
    segments_.count_stored(index_[place]);
    if (!is_recovered) logs_.log_commit(index_[place].slot, describe(primary), extents(place));
  }

  // Changes an entry's label, and all that is counted by label. It logs nothing.
  void set_label(EntryId id, LabelId label) {
    Entry& entry = index_[id];
    const LabelId earlier = entry.label;
    if (label == earlier) return;
    entry.label = label;
    const int64_t bytes = segments_.footprint(entry.size);
    if (has_policy(label)) labels_.add_holder(index_, id, is_disk_, bytes);
    if (has_policy(earlier)) labels_.remove_holder(earlier, is_disk_, bytes);
    unsearchable_blocks_ += labels_[label].is_unsearchable - labels_[earlier].is_unsearchable;
    if (labels_.is_retained(label)) count_as_retained_child(id);
    if (labels_.is_retained(earlier)) retained_children_.remove(entry.parent);
    if (labels_.is_retained(label) == labels_.is_retained(earlier)) return;
    retained_children_.on_retention_changed(id, labels_.is_retained(label));
    if (labels_.is_retained(label)) {
      caps_.count_retained(entry.ns, bytes);
      add_ref(id);
    } else {
      caps_.count_retained(entry.ns, -bytes);
      release_ref(id);
    }
  }

  void count_as_retained_child(EntryId id) {
    const EntryId parent = index_[id].parent;
    retained_children_.add(parent, is_retained(parent), label_of(id).retained_until_ms);
  }

  // For a block that two inventories bring with different labels, since one segment was away.
  // `place` is the second's, whose ledger has the label `other`.
  void merge_label(EntryId id, const Place& place, LabelId other) {
    Label merged = label_of(id);
    merged.add(labels_[other]);
    relabel(id, labels_.intern(merged));
    logs_.log_commit(place.slot, describe(id), place.extents, other);
  }

  void free_place(EntryId place, FreeMode mode) {
    const Entry& entry = index_[place];
    const LabelId label = index_[entry.state == EntryState::kReplica ? entry.parent : place].label;
    const std::span<const Extent> freed = extents(place);
    logs_.log_free(entry.slot, freed, label);
    const SegmentState& segment = segments_[entry.slot];
    const bool is_wipe_due = segment.wipes_expired && labels_[label].expires_ms != Label::kNever;
    const bool must_wipe = mode == FreeMode::kWipe || (mode == FreeMode::kPlain && is_wipe_due);
    if (is_wipe_due && !must_wipe && segment.can_wipe) wipes_.begin_pass_soon(entry.slot);
    if (must_wipe && segment.can_wipe) {
      wipes_.hold(entry.slot, freed);
    } else {
      segments_.free(entry.slot, freed);
    }
    segments_.clear_place(place, entry);
    segments_.count_removed(entry);
  }

  void add_replica(EntryId primary, const Place& place, bool is_recovered) {
    const EntryId id = index_.insert_replica();
    Entry& replica = index_[id];
    replica.parent = primary;
    replica.write_id = index_[primary].write_id;
    segments_.set_place(id, replica, place, index_[primary].size);
    record_place(id, primary, is_recovered);
    replicas_.add(id);
    segments_.set_may_have_room(place.slot, true);
    if (!is_recovered) leases_.grant(replica);
  }

  // Erases a replica's entry. Its place must have been freed, or moved to the primary.
  void erase_replica(EntryId id) {
    replicas_.remove(id);
    leases_.cancel(index_[id]);
    index_.erase_replica(id);
  }

  // Gives a primary, whose own place was freed, the place of its replica in the healthiest segment.
  void promote_replica(EntryId primary) {
    const EntryId replica = std::ranges::max(replicas_.of(primary), {}, [&](EntryId place) {
      const SegmentState& segment = segment_of(place);
      return std::tuple(segment.is_registered, segment.is_up, segment.is_open);
    });
    const Place place = copy_of_place(replica);
    evictor_->remove(primary);
    segments_.set_place(primary, index_[primary], place, index_[primary].size);
    touch_primary(primary);
    segments_.clear_place(replica, index_[replica]);
    erase_replica(replica);
    // If that segment is removed too, the sweep that cleans up may have passed this entry already.
    if (!segment_of(primary).is_registered) remove_place(primary);
  }

  // Sets the parent of an entry to which the caller has one reference. Blocks arrive in any order
  // and from any term, so a link could close a cycle, whose blocks would keep each other for ever.
  // Such a link is not made.
  void link_to_parent(EntryId id, const Key& parent_key) {
    const EntryId parent = find_or_add_ref(index_[id].ns, parent_key, kNoEntry);
    const bool has_other_refs = index_[id].ref_count > 1;  // Without any, it is nobody's ancestor.
    if (has_other_refs && may_descend_from(parent, id)) {
      release_ref(parent);
      return;
    }
    index_[id].parent = parent;
    if (is_retained(id)) {
      retained_children_.remove(kNoEntry);
      count_as_retained_child(id);
    }
  }

  // True if `ancestor` is `id` or one of its ancestors, or if the chain is too long to tell.
  bool may_descend_from(EntryId id, EntryId ancestor) const {
    for (size_t steps = 0; id && id != ancestor && steps < kMaxAncestors; ++steps) {
      id = index_[id].parent;
    }
    return id != kNoEntry;
  }

  Index index_;
  Leases leases_;
  AccessTracker accesses_;
  SegmentSet segments_;
  Reservations reservations_;
  Wipes wipes_{segments_, reservations_};
  NamespaceCaps caps_{index_};
  std::unique_ptr<Evictor> evictor_;
  Replicas replicas_{index_};
  VictimCosts victim_costs_;
  uint32_t call_count_ = 0;
  const bool is_disk_;
  LabelTable& labels_;
  RetainedChildren retained_children_;
  uint64_t unsearchable_blocks_ = 0;
  SegmentLogs& logs_;
  DiscardListener on_discard_;
  ChangeListener on_change_;
  bool trusts_recovered_ = true;
};

}  // namespace kvpool
