// The table is the master's record of every block. This file has the operations that clients ask
// for, on batches of keys, and kvpool.proto gives their contract.
//
// Each folder includes only from those above it in this list:
//   index/     entries, and the hash tables and lists that find them
//   space/     segments, their free space, reservations, caps and logs
//   eviction/  the two eviction policies
//   tier/      a tier's state machine, placement, copies, and the two tiers together
//   policy/    expiry, retention, quotas, and the operations on tags
//   observe/   what only reports: miss reasons, scores, the miss ratio curve and the audit
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "kvpool_server/master/native/observe/diagnosis.h"
#include "kvpool_server/master/native/observe/miss_ratio_curve.h"
#include "kvpool_server/master/native/policy/policy_store.h"
#include "kvpool_server/master/native/policy/supply.h"
#include "kvpool_server/master/native/tier/read_choice.h"

namespace kvpool {

// The result of a locate or a reserve: an outcome and a ticket for each key.
struct TicketBatch {
  explicit TicketBatch(size_t key_count) : outcomes(key_count), tickets(key_count) {}

  std::vector<Outcome> outcomes;
  std::vector<Ticket> tickets;           // All zero for a key that gets none.
  std::vector<Extent> extents;           // Of the blocks that have several.
  std::set<SegmentSlot> slots;           // Those that the tickets name.
  std::optional<SegmentSlot> last_slot;  // Of the latest ticket, and usually of the next.
};

// What a namespace's calls mean, which decides what counts as an access or as a miss.
enum class NamespaceUse : uint8_t {
  kPrompts,      // An engine locates a prompt repeatedly while its request waits. The default.
  kCheckpoints,  // The same, but few of the keys are ever stored: a hybrid model's other groups.
  kAgent,        // Each locate is a get.
};

// A PolicyStore with the operations of clients. It does no I/O and reads no clock: time moves only
// in advance().
//
// Calls touch their keys from last to first, so that a prompt's head is more recent than its tail.
class Table : public PolicyStore {
 public:
  Table(uint64_t seed, EvictionPolicy policy, uint64_t copy_timeout_ms)
      : PolicyStore(seed, policy, copy_timeout_ms),
        miss_ratio_curve_(mutable_memory().evictor(), kDiskAlignmentBytes),
        random_state_(seed) {}

  // The most that one client may have reserved. 0: half of the memory, and at least 1 GiB.
  uint64_t client_cap_bytes() const { return client_cap_bytes_; }
  void set_client_cap_bytes(uint64_t cap_bytes) { client_cap_bytes_ = cap_bytes; }

  const MissRatioCurve& miss_ratio_curve() const { return miss_ratio_curve_; }

  void set_namespace_use(const NamespaceId& id, NamespaceUse use) {
    if (use == NamespaceUse::kPrompts) {
      namespace_uses_.erase(id);
    } else {
      namespace_uses_[id] = use;
    }
  }

  // Moves the clock, which ends leases, quarantines and expired reservations. `wall_ms` is the time
  // since 1970, by which blocks expire.
  void advance(uint64_t now_ms, uint64_t wall_ms) {
    advance_clock(now_ms, wall_ms);
    check_deadlines();
    if (now_ms < next_expiry_check_ms_) return;
    next_expiry_check_ms_ = now_ms + Leases::kTickMs;
    abandon_if([&](const Reservation& reservation) { return reservation.expires_ms <= now_ms; });
  }

  // Ends the reservations of a stream that has closed.
  void abandon_writer(uint64_t stream) {
    abandon_if([&](const Reservation& reservation) { return reservation.writer.stream == stream; });
  }

  // Says which keys are present. It does not count as an access.
  std::vector<Outcome> lookup(const NamespaceId& id, Keys keys) const {
    const FoundEntries found = find(namespaces().find(id), keys);
    std::vector<Outcome> outcomes(keys.size(), Outcome::kAbsent);
    for (size_t i = 0; i < keys.size(); ++i) {
      if (is_present(found, i)) outcomes[i] = Outcome::kPresent;
    }
    return outcomes;
  }

