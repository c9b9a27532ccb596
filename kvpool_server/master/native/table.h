// The master's operations on batches of keys. kvpool.proto gives their contract.
#pragma once

#include <optional>
#include <stdexcept>
#include <unordered_set>

#include "adaptive.h"
#include "estimate.h"
#include "lru.h"
#include "space.h"

namespace kvpool {

enum class Outcome : uint8_t {
  kAbsent, kPresent, kGranted, kStored, kBusy, kNoSpace, kTooLarge, kExpired, kTransferFailed, kNoNode
};

enum class Policy { kLru, kAdaptive };

struct Answer {
  explicit Answer(size_t count) : outcomes(count), tickets(count) {}

  std::vector<Outcome> outcomes;
  std::vector<Ticket> tickets;
  std::vector<Extent> extents;
  std::set<uint16_t> nodes;
};

struct Totals {
  uint64_t evicted_blocks = 0, abandoned_blocks = 0, lost_blocks = 0, corrupt_blocks = 0;
  uint64_t stored_bytes = 0, spared_bytes = 0, located_bytes = 0;
};

// It does no I/O and reads no clock: time moves when advance() says so.
class Table {
 public:
  using Keys = std::span<const Key>;

  Table(uint64_t seed, Policy policy)
      : index_(mix(seed)), uses_(mix(~seed)), eviction_(make(policy, seed)), random_(seed) {}
  Table(const Table&) = delete;

  const Totals& totals() const { return totals_; }
  const Segment& segment(uint16_t node) const { return space_.segments.at(node); }
  uint64_t leased_blocks() const { return leases_.count(); }
  uint64_t entries() const { return index_.size(); }
  const Estimate& estimate() const { return estimate_; }

  void advance(uint64_t now_ms) {
    now_ms_ = now_ms;
    leases_.advance(now_ms);
    space_.advance(now_ms);
    uses_.advance(now_ms);
    if (now_ms < next_sweep_ms_) return;
    next_sweep_ms_ = now_ms + Leases::kTickMs;
    abandon_if([&](const Reservation& reservation) { return reservation.end_ms <= now_ms; });
  }

  void add_node(uint16_t node, uint64_t capacity) {
    if (node >= space_.segments.size()) space_.segments.resize(node + 1);
    if (segment(node).allocator.capacity()) throw std::invalid_argument("the slot is taken");
    space_.segments[node] = {Allocator(capacity), true};
    estimate_.resize(space_.live_bytes());
  }

  // A node that is down keeps its blocks, but they are not hits and it gets no new ones.
  void set_node_up(uint16_t node, bool up) {
    space_.segments.at(node).up = up;
    estimate_.resize(space_.live_bytes());
  }

  void remove_node(uint16_t node) {
    totals_.lost_blocks += segment(node).blocks;
    for (EntryId id = 1; id < index_.end_id(); ++id)
      if (index_[id].state >= State::kWriting && index_[id].node == node) discard(id);
    space_.remove(node);
    estimate_.resize(space_.live_bytes());
  }

  void abandon_writer(uint64_t writer) {
    abandon_if([&](const Reservation& reservation) { return reservation.writer == writer; });
  }

  std::vector<Outcome> lookup(uint32_t space, Keys keys) {
    std::vector<Outcome> outcomes;
    outcomes.reserve(keys.size());
    for (EntryId id : index_.find_all(space, keys))
      outcomes.push_back(is_hit(id) ? Outcome::kPresent : Outcome::kAbsent);
    return outcomes;
  }

  Answer locate(uint32_t space, Keys keys) {
    std::vector<EntryId> ids = index_.find_all(space, keys);
    observe(uses_.locate(space, keys),
            [&](size_t i) { return is_hit(ids[i]) ? index_[ids[i]].size : 0; });
    Answer answer(keys.size());
    for (size_t i = keys.size(); i--;) {
      if (!is_hit(ids[i])) continue;
      use(ids[i]);
      totals_.located_bytes += index_[ids[i]].size;
      answer.outcomes[i] = Outcome::kPresent;
      add_ticket(answer, i, ids[i]);
    }
    return answer;
  }

  Answer reserve(uint32_t space, Keys keys, std::span<const uint32_t> sizes,
                 std::optional<Key> parent_key, uint64_t writer, uint32_t lease_ms,
                 std::span<const uint16_t> preferred) {
    if (sizes.size() != keys.size() || std::ranges::count(sizes, 0u))
      throw std::invalid_argument("sizes must hold one positive size for each key");
    observe(uses_.reserve(space, keys, parent_key ? &*parent_key : nullptr),
            [&](size_t i) { return sizes[i]; });
    // Every entry that the call names is held until it ends, so that it evicts none of them.
    std::vector<EntryId> ids = index_.find_all(space, keys);
    const EntryId first_parent = parent_key ? index_.find(space, *parent_key) : kNone;
    hold(first_parent);
    for (EntryId id : ids) hold(id);

    Answer answer(keys.size());
    Reservation reservation{writer, now_ms_ + lease_ms, {}, 0};
    Room room{space_.ranked(preferred), ids, first_parent, {}, {}};
    ++last_reservation_;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (!ids[i]) ids[i] = hold(find_or_add(space, keys[i], i ? ids[i - 1] : first_parent));
      answer.outcomes[i] = claim(ids[i], sizes[i], room);
      if (answer.outcomes[i] != Outcome::kGranted) continue;
      reservation.ids.push_back(ids[i]);
      add_ticket(answer, i, ids[i]);
    }
    put_back(room);
    if ((reservation.unfinished = reservation.ids.size()))
      reservations_[last_reservation_] = std::move(reservation);

