// The blocks of one tier: their entries, their places, and every change of state between them.
#pragma once

#include <functional>

#include "kvpool_server/master/native/eviction/adaptive.h"
#include "kvpool_server/master/native/space/caps.h"
#include "kvpool_server/master/native/index/journal.h"
#include "kvpool_server/master/native/eviction/lru.h"
#include "kvpool_server/master/native/space/reservations.h"

namespace kvpool {

enum class Policy { kLru, kAdaptive };

// A stored entry holds its block's first place, its home. Each further place is an entry of state
// kCopy, which the index does not hash and whose parent is the home.
class Tier {
 public:
  Tier(uint64_t seed, Policy policy, uint64_t alignment, Logs& logs)
      : index(mix(seed)), uses(mix(~seed)), space(alignment), logs_(logs) {
    if (policy == Policy::kLru) eviction = std::make_unique<Lru>(index);
    else eviction = std::make_unique<Adaptive>(index, leases, uses, seed);
  }
  Tier(const Tier&) = delete;

  Index index;
  Leases leases;
  Uses uses;
  Space space;
  Reservations reservations;
  Caps caps{index};
  Recency copy_order;
  std::unique_ptr<Eviction> eviction;
  bool trusts_recovered = true;
  size_t vain_evictions = 0;  // By the running call, on nodes where they made it no room.
  std::function<void(const Entry&, bool is_stored)> on_change;  // May be empty.
  std::function<void(EntryId)> on_discard;                     // Just before.

  // A dead or draining node may hold millions of the coldest blocks. Later calls take the rest.
  bool is_spent() const { return vain_evictions > 1 << 15; }

  Segment& segment_of(EntryId id) { return space.segments[index[id].node]; }

  // The home first.
  std::vector<EntryId> places(EntryId id) {
    std::vector<EntryId> all{id};
    if (index[id].has_copies) std::ranges::copy(copies_.at(id), std::back_inserter(all));
    return all;
  }

  EntryId place_on(EntryId id, uint16_t node) {
    if (index[id].state == State::kStored)
      for (EntryId place : places(id))
        if (index[place].node == node) return place;
    return kNone;
  }

  bool is_hit(EntryId id) {
    const Entry& entry = index[id];
    if (entry.state != State::kStored || (entry.is_recovered && !trusts_recovered)) return false;
    auto is_up = [&](EntryId place) { return segment_of(place).up; };
    return is_up(id) || (entry.has_copies && std::ranges::any_of(copies_.at(id), is_up));
  }

  Block describe(EntryId id) {
    const Entry& entry = index[id];
    Block block{entry.space, entry.key, {}, entry.write_id, entry.size};
    if (entry.parent) block.parent = index[entry.parent].key;
    return block;
  }

  void use(EntryId place) {
    index[place].state == State::kCopy ? copy_order.touch(place) : touch(place);
    leases.grant(index[place]);
  }

  EntryId hold(EntryId id) {
    if (id && !index[id].holds++ && index[id].state == State::kStored) eviction->hold(id);
    return id;
  }

  // A hole that nothing holds is erased, which lets go of its parent in turn.
  void let_go(EntryId id) {
    while (id && !--index[id].holds) {
      Entry& entry = index[id];
      if (entry.state == State::kStored) eviction->let_go(id), caps.include(id);
      if (entry.state != State::kHole) return;
      index.erase(id);
      id = entry.parent;
    }
  }

  EntryId find_or_add(uint32_t name, const Key& key, EntryId parent) {
    if (EntryId id = index.find(name, key)) return id;
    EntryId id = index.insert(name, key);
    index[id].parent = hold(parent);
    return id;
  }

  // Gives a hole a place for a client to write.
  void begin_write(EntryId id, const Place& place, uint32_t size, uint64_t write_id,
                   uint32_t reservation) {
    fill(id, place, size, write_id);
    index[id].state = State::kWriting, index[id].reservation = reservation;
    ++segment_of(id).unfinished;
  }

  void publish(EntryId id) {
    end_write(id, false);
    store(id, true);
    leases.grant(index[id]);
  }

  // Takes in a block whose bytes are in an allocated place. False if the block has no use for it.
  bool settle(const Block& block, const Place& place, bool is_recovered) {
    const EntryId id = hold(find_or_add(block.space, block.key, kNone));
    if (block.parent && !index[id].parent) link(id, *block.parent);
    Entry& entry = index[id];
    const bool is_same = entry.state == State::kStored && entry.write_id == block.write_id &&
                         entry.size == block.size;
    const bool is_wanted = is_same ? !place_on(id, place.node)
                                   : !is_hit(id) && entry.state != State::kWriting;
    if (is_wanted && is_same) {
      add_copy(id, place, !is_recovered);
      if (!segment_of(id).is_lent) lose(id);
    } else if (is_wanted) {
      if (entry.state == State::kStored) discard(id);
      fill(id, place, block.size, block.write_id);
      entry.is_recovered = is_recovered;
      store(id, !is_recovered);
    }
    let_go(id);
    return is_wanted;
  }

