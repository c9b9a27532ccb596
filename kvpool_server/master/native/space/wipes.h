// Keeps freed space from being used again until its segment has overwritten it with zeros.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "kvpool_server/master/native/space/segment_set.h"

namespace kvpool {

// Ranges for one segment to overwrite.
struct WipeOrder {
  SegmentSlot slot;
  std::vector<Extent> ranges;
};

// The wipes of one tier. A segment has one order at a time.
//
// The place of a block that must be wiped is held from the moment that it is freed. A pass also
// wipes all of a segment's free space, a batch at a time, since earlier copies of a block lie there.
class Wipes {
 public:
  explicit Wipes(SegmentSet& segments) : segments_(segments) {}

  void remove_segment(SegmentSlot slot) { queues_.erase(slot); }

  // Takes allocated extents, and frees them once they are wiped.
  void hold(SegmentSlot slot, std::span<const Extent> extents) {
    std::deque<Extent>& held = queues_[slot].held;
    held.insert(held.end(), extents.begin(), extents.end());
  }

  // The pass starts once the copies up to this number have ended, and then the quarantine of that
  // moment. Until then, those may still write the very bytes that are to go.
  void begin_pass(SegmentSlot slot, uint64_t last_copy) {
    if (segments_[slot].can_wipe) queues_[slot].pass = Pass{last_copy, std::nullopt, 0};
  }

  bool is_wiping(SegmentSlot slot) const {
    const auto found = queues_.find(slot);
    return found != queues_.end() && found->second.pass;
  }

  // `oldest_copy` is the number of the oldest copy that is running or yet to come.
  void plan(uint64_t now_ms, uint64_t oldest_copy, std::vector<WipeOrder>& orders) {
    for (auto item = queues_.begin(); item != queues_.end();) {
      auto& [slot, queue] = *item;
      if (queue.running.empty() && now_ms >= queue.retry_at_ms) {
        take_held(queue);
        if (queue.pass && queue.pass->last_copy < oldest_copy) continue_pass(slot, queue, now_ms);
        if (!queue.running.empty()) orders.push_back({slot, queue.running});
      }
      const bool is_idle = queue.running.empty() && queue.held.empty() && !queue.pass;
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
      for (Extent extent : queue.running) visit(slot, extent);
    }
  }

 private:
  static constexpr size_t kMaxOrderRanges = 1 << 14;
  static constexpr uint64_t kBatchesInSegment = 16;
  static constexpr uint64_t kRetryMs = 5000;

  struct Pass {
    uint64_t last_copy;
    std::optional<uint64_t> starts_at_ms;
    uint64_t offset;  // The free space before this has been ordered wiped.
  };

  struct Queue {
    std::deque<Extent> held;
    std::vector<Extent> running;
    std::optional<Pass> pass;
    uint64_t retry_at_ms = 0;
  };

  static void take_held(Queue& queue) {
    const auto end = queue.held.begin() + std::min(queue.held.size(), kMaxOrderRanges);
    queue.running.assign(queue.held.begin(), end);
    queue.held.erase(queue.held.begin(), end);
  }

  // Adds the next gaps to the order. The pass ends when nothing at all is left to order.
  void continue_pass(SegmentSlot slot, Queue& queue, uint64_t now_ms) {
    Pass& pass = *queue.pass;
    if (!pass.starts_at_ms) pass.starts_at_ms = segments_.quarantine_end_ms(slot);
    if (now_ms < *pass.starts_at_ms) return;
    const Allocator& allocator = segments_[slot].allocator;
    uint64_t left_bytes = segments_.footprint(allocator.capacity_bytes() / kBatchesInSegment + 1);
    while (left_bytes && queue.running.size() < kMaxOrderRanges) {
      std::optional<Extent> gap = allocator.first_gap_from(pass.offset);
      if (!gap) break;
      gap->size = std::min(gap->size, left_bytes);
      segments_.take(slot, *gap);
      queue.running.push_back(*gap);
      left_bytes -= gap->size;
      pass.offset = gap->offset + gap->size;
    }
    if (queue.running.empty()) queue.pass.reset();
  }

  SegmentSet& segments_;
  std::map<SegmentSlot, Queue> queues_;
};

}  // namespace kvpool
