// Tickets that are not committed yet, and how much of the pool each client ties up with them.
#pragma once

#include "kvpool_server/master/native/space/space.h"

namespace kvpool {

struct Writer {
  uint64_t stream;  // Its reservations end with it.
  uint64_t client;  // A process, with all its streams.
};

class Reservations {
 public:
  // The tickets that one reserve granted.
  struct Reservation {
    Writer writer;
    uint64_t end_ms;
    std::vector<EntryId> ids;
    size_t unfinished;
  };

  uint32_t new_number() { return ++last_number_; }

  uint64_t tied_bytes(uint64_t client) const {
    auto tied = tied_.find(client);
    return tied == tied_.end() ? 0 : tied->second;
  }

  void add(uint32_t number, Reservation reservation, uint64_t bytes) {
    tied_[reservation.writer.client] += bytes;
    reservation.unfinished = reservation.ids.size();
    all_[number] = std::move(reservation);
  }

  // An abandoned place counts against its client for as long as it is quarantined.
  void finish(const Entry& entry, bool is_abandoned) {
    auto reservation = all_.find(entry.reservation);
    const uint64_t client = reservation->second.writer.client;
    if (is_abandoned)
      resting_.push_back({now_ms_ + Space::kQuarantineMs, client, entry.size});
    else
      untie(client, entry.size);
    if (!--reservation->second.unfinished) all_.erase(reservation);
  }

  void advance(uint64_t now_ms) {
    now_ms_ = now_ms;
    for (; !resting_.empty() && resting_[0].end_ms <= now_ms; resting_.pop_front())
      untie(resting_[0].client, resting_[0].bytes);
  }

  // The numbers and entries of some reservations. An entry may have left its own since.
  template <class Predicate>
  std::vector<std::pair<uint32_t, EntryId>> select(Predicate is_wanted) const {
    std::vector<std::pair<uint32_t, EntryId>> tickets;
    for (const auto& [number, reservation] : all_)
      if (is_wanted(reservation))
        for (EntryId id : reservation.ids) tickets.emplace_back(number, id);
    return tickets;
  }

 private:
  struct Resting {
    uint64_t end_ms, client, bytes;
  };

  void untie(uint64_t client, uint64_t bytes) {
    auto tied = tied_.find(client);
    if (!(tied->second -= bytes)) tied_.erase(tied);
  }

  std::unordered_map<uint32_t, Reservation> all_;
  std::unordered_map<uint64_t, uint64_t> tied_;  // Bytes by client.
  std::deque<Resting> resting_;
  uint32_t last_number_ = 0;
  uint64_t now_ms_ = 0;
};

}  // namespace kvpool