  // Takes away every place of a stored or unfinished block.
  void discard(EntryId id) {
    on_discard(id);
    Entry& entry = index[id];
    if (entry.state == State::kWriting) {
      end_write(id, true);
      space.quarantine(entry.node, space.extents(id, entry));
      space.vacate(id, entry);
    } else {
      while (entry.has_copies) lose(copies_.at(id).back());
      eviction->remove(id), caps.remove(id), leases.revoke(entry);
      release(id);
      if (on_change) on_change(entry, false);
    }
    Caps::Share& share = caps[entry.space];
    --share.blocks, share.bytes -= space.footprint(entry.size);
    entry.state = State::kHole, entry.is_recovered = entry.is_queued = entry.heat = 0;
    let_go(hold(id));
  }

  // Takes away one place of a stored block. If that is its home, a copy becomes the home.
  void lose(EntryId place) {
    Entry& entry = index[place];
    if (entry.state == State::kStored && !entry.has_copies) return discard(place);
    release(place);
    if (entry.state == State::kCopy) return forget_copy(place);
    const EntryId heir = std::ranges::max(copies_.at(place), {}, [&](EntryId copy) {
      return std::tuple(segment_of(copy).is_lent, segment_of(copy).up, segment_of(copy).is_open);
    });
    const auto extents = space.extents(heir, index[heir]);
    space.occupy(place, entry, {index[heir].node, {extents.begin(), extents.end()}}, entry.size);
    space.vacate(heir, index[heir]);
    forget_copy(heir);
    if (!segment_of(place).is_lent) lose(place);  // A sweep may have passed this entry.
  }

 private:
  static constexpr size_t kMostAncestors = 1 << 14;

  void touch(EntryId id) { eviction->touch(id), caps.touch(id); }

  void fill(EntryId id, const Place& place, uint32_t size, uint64_t write_id) {
    Entry& entry = index[id];
    space.occupy(id, entry, place, size);
    entry.write_id = write_id;
    Caps::Share& share = caps[entry.space];
    ++share.blocks, share.bytes += space.footprint(size);
  }

  void end_write(EntryId id, bool is_abandoned) {
    reservations.finish(index[id], is_abandoned);
    index[id].lease_end = 0;
    --segment_of(id).unfinished;
  }

  void store(EntryId id, bool is_news) {
    index[id].state = State::kStored;
    count(id, id, is_news);
    touch(id);
    if (on_change) on_change(index[id], true);
  }

  void count(EntryId place, EntryId home, bool is_news) {
    const Entry& entry = index[place];
    ++segment_of(place).blocks, segment_of(place).stored_bytes += space.footprint(entry.size);
    if (is_news) logs_.add(entry.node, describe(home), space.extents(place, entry));
  }

  void release(EntryId place) {
    const Entry& entry = index[place];
    const auto extents = space.extents(place, entry);
    for (Extent extent : extents) logs_.free(entry.node, extent.offset);
    space.free(entry.node, extents);
    space.vacate(place, entry);
    --segment_of(place).blocks, segment_of(place).stored_bytes -= space.footprint(entry.size);
  }

  void add_copy(EntryId home, const Place& place, bool is_news) {
    const EntryId id = index.insert_copy();
    Entry& copy = index[id];
    copy.parent = home, copy.write_id = index[home].write_id;
    space.occupy(id, copy, place, index[home].size);
    count(id, home, is_news);
    copies_[home].push_back(id), index[home].has_copies = true;
    is_news ? use(id) : copy_order.touch(id);
  }

  void forget_copy(EntryId id) {
    const EntryId home = index[id].parent;
    std::erase(copies_.at(home), id);
    if (copies_.at(home).empty()) copies_.erase(home), index[home].has_copies = false;
    copy_order.remove(id), leases.revoke(index[id]);
    index.erase_copy(id);
  }

  // Blocks arrive in any order and from any master's time, so a link could close a cycle, whose
  // blocks would hold each other for good. `id` is held once by the caller.
  void link(EntryId id, const Key& parent_key) {
    const EntryId parent = hold(find_or_add(index[id].space, parent_key, kNone));
    EntryId ancestor = index[id].holds > 1 ? parent : kNone;
    for (size_t steps = 0; ancestor && ancestor != id && steps < kMostAncestors; ++steps)
      ancestor = index[ancestor].parent;
    ancestor ? let_go(parent) : void(index[id].parent = parent);
  }

  Logs& logs_;
  std::unordered_map<EntryId, std::vector<EntryId>> copies_;  // By home.
};

}  // namespace kvpool