  // Returns tickets for reading, and leases their blocks. It also requests copies: of hot blocks to
  // the reader's host, of blocks that only a disk has to memory, and the reverse.
  TicketBatch locate(const NamespaceId& id, Keys keys, const CallerSegments& caller) {
    // A new namespace gets its number here, so that its first locate and reserve are one access.
    const NamespaceNumber ns = find_or_add_namespace(id);
    const FoundEntries found = find(ns, keys);
    const NamespaceUse use = use_of(id);
    const bool is_complete_read = use == NamespaceUse::kAgent && has_all(found);
    observe(mutable_memory().accesses().on_locate(ns, keys, is_complete_read), use, found,
            [&](size_t i) { return stored_size(found, i); });
    const std::optional<SegmentSlot> reader = memory().segments().best_of(caller.local);
    const uint64_t chance = next_random(1);
    const ReadChoice read_choice(caller, chance);
    // All the call's blocks share one chance, so the blocks of a prefix stay at one level.
    const int rare_levels =
        std::max(0, std::countr_zero(chance) - std::countr_zero(kExactReadLevels) + 1);
    const uint8_t highest_level = std::min<int>(kExactReadLevels + rare_levels, kMaxReadLevel);

    TicketBatch batch(keys.size());
    std::vector<size_t> hot_keys;
    for (ptrdiff_t i = std::ssize(keys) - 1; i >= 0; --i) {
      const auto [place, is_in_memory] =
          read_choice.choose(memory(), found.in_memory[i], disk(), found.on_disk(i));
      if (!place) continue;
      const EntryId primary = is_in_memory ? found.in_memory[i] : found.on_disk(i);
      Tier& tier = is_in_memory ? mutable_memory() : mutable_disk();
      if (is_in_memory && reader) tier.note_user(primary, tier.segments().host_tag(*reader));
      if (is_in_memory && reader && !std::ranges::count(caller.local, tier.entry(place).slot)) {
        const bool is_hot = tier.count_remote_read(primary);
        if (is_hot) hot_keys.push_back(i);
      }
      if (place != primary) tier.touch(place);
      tier.count_read(primary, highest_level);
      touch(found, i);
      mutable_totals().located_bytes += tier.entry(primary).size;
      batch.outcomes[i] = Outcome::kPresent;
      add_ticket(batch, i, tier, place);
    }

    for (size_t i : hot_keys | std::views::reverse) {
      mutable_copy_planner().request(CopyPurpose::kSpread, mutable_memory(), found.in_memory[i],
                                     batch.tickets[i].node, reader);
    }
    request_restores(found, batch, reader);
    request_disk_copies(found);
    return batch;
  }

