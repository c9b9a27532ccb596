// Keeps freed space from being used again until its segment has overwritten it with zeros.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "kvpool_server/master/native/space/reservations.h"

namespace kvpool {

// Ranges for one segment to overwrite.
struct WipeOrder {
  SegmentSlot slot;
  std::vector<Extent> ranges;
};

// The copies between segments are numbered as they start.
struct CopyNumbers {
  uint64_t oldest;  // Of those that are running or yet to come.
  uint64_t last;
};

// The wipes of one tier. A segment has one order at a time.
//
// The place of a block that must be wiped is held from the moment that it is freed. A pass also
// wipes all of a segment's free space, a batch at a time, since earlier copies of a block lie
// there.
class Wipes {
 public:
  Wipes(SegmentSet& segments, const Reservations& reservations)
      : segments_(segments), reservations_(reservations) {}

  void remove_segment(SegmentSlot slot) { queues_.erase(slot); }

  // Takes allocated extents, and frees them once they are wiped.
  void hold(SegmentSlot slot, std::span<const Extent> extents) {
    std::deque<Extent>& held = queues_[slot].held;
    held.insert(held.end(), extents.begin(), extents.end());
  }

  // Takes the place of a write that was given up. During a pass it is wiped after its quarantine,
  // since it still has the bytes of its last block, and the pass may have gone by.
  void quarantine(SegmentSlot slot, std::span<const Extent> extents) {
    if (!is_wiping(slot) || queues_[slot].pass->step == Step::kFinishing) {
      return segments_.quarantine(slot, extents);
    }
    Queue& queue = queues_[slot];
    queue.abandoned.insert(queue.abandoned.end(), extents.begin(), extents.end());
    queue.abandoned_until_ms = segments_.now_ms() + SegmentSet::kQuarantineMs;
  }

  void begin_pass(SegmentSlot slot) {
    if (segments_[slot].can_wipe) queues_[slot].pass = Pass{};
  }

  // For space that was freed unwiped, and that the block which wanted it may not have taken.
  void begin_pass_soon(SegmentSlot slot) {
    std::optional<uint64_t>& due_ms = queues_[slot].pass_due_ms;
    if (!due_ms) due_ms = segments_.now_ms() + kSoonMs;
  }

  bool is_wiping(SegmentSlot slot) const {
    const auto found = queues_.find(slot);
    return found != queues_.end() && found->second.pass;
  }

  void plan(uint64_t now_ms, CopyNumbers copies, std::vector<WipeOrder>& orders) {
    for (auto item = queues_.begin(); item != queues_.end();) {
      auto& [slot, queue] = *item;
      if (!queue.pass && queue.pass_due_ms && now_ms >= *queue.pass_due_ms) {
        queue.pass_due_ms.reset();
        begin_pass(slot);
      }
      if (queue.running.empty() && now_ms >= queue.retry_at_ms) {
        take_held(queue, now_ms);
        if (queue.pass) continue_pass(slot, queue, copies, now_ms);
        if (!queue.running.empty()) orders.push_back({slot, queue.running});
      }
      const bool is_idle =
          queue.running.empty() && queue.held.empty() && !queue.pass && !queue.pass_due_ms;
      item = is_idle ? queues_.erase(item) : std::next(item);
    }
  }

  void finish(SegmentSlot slot, bool is_wiped, uint64_t now_ms) {
    const auto found = queues_.find(slot);
    if (found == queues_.end()) return;
    Queue& queue = found->second;
    if (is_wiped) {
      segments_.free(slot, queue.running);
    } else {
      hold(slot, queue.running);
      queue.retry_at_ms = now_ms + kRetryMs;
    }
    queue.running.clear();
  }

  // Calls `visit(slot, extent)` for each extent that is held or being wiped.
  void for_each_extent(auto visit) const {
    for (const auto& [slot, queue] : queues_) {
      for (Extent extent : queue.held) visit(slot, extent);
      for (Extent extent : queue.abandoned) visit(slot, extent);
      for (Extent extent : queue.running) visit(slot, extent);
    }
  }

