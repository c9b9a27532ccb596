// Keeps the reservations that are not committed yet, and the bytes that each client has in them.
#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kvpool_server/master/native/space/segment_set.h"

namespace kvpool {

struct WriterId {
  uint64_t stream;  // Its reservations end when it does.
  uint64_t client;  // A process, with all its streams.
};

// The blocks that one reserve call granted.
struct Reservation {
  WriterId writer;
  uint64_t expires_ms;
  std::vector<EntryId> ids;
};

// All open reservations, by number. An entry that is being written holds its reservation's number.
class Reservations {
 public:
  uint32_t new_number() { return ++last_number_; }
  uint32_t last_number() const { return last_number_; }

  // Whether the reservation with this number, or an earlier one, is open. Numbers wrap around.
  bool is_open_up_to(uint32_t number) const {
    return std::ranges::any_of(open_,
                               [&](const auto& item) { return int32_t(number - item.first) >= 0; });
  }

  // The bytes of the client's unfinished blocks, and of its abandoned ones while in quarantine.
  uint64_t reserved_bytes(uint64_t client) const {
    const auto found = bytes_by_client_.find(client);
    return found == bytes_by_client_.end() ? 0 : found->second;
  }

  // `bytes` is the total size of the reservation's blocks.
  void add(uint32_t number, Reservation reservation, uint64_t bytes) {
    bytes_by_client_[reservation.writer.client] += bytes;
    const size_t blocks = reservation.ids.size();
    open_[number] = {std::move(reservation), blocks};
  }

  // It never shortens the reservation.
  void extend(uint32_t number, uint64_t expires_ms) {
    Reservation& reservation = open_.at(number).reservation;
    reservation.expires_ms = std::max(reservation.expires_ms, expires_ms);
  }

  // Ends the write of one block. An abandoned place counts against its client for as long as it
  // is in quarantine.
  void finish(const Entry& entry, bool is_abandoned) {
    const auto found = open_.find(entry.reservation);
    OpenReservation& open = found->second;
    const uint64_t client = open.reservation.writer.client;
    if (is_abandoned) {
      abandoned_.push_back({now_ms_ + SegmentSet::kQuarantineMs, client, entry.size});
    } else {
      subtract_bytes(client, entry.size);
    }
    --open.unfinished_blocks;
    if (open.unfinished_blocks == 0) open_.erase(found);
  }

  void advance(uint64_t now_ms) {
    now_ms_ = now_ms;
    while (!abandoned_.empty() && abandoned_.front().end_ms <= now_ms) {
      subtract_bytes(abandoned_.front().client, abandoned_.front().bytes);
      abandoned_.pop_front();
    }
  }

  // Returns the reservation number and entry id of each block in the matching reservations. An
  // entry may have been committed, abandoned or reused since, so the caller must check it.
  template <class Predicate>
  std::vector<std::pair<uint32_t, EntryId>> select(Predicate matches) const {
    std::vector<std::pair<uint32_t, EntryId>> blocks;
    for (const auto& [number, open] : open_) {
      if (!matches(open.reservation)) continue;
      for (EntryId id : open.reservation.ids) blocks.emplace_back(number, id);
    }
    return blocks;
  }

 private:
  struct OpenReservation {
    Reservation reservation;
    size_t unfinished_blocks;
  };

  struct AbandonedWrite {
    uint64_t end_ms;  // Of its quarantine.
    uint64_t client;
    uint64_t bytes;
  };

  void subtract_bytes(uint64_t client, uint64_t bytes) {
    const auto found = bytes_by_client_.find(client);
    found->second -= bytes;
    if (found->second == 0) bytes_by_client_.erase(found);
  }

  std::unordered_map<uint32_t, OpenReservation> open_;
  std::unordered_map<uint64_t, uint64_t> bytes_by_client_;
  std::deque<AbandonedWrite> abandoned_;  // The oldest first.
  uint32_t last_number_ = 0;
  uint64_t now_ms_ = 0;
};

}  // namespace kvpool
