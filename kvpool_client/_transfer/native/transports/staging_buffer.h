// A bounded buffer in host memory, shared out among the tasks whose bytes must pass through one.
#pragma once

#include "../blocks/host_memory.h"
#include "../runtime/wait_list.h"
#include "peer.h"

namespace kvpool {

// A thread-safe allocator of ranges in a staging buffer. A node gets at most half of what the other
// nodes leave free. So frozen nodes, which hold their shares until the timeout, leave some for the
// others.
class StagingBuffer {
 public:
  StagingBuffer(WorkerPool& workers, std::shared_ptr<HostMemory> memory)
      : memory(std::move(memory)), waiters_(workers) {
    add_free({0, this->memory->size / kAlignment * kAlignment});
  }

  const std::shared_ptr<HostMemory> memory;

  bool can_hold(uint64_t bytes) const { return round_up(bytes) <= memory->size; }

  // A range of the buffer. It is given back when this object ends.
  class Checkout {
   public:
    Checkout(StagingBuffer& buffer, const WaitLimits& limits) : buffer_(buffer), limits_(limits) {}
    Checkout(const Checkout&) = delete;
    ~Checkout() {
      if (range_.size) buffer_.give_back(limits_.peer, range_, may_still_be_written);
    }

    // Waits for at least `min_bytes` bytes, and takes up to `max_bytes` if there is plenty.
    Async<> acquire(uint64_t min_bytes, uint64_t max_bytes) {
      const Clock::time_point since = Clock::now();
      const std::function<bool()> attempt = [&] {
        range_ = buffer_.try_take(limits_.peer, round_up(min_bytes), round_up(max_bytes));
        return range_.size || limits_.has_queued_too_long(since);
      };
      co_await buffer_.waiters_.until(attempt);
      if (!range_.size) throw GivenUp();
    }

    Extent range() const { return range_; }

    // Set while a NIC uses the range, since a NIC that is given up on cannot be stopped.
    bool may_still_be_written = false;

   private:
    StagingBuffer& buffer_;
    const WaitLimits& limits_;
    Extent range_{};
  };

 private:
  static constexpr uint64_t kAlignment = 64;
  static constexpr auto kQuarantine = std::chrono::seconds(60);

  // A range that a NIC may still write to, and the time until which it is not reused.
  struct Quarantined {
    Extent range;
    Clock::time_point until;
  };

  static uint64_t round_up(uint64_t bytes) { return bytes + -bytes % kAlignment; }

  // Allocates a range for a peer. The range is empty if the peer has to wait.
  Extent try_take(const Peer& peer, uint64_t min_bytes, uint64_t max_bytes) {
    // Late bytes in a reused range only fail a checksum. So the quarantine ends early if need be,
    // or a few dead nodes would leave nothing for the live ones.
    while (!quarantine_.empty() && (quarantine_.front().until < Clock::now() ||
                                    !fits(std::max(min_bytes, memory->size / 8)))) {
      add_free(quarantine_.front().range);
      quarantine_.pop_front();
    }
    const auto holding = held_bytes_.find(&peer);
    const uint64_t held = holding == held_bytes_.end() ? 0 : holding->second;
    const uint64_t eighth = (free_bytes_ + held) / 8 / kAlignment * kAlignment;
    uint64_t size = std::clamp(eighth, min_bytes, max_bytes);
    const bool exceeds_half = held && 2 * (held + size) > free_bytes_ + held;
    if (exceeds_half || !fits(min_bytes)) return {};

    const auto [offset, room] = *largest_free();
    size = std::min(size, room);
    free_.erase(offset);
    if (size < room) free_[offset + size] = room - size;
    free_bytes_ -= size;
    held_bytes_[&peer] += size;
    return {offset, size};
  }

  void give_back(const Peer& peer, Extent range, bool may_still_be_written) {
    waiters_.update([&] {
      held_bytes_[&peer] -= range.size;
      if (held_bytes_.at(&peer) == 0) held_bytes_.erase(&peer);
      if (may_still_be_written)
        quarantine_.push_back({range, Clock::now() + kQuarantine});
      else
        add_free(range);
    });
  }

  std::map<uint64_t, uint64_t>::const_iterator largest_free() const {
    return std::ranges::max_element(free_, {}, [](const auto& range) { return range.second; });
  }

  bool fits(uint64_t bytes) const {
    return free_bytes_ >= bytes && largest_free()->second >= bytes;
  }

  // Adds a range to the free list, and merges it with its free neighbours.
  void add_free(Extent range) {
    free_bytes_ += range.size;
    const auto next = free_.find(range.offset + range.size);
    if (next != free_.end()) {
      range.size += next->second;
      free_.erase(next);
    }
    const auto after = free_.upper_bound(range.offset);
    if (after != free_.begin() &&
        std::prev(after)->first + std::prev(after)->second == range.offset)
      std::prev(after)->second += range.size;
    else
      free_[range.offset] = range.size;
  }

  WaitList waiters_;
  std::map<uint64_t, uint64_t> free_;  // Offset to size.
  uint64_t free_bytes_ = 0;
  std::deque<Quarantined> quarantine_;
  std::map<const Peer*, uint64_t> held_bytes_;
};

}  // namespace kvpool