  // Allocates a place in memory for each missing key, and returns tickets for writing. The keys
  // form a chain that follows `parent`. The reservation expires after `timeout_ms`.
  TicketBatch reserve(const NamespaceId& id, Keys keys, std::span<const uint32_t> sizes,
                      std::optional<Key> parent, WriterId writer, uint32_t timeout_ms,
                      const CallerSegments& caller, const BlockPolicy& policy) {
    if (sizes.size() != keys.size() || std::ranges::count(sizes, 0u)) {
      throw std::invalid_argument("sizes must hold one positive size for each key");
    }
    Tier& memory = mutable_memory();
    const NamespaceNumber ns = find_or_add_namespace(id);
    FoundEntries found = find(ns, keys);
    const auto has_key = [&](size_t i) { return is_present(found, i); };
    observe(memory.accesses().on_reserve(ns, keys, parent, has_key), use_of(id), found,
            [&](size_t i) { return sizes[i]; });

    // The call keeps a reference to every entry that it names, so that it evicts none of them.
    std::vector<EntryId>& ids = found.in_memory;
    const EntryId first_parent = parent ? memory.index().find(ns, *parent) : kNoEntry;
    ids.push_back(first_parent);
    for (EntryId entry_id : ids) memory.add_ref(entry_id);

    TicketBatch batch(keys.size());
    Reservation reservation{writer, now_ms() + timeout_ms, {}};
    const uint32_t reservation_number = memory.reservations().new_number();
    const uint64_t earlier_bytes = memory.reservations().reserved_bytes(writer.client);
    uint64_t granted_bytes = 0;
    std::vector<SegmentSlot> avoided(caller.slow.begin(), caller.slow.end());
    avoided.insert(avoided.end(), caller.unreachable.begin(), caller.unreachable.end());
    Placement placement(memory, {.preferred = caller.local, .avoided = avoided, .referenced = ids});
    const std::optional<SegmentSlot> writers = memory.segments().best_of(caller.local);
    Supply supply(mutable_labels(), mutable_rules(), ns, policy);
    EntryId last_branch = kNoEntry;  // The last block that is present and gets a new child.
    for (size_t i = 0; i < keys.size(); ++i) {
      const EntryId parent_id = i ? ids[i - 1] : first_parent;
      if (!ids[i]) ids[i] = memory.find_or_add_ref(ns, keys[i], parent_id);
      // A block that is written again keeps its suppliers.
      supply.add_to(memory, ids[i]);
      supply.add_to(mutable_disk(), found.on_disk(i));
      const bool is_alive = memory.is_alive(ids[i]);
      const LabelId label = is_alive ? memory.entry(ids[i]).label : supply.label();
      const uint8_t supplier_count = is_alive ? memory.entry(ids[i]).supplier_count : 1;
      const Outcome outcome =
          reserve_key(found, i, sizes[i], earlier_bytes + granted_bytes, caller.sick, placement);
      batch.outcomes[i] = outcome;
      if (outcome == Outcome::kGranted) {
        memory.begin_write(ids[i], placement.place(), sizes[i], new_write_id(), reservation_number,
                           label, supplier_count);
        if (writers) memory.note_user(ids[i], memory.segments().host_tag(*writers));
        reservation.ids.push_back(ids[i]);
        granted_bytes += sizes[i];
        add_ticket(batch, i, memory, ids[i]);
        if (memory.is_hit(parent_id)) last_branch = parent_id;
      } else if (outcome != Outcome::kPresent && outcome != Outcome::kBusy) {
        tombstones().add(id, keys[i], MissReason::kRefused);
      }
    }
    mutable_totals().evicted_blocks += placement.evicted_blocks();
    if (granted_bytes) {
      memory.reservations().add(reservation_number, std::move(reservation), granted_bytes);
    }

    request_disk_copies(found);
    for (ptrdiff_t i = std::ssize(keys) - 1; i >= 0; --i) {
      if (batch.outcomes[i] == Outcome::kPresent) touch(found, i);
      memory.release_ref(ids[i]);
    }
    memory.release_ref(first_parent);
    if (memory.entry(last_branch).ref_count >= kSharedHeadChildren) {
      mutable_copy_planner().request_backups(last_branch);
    }
    return batch;
  }

  // Adds a request to the suppliers of those keys that the pool has, as a reserve does.
  void supply(const NamespaceId& id, Keys keys, const BlockPolicy& policy) {
    const NamespaceNumber ns = namespaces().find(id);
    Supply supply(mutable_labels(), mutable_rules(), ns, policy);
    for (Tier* tier : {&mutable_memory(), &mutable_disk()}) {
      for (EntryId entry_id : tier->index().find_all(ns, keys)) supply.add_to(*tier, entry_id);
    }
  }

  // Gives the reservation of each of these tickets `timeout_ms` more, from now.
  void renew_writes(const NamespaceId& id, Keys keys, std::span<const uint64_t> write_ids,
                    uint32_t timeout_ms) {
    if (write_ids.size() != keys.size()) {
      throw std::invalid_argument("write_ids must hold one element for each key");
    }
    const std::vector<EntryId> ids = memory().index().find_all(namespaces().find(id), keys);
    for (size_t i = 0; i < keys.size(); ++i) {
      const Entry& entry = memory().entry(ids[i]);
      if (entry.state != EntryState::kWriting || entry.write_id != write_ids[i]) continue;
      mutable_memory().reservations().extend(entry.reservation, now_ms() + timeout_ms);
    }
  }

  // Leases the blocks again, for a reader that is still at work. It is no new access to them.
  void renew_leases(const NamespaceId& id, Keys keys) {
    const FoundEntries found = find(namespaces().find(id), keys);
    for (ptrdiff_t i = std::ssize(keys) - 1; i >= 0; --i) {
      if (memory().is_hit(found.in_memory[i])) {
        for (EntryId place : memory().places(found.in_memory[i])) mutable_memory().touch(place);
      }
      if (found.on_disk(i)) mutable_disk().touch(found.on_disk(i));
    }
  }

