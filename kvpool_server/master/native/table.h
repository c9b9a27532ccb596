// The operations that clients ask for, on batches of keys. kvpool.proto gives their contract.
#pragma once

#include <stdexcept>

#include "kvpool_server/master/native/observe/miss_ratio_curve.h"
#include "kvpool_server/master/native/pool.h"

namespace kvpool {

struct Answer {
  explicit Answer(size_t count) : outcomes(count), tickets(count) {}

  std::vector<Outcome> outcomes;
  std::vector<Ticket> tickets;
  std::vector<Extent> extents;
  std::set<uint16_t> nodes;
};

// It does no I/O and reads no clock: time moves when advance() says so.
class Table : public Pool {
 public:
  using Nodes = std::span<const uint16_t>;

  Table(uint64_t seed, Policy policy) : Pool(seed, policy), random_(seed) {}

  uint64_t client_cap_bytes = 0;  // 0: half of the memory, and at least kLeastClientCap.

  const MissRatioCurve& estimate() const { return estimate_; }

  void advance(uint64_t now_ms) {
    Pool::advance(now_ms);
    if (now_ms < next_lapse_ms_) return;
    next_lapse_ms_ = now_ms + Leases::kTickMs;
    abandon_if([&](const auto& reservation) { return reservation.end_ms <= now_ms; });
  }

  void abandon_writer(uint64_t stream) {
    abandon_if([&](const auto& reservation) { return reservation.writer.stream == stream; });
  }

  std::vector<Outcome> lookup(const NamespaceId& id, Keys keys) {
    const Found found = find(names.find(id), keys);
    std::vector<Outcome> outcomes;
    outcomes.reserve(keys.size());
    for (size_t i = 0; i < keys.size(); ++i)
      outcomes.push_back(memory.is_hit(found.ids[i]) || found.on_disk(i) ? Outcome::kPresent
                                                                         : Outcome::kAbsent);
    return outcomes;
  }

  Answer locate(const NamespaceId& id, Keys keys, Nodes local) {
    const uint32_t name = number(id);  // Its first locate and first reserve are one use too.
    const Found found = find(name, keys);
    observe(memory.uses.locate(name, keys), [&](size_t i) {
      if (memory.is_hit(found.ids[i])) return memory.index[found.ids[i]].size;
      return found.on_disk(i) ? disk.index[found.on_disk(i)].size : 0;
    });
    const std::optional<uint16_t> reader = memory.space.best_of(local);
    const uint64_t turn = mix(++random_);

    Answer answer(keys.size());
    std::vector<size_t> hot;
    for (size_t i = keys.size(); i--;) {
      const bool is_in_memory = memory.is_hit(found.ids[i]);
      if (!is_in_memory && !found.on_disk(i)) continue;
      Tier& tier = is_in_memory ? memory : disk;
      const EntryId home = is_in_memory ? found.ids[i] : found.on_disk(i);
      const EntryId place = nearest(tier, home, local, turn);
      if (is_in_memory && reader && !std::ranges::count(local, tier.index[place].node))
        if (warm(tier.index[home])) hot.push_back(i);
      if (place != home) tier.use(place);
      use(found, i);
      totals.located_bytes += tier.index[home].size;
      answer.outcomes[i] = Outcome::kPresent;
      add_ticket(answer, i, tier, place);
    }
    for (size_t i : hot | std::views::reverse)
      moves.wish(Purpose::kSpread, memory, found.ids[i], answer.tickets[i].node, reader);
    for (size_t i = 0; i < found.disk_ids.size(); ++i)
      if (found.on_disk(i) && !memory.is_hit(found.ids[i]))
        moves.wish(Purpose::kRestore, disk, found.on_disk(i), answer.tickets[i].node, reader);
    save(found);
    return answer;
  }