    for (size_t i = keys.size(); i--;) {
      if (answer.outcomes[i] == Outcome::kPresent) use(ids[i]);
      let_go(ids[i]);
    }
    let_go(first_parent);
    return answer;
  }

  std::vector<Outcome> commit(uint32_t space, Keys keys, std::span<const uint64_t> write_ids,
                              std::span<const uint8_t> written) {
    if (write_ids.size() != keys.size() || written.size() != keys.size())
      throw std::invalid_argument("write_ids and written must hold one element for each key");
    std::vector<EntryId> ids = index_.find_all(space, keys);
    std::vector<Outcome> outcomes(keys.size(), Outcome::kExpired);
    for (size_t i = keys.size(); i--;) {
      const Entry& entry = index_[ids[i]];
      if (entry.state < State::kWriting || entry.write_id != write_ids[i]) continue;
      if (entry.state == State::kWriting) written[i] ? publish(ids[i]) : discard(ids[i]);
      outcomes[i] = entry.state == State::kStored ? Outcome::kStored : Outcome::kTransferFailed;
    }
    // Last, so that a key which the batch names twice sees its own commit.
    for (size_t i = 0; i < keys.size(); ++i) {
      if (write_ids[i]) continue;
      if (is_hit(ids[i])) outcomes[i] = Outcome::kPresent;
      if (index_[ids[i]].state == State::kWriting) outcomes[i] = Outcome::kBusy;
    }
    return outcomes;
  }

  void drop(uint32_t space, Keys keys, std::span<const uint64_t> write_ids) {
    if (write_ids.size() != keys.size())
      throw std::invalid_argument("write_ids must hold one element for each key");
    std::vector<EntryId> ids = index_.find_all(space, keys);
    for (size_t i = 0; i < keys.size(); ++i)
      if (index_[ids[i]].state == State::kStored && index_[ids[i]].write_id == write_ids[i])
        discard(ids[i]), ++totals_.corrupt_blocks;
  }

 private:
  // The tickets that one reserve granted.
  struct Reservation {
    uint64_t writer, end_ms;
    std::vector<EntryId> ids;
    size_t unfinished;
  };

  // What one reserve knows while it makes room.
  struct Room {
    std::vector<uint16_t> nodes;  // Live ones, best first.
    const std::vector<EntryId>& ids;
    EntryId first_parent;
    std::vector<uint64_t> held_bytes;  // By node: the call's own prefix. Empty until needed.
    std::vector<EntryId> set_aside;    // Victims on nodes where evicting would not help.
  };
  static constexpr size_t kMostSetAside = 4096;

  std::unique_ptr<Eviction> make(Policy policy, uint64_t seed) {
    if (policy == Policy::kLru) return std::make_unique<Lru>(index_);
    return std::make_unique<Adaptive>(index_, leases_, uses_, seed);
  }

  template <class SizeOf>
  void observe(const Use& use, SizeOf size_of) {
    eviction_->observe(use);
    estimate_.observe(use, size_of);
  }

  bool is_hit(EntryId id) {
    return index_[id].state == State::kStored && space_.segments[index_[id].node].up;
  }

  void use(EntryId id) {
    eviction_->touch(id);
    leases_.grant(index_[id]);
  }

  void add_ticket(Answer& answer, size_t i, EntryId id) {
    answer.tickets[i] = space_.ticket(id, index_[id], answer.extents);
    answer.nodes.insert(index_[id].node);
  }

  // The key may have been added earlier in the same batch.
  EntryId find_or_add(uint32_t space, const Key& key, EntryId parent) {
    if (EntryId id = index_.find(space, key)) return id;
    EntryId id = index_.insert(space, key);
    index_[id].parent = hold(parent);
    return id;
  }