  // Makes the blocks that were written visible, and abandons the rest. A key whose write id is 0
  // had no ticket, and its outcome says what has become of it.
  std::vector<Outcome> commit(const NamespaceId& id, Keys keys, std::span<const uint64_t> write_ids,
                              std::span<const uint8_t> written) {
    if (write_ids.size() != keys.size() || written.size() != keys.size()) {
      throw std::invalid_argument("write_ids and written must hold one element for each key");
    }
    const FoundEntries found = find(namespaces().find(id), keys);
    std::vector<Outcome> outcomes(keys.size());
    for (ptrdiff_t i = std::ssize(keys) - 1; i >= 0; --i) {
      outcomes[i] = commit_key(found.in_memory[i], write_ids[i], written[i]);
    }
    // These come last, so that a key which the batch names twice sees its own commit.
    for (size_t i = 0; i < keys.size(); ++i) {
      if (write_ids[i]) continue;
      if (is_present(found, i)) {
        outcomes[i] = Outcome::kPresent;
      } else if (memory().entry(found.in_memory[i]).state == EntryState::kWriting) {
        outcomes[i] = Outcome::kBusy;
      }
    }
    request_disk_copies(found);
    return outcomes;
  }

  // Removes the places that failed their checksum, if the tickets still describe them.
  void drop(const NamespaceId& id, Keys keys, std::span<const Ticket> tickets) {
    if (tickets.size() != keys.size()) {
      throw std::invalid_argument("tickets must hold one element for each key");
    }
    const NamespaceNumber ns = namespaces().find(id);
    for (size_t i = 0; i < keys.size(); ++i) {
      for (Tier* tier : {&mutable_memory(), &mutable_disk()}) {
        const EntryId place = tier->place_in(tier->index().find(ns, keys[i]), tickets[i].node);
        if (!place || tier->entry(place).write_id != tickets[i].write_id) continue;
        tier->remove_place(place);
        ++mutable_totals().corrupt_blocks;
        tombstones().add(id, keys[i], MissReason::kCorrupt);
      }
    }
  }

  // Finds free bytes in a memory segment for a client to test with, and returns their offset. They
  // get no entry, and are in quarantine from the start, so they come free by themselves.
  std::optional<uint64_t> lend_scratch(SegmentSlot slot, uint32_t size, bool may_evict) {
    Tier& memory = mutable_memory();
    if (!memory.segments().contains(slot)) return std::nullopt;
    Place place;
    if (!memory.segments().allocate(slot, size, 1, place)) {
      const EntryId victim = may_evict ? memory.evictor().victim(slot) : kNoEntry;
      if (!victim) return std::nullopt;
      ++mutable_totals().evicted_blocks;
      memory.caps().count_eviction(memory.entry(victim).ns);
      memory.discard(victim, FreeMode::kForReuse);
      if (!memory.segments().allocate(slot, size, 1, place)) return std::nullopt;
    }
    memory.wipes().quarantine(slot, place.extents);
    return place.extents[0].offset;
  }

  // Frees the bytes of lend_scratch() before their quarantine ends.
  void return_scratch(SegmentSlot slot, uint64_t offset) {
    mutable_memory().segments().end_quarantine(slot, offset);
  }

  // Says why keys miss. MissDiagnosis describes the arguments.
  std::vector<MissGroup> diagnose(const NamespaceId& id, Keys keys,
                                  std::span<const NamespaceId> others, bool is_chain) {
    return MissDiagnosis(*this, tombstones(), id, keys, others).group_by_reason(is_chain);
  }

  // Records that these keys were not stored, for a reason that the table did not see.
  void note_refused(const NamespaceId& id, Keys keys) {
    for (const Key& key : keys) tombstones().add(id, key, MissReason::kRefused);
  }

 private:
  static constexpr uint64_t kMinDefaultClientCapBytes = 1 << 30;
  static constexpr uint64_t kWriteIdStep = 0x9e3779b97f4a7c15;  // SplitMix64's.

