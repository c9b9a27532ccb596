// Carries blocks from a disk on this host. kvpool_client/_wire.py defines the protocol.
#pragma once

#include <fcntl.h>

#include "tcp.h"

namespace kvpool {

// Memory into which the node reads, and the socket on which it says where.
struct Window {
  int socket;
  const uint8_t* bytes;
  uint64_t size;
};

// The node does the reading, so that a disk which hangs holds up no thread here.
class WindowCarrier {
 public:
  static constexpr uint64_t kTaskBytes = 4 << 20;

  // Each thread's copy takes one of the windows for its own.
  WindowCarrier(std::vector<Window> windows, uint64_t segment_id, Clock::duration timeout,
                std::shared_ptr<Health> health)
      : windows_(std::move(windows)), segment_id_(segment_id), timeout_(timeout), health_(health) {}

  bool operator()(Transfer& transfer, Slices slices) {
    if (health_->failed || transfer.is_put) return false;
    if (!window_.bytes) {
      window_ = windows_.at((*taken_)++);
      connection_.adopt(fcntl(window_.socket, F_DUPFD_CLOEXEC, 0));
    }
    connection_.deadline = Clock::now() + timeout_;
    places_.clear(), next_ = 0;
    is_sound_ = send_request(connection_, segment_id_, transfer, slices);
    std::vector<uint64_t> checksums;
    copy_parts(transfer, slices, checksums, [&](uint64_t size, auto visit) { read(size, visit); });
    std::vector<uint8_t> stored;
    read(8 * checksums.size(),
         [&](const uint8_t* from, uint64_t n) { stored.insert(stored.end(), from, from + n); });
    if (is_sound_) verify(transfer, slices, checksums.data(), stored.data());
    else health_->failed = true;
    return is_sound_;
  }

 private:
  static constexpr uint64_t kMostPlaces = 1 << 20;

  // Calls visit(bytes, count) for the next `size` bytes of the answer.
  void read(uint64_t size, auto visit) {
    while (size && is_sound_) {
      if (next_ == places_.size() && !(is_sound_ = refill())) return;
      Extent& place = places_[next_];
      const uint64_t count = std::min(size, place.size);
      visit(window_.bytes + place.offset, count);
      place.offset += count, place.size -= count, size -= count;
      next_ += !place.size;
    }
  }

  bool refill() {
    char done = 'Y';
    uint64_t count = 0;
    if (!places_.empty() && !connection_.move(true, {{&done, 1}})) return false;
    if (!connection_.move(false, {{&count, 8}}) || !count || count > kMostPlaces) return false;
    places_.resize(count), next_ = 0;
    return connection_.move(false, {{places_.data(), 16 * count}}) &&
           std::ranges::all_of(places_, [&](Extent place) {
             return place.size <= window_.size && place.offset <= window_.size - place.size;
           });
  }

  std::vector<Window> windows_;
  uint64_t segment_id_;
  Clock::duration timeout_;
  std::shared_ptr<Health> health_;
  std::shared_ptr<std::atomic<size_t>> taken_ = std::make_shared<std::atomic<size_t>>(0);
  Window window_{};
  Connection connection_;
  std::vector<Extent> places_;
  size_t next_ = 0;
  bool is_sound_ = true;
};

}  // namespace kvpool