  Outcome claim(EntryId id, uint32_t size, Room& room) {
    Entry& entry = index_[id];
    if (is_hit(id)) return totals_.spared_bytes += size, Outcome::kPresent;
    if (entry.state == State::kWriting && segment(entry.node).up) return Outcome::kBusy;
    auto can_fit = [&](uint16_t node) { return could_make_room(node, size, room); };
    if (std::ranges::none_of(room.nodes, can_fit)) return refusal(size, room.nodes);
    if (entry.state != State::kHole) discard(id);  // Its node is down.

    auto place = [&](uint16_t node) { return space_.place(id, entry, node, size); };
    bool sets_aside = true;
    for (bool placed = std::ranges::any_of(room.nodes, place); !placed;) {
      EntryId victim = eviction_->victim();
      if (!victim && room.set_aside.empty()) return Outcome::kNoSpace;
      if (!victim) {  // What was set aside must go after all: it holds parents that can make room.
        put_back(room), sets_aside = false;
      } else if (uint16_t node = index_[victim].node; can_fit(node)) {
        discard(victim), ++totals_.evicted_blocks;
        placed = place(node);
      } else if (sets_aside && room.set_aside.size() < kMostSetAside) {
        room.set_aside.push_back(hold(victim));
      } else {
        discard(victim), ++totals_.evicted_blocks;
      }
    }
    entry.state = State::kWriting;
    entry.reservation = last_reservation_;
    do entry.write_id = mix(random_ += 0x9e3779b97f4a7c15);
    while (!entry.write_id);
    return Outcome::kGranted;
  }

  // Whether evicting could make a block fit. A small one skips the walk over its prefix, since
  // being wrong costs less than its own size in evictions.
  bool could_make_room(uint16_t node, uint64_t size, Room& room) {
    const Segment& home = segment(node);
    const bool is_large = 1024 * size >= home.allocator.capacity();
    if (is_large && room.held_bytes.empty()) count_held_bytes(room);
    const uint64_t held = is_large ? room.held_bytes[node] : 0;
    return home.up && size + held <= home.allocator.free_bytes() + home.stored_bytes;
  }

  void count_held_bytes(Room& room) {
    room.held_bytes.resize(space_.segments.size());
    std::unordered_set<EntryId> seen;
    auto count_from = [&](EntryId id) {
      for (; id && seen.insert(id).second; id = index_[id].parent)
        if (is_hit(id)) room.held_bytes[index_[id].node] += Allocator::footprint(index_[id].size);
    };
    count_from(room.first_parent);
    for (EntryId id : room.ids) count_from(id);
  }

  void put_back(Room& room) {
    for (; !room.set_aside.empty(); room.set_aside.pop_back()) let_go(room.set_aside.back());
  }

  Outcome refusal(uint32_t size, const std::vector<uint16_t>& nodes) const {
    for (uint16_t node : nodes)
      if (size <= segment(node).allocator.capacity()) return Outcome::kNoSpace;
    return nodes.empty() ? Outcome::kNoNode : Outcome::kTooLarge;
  }

  void publish(EntryId id) {
    Entry& entry = index_[id];
    leave_reservation(entry);
    entry.state = State::kStored;
    Segment& home = space_.segments[entry.node];
    ++home.blocks, home.stored_bytes += Allocator::footprint(entry.size);
    totals_.stored_bytes += entry.size;
    use(id);
  }

  // Takes away the place of a stored or unfinished block.
  void discard(EntryId id) {
    Entry& entry = index_[id];
    if (entry.state == State::kWriting) {
      leave_reservation(entry);
      space_.quarantine(id, entry, now_ms_);
    } else {
      eviction_->remove(id);
      leases_.revoke(entry);
      space_.free(id, entry);
      Segment& home = space_.segments[entry.node];
      --home.blocks, home.stored_bytes -= Allocator::footprint(entry.size);
    }
    entry.state = State::kHole;
    let_go(hold(id));
  }

  void leave_reservation(Entry& entry) {
    auto reservation = reservations_.find(entry.reservation);
    if (!--reservation->second.unfinished) reservations_.erase(reservation);
    entry.lease_end = 0;
  }

  template <class Predicate>
  void abandon_if(Predicate lapsed) {
    std::vector<std::pair<uint32_t, EntryId>> tickets;
    for (const auto& [number, reservation] : reservations_)
      if (lapsed(reservation))
        for (EntryId id : reservation.ids) tickets.emplace_back(number, id);
    for (auto [number, id] : tickets)
      if (index_[id].state == State::kWriting && index_[id].reservation == number)
        discard(id), ++totals_.abandoned_blocks;
  }

  EntryId hold(EntryId id) {
    if (id && !index_[id].holds++ && index_[id].state == State::kStored) eviction_->hold(id);
    return id;
  }

  // A hole that nothing holds is erased, which lets go of its parent in turn.
  void let_go(EntryId id) {
    while (id && !--index_[id].holds) {
      Entry& entry = index_[id];
      if (entry.state == State::kStored) eviction_->let_go(id);
      if (entry.state != State::kHole) return;
      index_.erase(id);
      id = entry.parent;
    }
  }

  Index index_;
  Leases leases_;
  Uses uses_;
  std::unique_ptr<Eviction> eviction_;
  Estimate estimate_{*eviction_};
  Space space_;
  std::unordered_map<uint32_t, Reservation> reservations_;
  uint32_t last_reservation_ = 0;
  uint64_t random_, now_ms_ = 0, next_sweep_ms_ = 0;
  Totals totals_;
};

}  // namespace kvpool