  // The entries of a call's keys, with kNoEntry for a key that has none.
  struct FoundEntries {
    std::vector<EntryId> in_memory;  // In any state.
    std::vector<EntryId> disk_hits;  // Hits only. Empty if the pool has no disk.

    EntryId on_disk(size_t i) const { return disk_hits.empty() ? kNoEntry : disk_hits[i]; }
  };

  FoundEntries find(NamespaceNumber ns, Keys keys) const {
    FoundEntries found{memory().index().find_all(ns, keys), {}};
    if (has_live_disk()) found.disk_hits = disk().index().find_all(ns, keys);
    for (EntryId& id : found.disk_hits) {
      if (!disk().is_hit(id)) id = kNoEntry;
    }
    return found;
  }

  bool is_present(const FoundEntries& found, size_t i) const {
    return memory().is_hit(found.in_memory[i]) || found.on_disk(i);
  }

  // It starts from the last key, which is the likeliest to be missing.
  bool has_all(const FoundEntries& found) const {
    size_t count = found.in_memory.size();
    while (count && is_present(found, count - 1)) --count;
    return count == 0;
  }

  NamespaceUse use_of(const NamespaceId& id) const {
    const auto found = namespace_uses_.find(id);
    return found == namespace_uses_.end() ? NamespaceUse::kPrompts : found->second;
  }

  // Returns 0 if the block is not present.
  uint32_t stored_size(const FoundEntries& found, size_t i) const {
    if (memory().is_hit(found.in_memory[i])) return memory().entry(found.in_memory[i]).size;
    return found.on_disk(i) ? disk().entry(found.on_disk(i)).size : 0;
  }

  template <class SizeOf>
  void observe(const Access& access, NamespaceUse use, const FoundEntries& found, SizeOf size_of) {
    for (Tier* tier : {&mutable_memory(), &mutable_disk()}) tier->count_call();
    mutable_memory().evictor().observe(access);
    miss_ratio_curve_.set_capacity(live_memory_bytes(), live_disk_bytes());
    miss_ratio_curve_.observe(access, use != NamespaceUse::kCheckpoints, [&](size_t i) {
      return ObservedKey{size_of(i), memory().is_hit(found.in_memory[i]),
                         found.on_disk(i) != kNoEntry};
    });
  }

  // Touches the block in each tier that has it.
  void touch(const FoundEntries& found, size_t i) {
    if (memory().is_hit(found.in_memory[i])) mutable_memory().touch(found.in_memory[i]);
    if (found.on_disk(i)) mutable_disk().touch(found.on_disk(i));
  }

  // Requests a copy to disk of each block that only memory has.
  void request_disk_copies(const FoundEntries& found) {
    for (size_t i = 0; i < found.disk_hits.size(); ++i) {
      const EntryId id = found.in_memory[i];
      if (found.on_disk(i) || !memory().is_hit(id)) continue;
      mutable_copy_planner().request(CopyPurpose::kToDisk, mutable_memory(), id,
                                     memory().entry(id).slot);
    }
  }

  // Requests a copy to memory of each located block that only a disk has.
  void request_restores(const FoundEntries& found, const TicketBatch& batch,
                        std::optional<SegmentSlot> reader) {
    for (size_t i = 0; i < found.disk_hits.size(); ++i) {
      if (batch.outcomes[i] != Outcome::kPresent || memory().is_hit(found.in_memory[i])) continue;
      mutable_copy_planner().request(CopyPurpose::kRestore, mutable_disk(), found.on_disk(i),
                                     batch.tickets[i].node, reader);
    }
  }

  static void add_ticket(TicketBatch& batch, size_t i, const Tier& tier, EntryId place) {
    batch.tickets[i] = tier.segments().ticket(place, tier.entry(place), batch.extents);
    if (tier.entry(place).slot == batch.last_slot) return;
    batch.last_slot = tier.entry(place).slot;
    batch.slots.insert(tier.entry(place).slot);
  }