  Answer reserve(const NamespaceId& id, Keys keys, std::span<const uint32_t> sizes,
                 std::optional<Key> parent_key, Writer writer, uint32_t lease_ms, Nodes local) {
    if (sizes.size() != keys.size() || std::ranges::count(sizes, 0u))
      throw std::invalid_argument("sizes must hold one positive size for each key");
    const uint32_t name = number(id);
    observe(memory.uses.reserve(name, keys, parent_key ? &*parent_key : nullptr),
            [&](size_t i) { return sizes[i]; });
    // Every entry that the call names is held until it ends, so that it evicts none of them.
    Found found = find(name, keys);
    std::vector<EntryId>& ids = found.ids;
    const EntryId first_parent = parent_key ? memory.index.find(name, *parent_key) : kNone;
    ids.push_back(first_parent);
    for (EntryId held : ids) memory.hold(held);

    Answer answer(keys.size());
    Reservations::Reservation reservation{writer, now_ms + lease_ms, {}, 0};
    const uint32_t number = memory.reservations.new_number();
    const uint64_t cap = client_cap_bytes ?: std::max(live_bytes_ / 2, kLeastClientCap);
    const uint64_t tied = memory.reservations.tied_bytes(writer.client);
    uint64_t granted = 0;
    memory.vain_evictions = 0;
    {
      Placement room(memory, Force::kUsual, kPatience, local, ids);
      for (size_t i = 0; i < keys.size(); ++i) {
        if (!ids[i])
          ids[i] = memory.hold(memory.find_or_add(name, keys[i], i ? ids[i - 1] : first_parent));
        const bool is_throttled = tied + granted && tied + granted + sizes[i] > cap;
        answer.outcomes[i] = claim(found, i, sizes[i], is_throttled, room);
        if (answer.outcomes[i] > Outcome::kBusy) departures.add(id, keys[i], Reason::kRefused);
        if (answer.outcomes[i] != Outcome::kGranted) continue;
        memory.begin_write(ids[i], room.place, sizes[i], new_write_id(), number);
        reservation.ids.push_back(ids[i]), granted += sizes[i];
        add_ticket(answer, i, memory, ids[i]);
      }
      totals.evicted_blocks += room.evicted_blocks;
    }
    if (granted) memory.reservations.add(number, std::move(reservation), granted);

    save(found);
    for (size_t i = keys.size(); i--;) {
      if (answer.outcomes[i] == Outcome::kPresent) use(found, i);
      memory.let_go(ids[i]);
    }
    memory.let_go(first_parent);
    return answer;
  }

  std::vector<Outcome> commit(const NamespaceId& id, Keys keys, std::span<const uint64_t> write_ids,
                              std::span<const uint8_t> written) {
    if (write_ids.size() != keys.size() || written.size() != keys.size())
      throw std::invalid_argument("write_ids and written must hold one element for each key");
    const Found found = find(names.find(id), keys);
    const std::vector<EntryId>& ids = found.ids;
    std::vector<Outcome> outcomes(keys.size(), Outcome::kExpired);
    for (size_t i = keys.size(); i--;) {
      const Entry& entry = memory.index[ids[i]];
      if (entry.state < State::kWriting || entry.write_id != write_ids[i]) continue;
      if (entry.state == State::kWriting) {
        const bool is_whole = written[i] && memory.segment_of(ids[i]).is_lent;
        totals.stored_bytes += is_whole * entry.size;
        is_whole ? memory.publish(ids[i]) : memory.discard(ids[i]);
      }
      outcomes[i] = entry.state == State::kStored ? Outcome::kStored : Outcome::kTransferFailed;
    }
    // Last, so that a key which the batch names twice sees its own commit.
    for (size_t i = 0; i < keys.size(); ++i) {
      if (write_ids[i]) continue;
      if (memory.index[ids[i]].state == State::kWriting) outcomes[i] = Outcome::kBusy;
      if (memory.is_hit(ids[i]) || found.on_disk(i)) outcomes[i] = Outcome::kPresent;
    }
    save(found);
    return outcomes;
  }

  void drop(const NamespaceId& id, Keys keys, std::span<const Ticket> tickets) {
    if (tickets.size() != keys.size())
      throw std::invalid_argument("tickets must hold one element for each key");
    for (size_t i = 0; i < keys.size(); ++i) {
      for (Tier* tier : {&memory, &disk}) {
        const EntryId place = tier->place_on(tier->index.find(names.find(id), keys[i]), tickets[i].node);
        if (place && tier->index[place].write_id == tickets[i].write_id)
          tier->lose(place), ++totals.corrupt_blocks, departures.add(id, keys[i], Reason::kCorrupt);
      }
    }
  }