 private:
  static constexpr size_t kMaxOrderRanges = 1 << 14;
  static constexpr uint64_t kBatchesInSegment = 16;
  static constexpr uint64_t kRetryMs = 5000;
  static constexpr uint64_t kSoonMs = 60'000;

  enum class Step {
    kNew,
    kAwaitingEarlierWrites,  // They may still write the very bytes that are to go.
    kScanning,
    kAwaitingLaterWrites,  // They have taken gaps that the scan had not reached.
    kFinishing,
  };

  struct Pass {
    Step step = Step::kNew;
    uint64_t last_copy = 0;  // The writes that it awaits, and the end of the quarantine before it.
    uint32_t last_reservation = 0;
    uint64_t scans_at_ms = 0;
    uint64_t offset = 0;  // The free space before this has been ordered wiped.
  };

  struct Queue {
    std::deque<Extent> held;
    std::vector<Extent> abandoned;  // In quarantine, and then held.
    uint64_t abandoned_until_ms = 0;
    std::vector<Extent> running;
    std::optional<Pass> pass;
    std::optional<uint64_t> pass_due_ms;
    uint64_t retry_at_ms = 0;
  };

  static void take_held(Queue& queue, uint64_t now_ms) {
    if (now_ms >= queue.abandoned_until_ms) {
      queue.held.insert(queue.held.end(), queue.abandoned.begin(), queue.abandoned.end());
      queue.abandoned.clear();
    }
    const auto end = queue.held.begin() + std::min(queue.held.size(), kMaxOrderRanges);
    queue.running.assign(queue.held.begin(), end);
    queue.held.erase(queue.held.begin(), end);
  }

  // Takes a pass as far as it can go now. It ends when nothing at all is left to order.
  void continue_pass(SegmentSlot slot, Queue& queue, CopyNumbers copies, uint64_t now_ms) {
    Pass& pass = *queue.pass;
    const auto await_open_writes = [&](Step step) {
      pass.step = step;
      pass.last_copy = copies.last;
      pass.last_reservation = reservations_.last_number();
    };
    const auto have_writes_ended = [&] {
      return pass.last_copy < copies.oldest && !reservations_.is_open_up_to(pass.last_reservation);
    };
    if (pass.step == Step::kNew) {
      await_open_writes(Step::kAwaitingEarlierWrites);
      pass.scans_at_ms = segments_.quarantine_end_ms(slot);
    }
    if (pass.step == Step::kAwaitingEarlierWrites && now_ms >= pass.scans_at_ms &&
        have_writes_ended()) {
      pass.step = Step::kScanning;
    }
    if (pass.step == Step::kScanning && !scan(slot, queue))
      await_open_writes(Step::kAwaitingLaterWrites);
    if (pass.step == Step::kAwaitingLaterWrites && have_writes_ended())
      pass.step = Step::kFinishing;
    if (pass.step == Step::kFinishing && queue.running.empty() && queue.abandoned.empty()) {
      queue.pass.reset();
    }
  }

  // Adds the next gaps to the order. Returns whether there may be more.
  bool scan(SegmentSlot slot, Queue& queue) {
    const Allocator& allocator = segments_[slot].allocator;
    uint64_t left_bytes = segments_.footprint(allocator.capacity_bytes() / kBatchesInSegment + 1);
    while (left_bytes && queue.running.size() < kMaxOrderRanges) {
      std::optional<Extent> gap = allocator.first_gap_from(queue.pass->offset);
      if (!gap) return false;
      gap->size = std::min(gap->size, left_bytes);
      segments_.take(slot, *gap);
      queue.running.push_back(*gap);
      left_bytes -= gap->size;
      queue.pass->offset = gap->offset + gap->size;
    }
    return true;
  }

  SegmentSet& segments_;
  const Reservations& reservations_;
  std::map<SegmentSlot, Queue> queues_;
};

}  // namespace kvpool