  // Decides one key of a reserve. If it returns kGranted, placement.place() is the key's place.
  // `reserved_bytes` is what the client has reserved so far.
  Outcome reserve_key(const FoundEntries& found, size_t i, uint32_t size, uint64_t reserved_bytes,
                      SegmentSlots sick, Placement& placement) {
    // Otherwise a prompt on a sick node would stay useless, however often it was recomputed.
    const bool should_move = !sick.empty() && !placement.is_last_resort() &&
                             !is_hit_outside(sick, memory(), found.in_memory[i]) &&
                             !is_hit_outside(sick, disk(), found.on_disk(i)) &&
                             placement.check_fit(size) == Outcome::kGranted;
    if (is_present(found, i) && !should_move) {
      mutable_totals().spared_bytes += size;
      return Outcome::kPresent;
    }
    const EntryId id = found.in_memory[i];
    const Entry& entry = memory().entry(id);
    const bool is_writing = entry.state == EntryState::kWriting && memory().is_alive(id);
    if (is_writing && memory().segment_of(id).is_up) return Outcome::kBusy;
    const Outcome fit = placement.check_fit(size);
    if (fit != Outcome::kGranted) return fit;
    // A client that has nothing reserved may always have one block.
    if (reserved_bytes > 0 && reserved_bytes + size > effective_client_cap_bytes()) {
      return Outcome::kThrottled;
    }
    // Any block that it has is expired, or on a segment that is down, sick or not trusted yet.
    if (entry.state != EntryState::kPlaceholder) mutable_memory().discard(id);
    const bool is_under_cap = placement.make_room_under_cap(entry.ns, size);
    if (!is_under_cap) return Outcome::kOverCap;
    const bool is_allocated = placement.allocate(size, segment_to_follow(entry.parent));
    return is_allocated ? Outcome::kGranted : Outcome::kNoSpace;
  }

  static bool is_hit_outside(SegmentSlots slots, const Tier& tier, EntryId id) {
    return tier.is_hit(id) && std::ranges::any_of(tier.places(id), [&](EntryId place) {
             return tier.segment_of(place).is_up &&
                    !std::ranges::count(slots, tier.entry(place).slot);
           });
  }

  // The segment of a reserve's parent block. The prompts under a shared head do not follow it,
  // since they would all crowd into one segment.
  std::optional<SegmentSlot> segment_to_follow(EntryId parent_id) const {
    const Entry& parent = memory().entry(parent_id);
    const bool is_shared = parent.ref_count > kSharedHeadChildren;  // One reference is the call's.
    if (!parent.has_place() || is_shared) return std::nullopt;
    return parent.slot;
  }

  // Repeating a successful commit changes nothing, and returns kStored again.
  Outcome commit_key(EntryId id, uint64_t write_id, bool is_written) {
    const Entry& entry = memory().entry(id);
    if (!entry.is_writing_or_stored() || entry.write_id != write_id) return Outcome::kExpired;
    if (entry.state == EntryState::kStored) return Outcome::kStored;
    if (!is_written || !memory().segment_of(id).is_registered) {
      mutable_memory().discard(id);
      return Outcome::kTransferFailed;
    }
    mutable_totals().stored_bytes += entry.size;
    mutable_memory().commit(id);
    return Outcome::kStored;
  }

  uint64_t effective_client_cap_bytes() const {
    if (client_cap_bytes_) return client_cap_bytes_;
    return std::max(live_memory_bytes() / 2, kMinDefaultClientCapBytes);
  }

  uint64_t next_random(uint64_t step) {
    random_state_ += step;
    return mix(random_state_);
  }

  // It is never 0, which means no ticket.
  uint64_t new_write_id() {
    uint64_t write_id = 0;
    while (write_id == 0) write_id = next_random(kWriteIdStep);
    return write_id;
  }

  template <class Predicate>
  void abandon_if(Predicate matches) {
    Tier& memory = mutable_memory();
    for (const auto& [number, id] : memory.reservations().select(matches)) {
      const Entry& entry = memory.entry(id);
      if (entry.state != EntryState::kWriting || entry.reservation != number) continue;
      memory.discard(id);
      ++mutable_totals().abandoned_blocks;
    }
  }

  MissRatioCurve miss_ratio_curve_;
  std::map<NamespaceId, NamespaceUse> namespace_uses_;  // Those that are not the default.
  uint64_t client_cap_bytes_ = 0;
  uint64_t random_state_;
  uint64_t next_expiry_check_ms_ = 0;
};

}  // namespace kvpool