 private:
  static constexpr size_t kPatience = 4096;
  static constexpr uint64_t kLeastClientCap = 1 << 30;
  static constexpr uint8_t kHotReads = 3;

  struct Found {
    std::vector<EntryId> ids;       // In memory, in any state.
    std::vector<EntryId> disk_ids;  // Hits only. Empty if the pool has no disk.

    EntryId on_disk(size_t i) const { return disk_ids.empty() ? kNone : disk_ids[i]; }
  };

  Found find(uint32_t name, Keys keys) {
    Found found{memory.index.find_all(name, keys), {}};
    if (has_disk_) found.disk_ids = disk.index.find_all(name, keys);
    for (EntryId& id : found.disk_ids) id = disk.is_hit(id) ? id : kNone;
    return found;
  }

  template <class SizeOf>
  void observe(const Use& use, SizeOf size_of) {
    memory.eviction->observe(use);
    estimate_.resize(live_bytes_);
    estimate_.observe(use, size_of);
  }

  void use(const Found& found, size_t i) {
    if (memory.is_hit(found.ids[i])) memory.use(found.ids[i]);
    if (found.on_disk(i)) disk.use(found.on_disk(i));
  }

  void save(const Found& found) {
    for (size_t i = 0; i < found.disk_ids.size(); ++i)
      if (const EntryId id = found.ids[i]; !found.on_disk(i) && memory.is_hit(id))
        moves.wish(Purpose::kSave, memory, id, memory.index[id].node);
  }

  // Counts reads from afar that come within a lease of each other. True at every few.
  bool warm(Entry& entry) {
    entry.heat = memory.leases.covers(entry) ? entry.heat + 1 : 1;
    return entry.heat == kHotReads && !(entry.heat = 0);
  }

  // A place on the reader's host, or else each live one in turn.
  static EntryId nearest(Tier& tier, EntryId home, Nodes local, uint64_t turn) {
    if (!tier.index[home].has_copies) return home;
    return std::ranges::max(tier.places(home), {}, [&](EntryId place) {
      const uint16_t node = tier.index[place].node;
      return std::tuple(tier.segment_of(place).up, std::ranges::count(local, node), mix(turn + node));
    });
  }

  static void add_ticket(Answer& answer, size_t i, Tier& tier, EntryId place) {
    answer.tickets[i] = tier.space.ticket(place, tier.index[place], answer.extents);
    answer.nodes.insert(tier.index[place].node);
  }

  Outcome claim(const Found& found, size_t i, uint32_t size, bool is_throttled, Placement& room) {
    const EntryId id = found.ids[i];
    const Entry& entry = memory.index[id];
    if (memory.is_hit(id) || found.on_disk(i)) return totals.spared_bytes += size, Outcome::kPresent;
    if (entry.state == State::kWriting && memory.segment_of(id).up) return Outcome::kBusy;
    if (Outcome prospect = room.prospect(size); prospect != Outcome::kGranted) return prospect;
    if (is_throttled) return Outcome::kThrottled;
    if (entry.state != State::kHole) memory.discard(id);  // Its node is down.
    if (!room.keep_cap(entry.space, size)) return Outcome::kOverCap;
    return room.find(size) ? Outcome::kGranted : Outcome::kNoSpace;
  }

  uint64_t new_write_id() {
    for (;;)
      if (uint64_t id = mix(random_ += 0x9e3779b97f4a7c15)) return id;
  }

  template <class Predicate>
  void abandon_if(Predicate has_lapsed) {
    for (auto [number, id] : memory.reservations.select(has_lapsed))
      if (memory.index[id].state == State::kWriting && memory.index[id].reservation == number)
        memory.discard(id), ++totals.abandoned_blocks;
  }

  MissRatioCurve estimate_{*memory.eviction};
  uint64_t random_, next_lapse_ms_ = 0;
};

}  // namespace kvpool
