// Plans the copies that segments make: to disk, back to memory, towards readers, and off a node.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "kvpool_server/master/native/tier/placement.h"

namespace kvpool {

enum class CopyPurpose : uint8_t {
  kToDisk,     // From memory to disk.
  kRestore,  // From disk to memory, after a read.
  kSpread,   // A replica of a hot block, on its reader's host.
  kDrain,    // Off a segment that is being drained.
};

// Blocks that one segment is to fetch from another. Both lists of ranges cover the same bytes.
struct CopyOrder {
  uint64_t number;
  SegmentSlot source;
  SegmentSlot target;
  std::vector<Extent> source_ranges;
  std::vector<Extent> target_ranges;
};

struct CopyTotals {
  std::array<uint64_t, 4> copied_bytes{};  // By CopyPurpose.
  uint64_t failed_blocks = 0;
  uint64_t unsaved_blocks = 0;    // Left memory before their copy to disk was made.
  uint64_t memory_evictions = 0;  // To make room for copies.
  uint64_t disk_evictions = 0;
};

// Turns requests to copy single blocks into batched orders. request() queues a block, plan()
// allocates target places and returns the orders, and finish() adds the copies to their tier.
//
// A source block can be evicted during its copy, so a slow copy cannot hold up a put. A copy counts
// only if its source is still in place when it ends, which shows that no other block was written
// over the source meanwhile.
class CopyPlanner {
 public:
  // An order that is not finished within `timeout_ms` fails.
  CopyPlanner(Tier& memory, Tier& disk, const NamespaceRegistry& namespaces, uint64_t timeout_ms)
      : memory_(memory), disk_(disk), namespaces_(namespaces), timeout_ms_(timeout_ms) {}

  const CopyTotals& totals() const { return totals_; }

  // Records that two segments are one node's memory and disk. Each is the other's preferred target.
  void pair_segments(SegmentSlot one, SegmentSlot other) {
    siblings_[one] = other;
    siblings_[other] = one;
  }

  // The same node's other segment.
  std::optional<SegmentSlot> sibling_of(SegmentSlot slot) const {
    const auto found = siblings_.find(slot);
    if (found == siblings_.end()) return std::nullopt;
    return found->second;
  }

  // Whether copies from this segment are queued or running.
  bool is_copying_from(SegmentSlot source) const {
    const auto queue = queues_.lower_bound({source, {}});
    return queue != queues_.end() && queue->first.source == source;
  }

  // Whether plan() has anything to do: an order to start, or an idle queue to erase.
  bool can_plan() const {
    return std::ranges::any_of(queues_, [](const auto& item) {
      const CopyQueue& queue = item.second;
      return queue.is_idle() || queue.can_start_order();
    });
  }

  // Queues a copy of a block from its place in `source`. `reader` is a segment on the reader's
  // host, if that host has one. A queue that is too long drops its oldest request.
  void request(CopyPurpose purpose, Tier& tier, EntryId id, SegmentSlot source,
               std::optional<SegmentSlot> reader = std::nullopt) {
    if (is_between_tiers(purpose)) {
      if (tier.entry(id).is_copy_queued) return;
      tier.set_copy_queued(id, true);
    }
    CopyQueue& queue = queues_[{source, purpose}];
    queue.tier = &tier;
    queue.requests.push_back({tier.entry(id).write_id, id, reader});
    if (queue.requests.size() > 2 * tier.segments()[source].stored_blocks + kMaxOrderBlocks) {
      end_request(purpose, tier, queue.requests.front());
      queue.requests.pop_front();
    }
  }

  // Fails the orders that have timed out, and returns new ones. It does a bounded amount of work.
  std::vector<CopyOrder> plan(uint64_t now_ms) {
    while (!running_.empty() && running_.begin()->second.deadline_ms <= now_ms) {
      const auto& [number, oldest] = *running_.begin();
      finish(number, oldest.target, /*is_copied=*/false);
    }
    memory_.reset_futile_evictions();
    disk_.reset_futile_evictions();
    PlanningPass pass{now_ms, kRequestsPerPass, {}};
    // It goes round from where the last pass stopped, so that every queue has its turn.
    for (size_t turns = queues_.size(); turns > 0 && pass.budget > 0; --turns) {
      auto next = queues_.upper_bound(last_served_);
      if (next == queues_.end()) next = queues_.begin();
      auto& [key, queue] = *next;
      last_served_ = key;
      while (pass.budget > 0 && queue.can_start_order()) start_orders(key, queue, pass);
      if (queue.is_idle()) queues_.erase(next);
    }
    return std::move(pass.orders);
  }

  // Ends an order. It ignores one that has ended already, or that was not sent to `target`.
  void finish(uint64_t number, SegmentSlot target, bool is_copied) {
    const auto found = running_.find(number);
    if (found == running_.end() || found->second.target != target) return;
    const RunningOrder order = std::move(found->second);
    running_.erase(found);
    const auto [source, purpose] = order.queue_key;
    CopyQueue& queue = queues_.at(order.queue_key);
    --queue.running_orders;
    Tier& source_tier = *queue.tier;
    SegmentSet& target_segments = order.target_tier->segments();
    bool lost_a_source = false;
    for (const auto& [request, place] : order.blocks) {
      if (!is_copied) {
        target_segments.quarantine(target, place.extents);
        ++totals_.failed_blocks;
      } else if (!source_place(source_tier, request, source)) {
        target_segments.free(target, place.extents);
        lost_a_source = true;
      } else {
        adopt_copy(purpose, source_tier.describe(request.id), *order.target_tier, place);
        if (purpose == CopyPurpose::kDrain) try_finish_drain(source_tier, request, source);
      }
      end_request(purpose, source_tier, request);
    }
    if (lost_a_source && purpose == CopyPurpose::kToDisk) postpone_oldest(queue.requests);
  }

  // Ends every copy from or to a segment. Call it before the slot can be used again.
  void remove_segment(SegmentSlot slot) {
    std::vector<std::pair<uint64_t, SegmentSlot>> ended;
    for (const auto& [number, order] : running_) {
      if (order.target == slot || order.queue_key.source == slot) {
        ended.emplace_back(number, order.target);
      }
    }
    for (const auto& [number, target] : ended) finish(number, target, /*is_copied=*/false);
    auto item = queues_.lower_bound({slot, {}});
    while (item != queues_.end() && item->first.source == slot) {
      const auto& [key, queue] = *item;
      for (const CopyRequest& request : queue.requests) {
        end_request(key.purpose, *queue.tier, request);
      }
      item = queues_.erase(item);
    }
    if (const std::optional<SegmentSlot> sibling = sibling_of(slot)) {
      siblings_.erase(slot);
      siblings_.erase(*sibling);
    }
  }

  // Drops the queued copies off a segment whose drain was called off.
  void cancel_drain(SegmentSlot slot) {
    const auto queue = queues_.find({slot, CopyPurpose::kDrain});
    if (queue != queues_.end()) queue->second.requests.clear();
  }

  // Calls `visit(slot, extent)` for each extent of a tier that a running copy is to fill.
  void for_each_target_extent(const Tier& tier, auto visit) const {
    for (const auto& [number, order] : running_) {
      if (order.target_tier != &tier) continue;
      for (const auto& [request, place] : order.blocks) {
        for (Extent extent : place.extents) visit(order.target, extent);
      }
    }
  }

 private:
  static constexpr size_t kMaxOrderBlocks = 512;
  static constexpr uint64_t kMaxOrderBytes = 32 << 20;
  static constexpr size_t kMaxRunningOrders = 2;  // For each queue.
  static constexpr size_t kRequestsPerPass = 4 * kMaxOrderBlocks;
  static constexpr size_t kMaxPostponedRequests = 64 * kMaxOrderBlocks;
  static constexpr size_t kMaxSkippedVictims = 256;

  // One block to copy. The write id shows whether the entry still holds that block.
  struct CopyRequest {
    uint64_t write_id;
    EntryId id;
    std::optional<SegmentSlot> reader;
  };

  struct QueueKey {
    SegmentSlot source;
    CopyPurpose purpose;

    auto operator<=>(const QueueKey&) const = default;
  };

  struct CopyQueue {
    Tier* tier;  // The source's.
    std::deque<CopyRequest> requests;
    size_t running_orders = 0;

    bool is_idle() const { return requests.empty() && running_orders == 0; }
    bool can_start_order() const { return !requests.empty() && running_orders < kMaxRunningOrders; }
  };

  struct RunningOrder {
    QueueKey queue_key;
    Tier* target_tier;
    SegmentSlot target;
    uint64_t deadline_ms;
    std::vector<std::pair<CopyRequest, Place>> blocks;  // Each with its target place.
  };

  // The state of one call to plan().
  struct PlanningPass {
    uint64_t now_ms;
    size_t budget;  // How many more requests it may handle.
    std::vector<CopyOrder> orders;
  };

  // A place that was allocated for a copy.
  struct CopyTarget {
    Tier* tier;
    Place place;
  };

  // These are requested at every access, so an entry's is_copy_queued keeps them from repeating.
  static bool is_between_tiers(CopyPurpose purpose) {
    return purpose == CopyPurpose::kToDisk || purpose == CopyPurpose::kRestore;
  }

  static bool is_still_stored(const Tier& tier, const CopyRequest& request) {
    const Entry& entry = tier.entry(request.id);
    return entry.state == EntryState::kStored && entry.write_id == request.write_id;
  }

  // The place to copy from, or kNoEntry if the block is no longer a hit or has left that segment.
  EntryId source_place(const Tier& tier, const CopyRequest& request, SegmentSlot source) const {
    if (!is_still_stored(tier, request) || !tier.is_hit(request.id)) return kNoEntry;
    if (namespaces_.is_retired(tier.entry(request.id).ns)) return kNoEntry;
    return tier.place_in(request.id, source);
  }

  // Every request ends here, whether or not its block was copied.
  void end_request(CopyPurpose purpose, Tier& tier, const CopyRequest& request) {
    if (!is_still_stored(tier, request)) {
      if (purpose == CopyPurpose::kToDisk) ++totals_.unsaved_blocks;
    } else if (is_between_tiers(purpose)) {
      tier.set_copy_queued(request.id, false);
    }
  }

  void adopt_copy(CopyPurpose purpose, const BlockDescription& block, Tier& tier,
                  const Place& place) {
    const bool is_adopted = tier.adopt(block, place, /*is_recovered=*/false);
    if (is_adopted) {
      totals_.copied_bytes[int(purpose)] += block.size;
    } else {
      tier.segments().free(place.slot, place.extents);
    }
  }

  // Moves the older half of the requests to the back. When puts outrun the disk, the oldest
  // requests are for the very blocks that are evicted next, so their copies would be wasted.
  static void postpone_oldest(std::deque<CopyRequest>& requests) {
    const size_t count = std::min(requests.size() / 2, kMaxPostponedRequests);
    for (size_t i = 0; i < count; ++i) {
      requests.push_back(requests.front());
      requests.pop_front();
    }
  }

  // Removes a block's place in a draining segment, if the block has another in a segment that
  // stays. Returns false if the block still has to be copied.
  bool try_finish_drain(Tier& tier, const CopyRequest& request, SegmentSlot source) {
    const EntryId place = source_place(tier, request, source);
    if (!place || tier.segments()[source].is_open) return true;
    const Entry& entry = tier.entry(request.id);
    const auto is_safe_in = [&](const Tier& other) {
      const EntryId id = other.index().find(entry.ns, entry.key);
      const auto is_staying = [&](EntryId at) { return other.segment_of(at).accepts_blocks(); };
      return other.is_hit(id) && std::ranges::any_of(other.places(id), is_staying);
    };
    const bool is_safe =
        is_safe_in(tier) || (!tier.segments().any_accepts_blocks() && is_safe_in(memory_));
    if (is_safe) tier.remove_place(place);
    return is_safe;
  }

  // Takes one batch of requests from a queue, and adds an order for each target that they get.
  void start_orders(QueueKey key, CopyQueue& queue, PlanningPass& pass) {
    Tier& tier = *queue.tier;
    std::map<SegmentSlot, size_t> order_by_target;  // Positions in pass.orders.
    uint64_t batch_bytes = 0;
    size_t batch_blocks = 0;
    while (pass.budget > 0 && !queue.requests.empty()) {
      const CopyRequest request = queue.requests.front();
      std::optional<CopyTarget> target = choose_target(key, tier, request);
      // It is found only now, since making room may have evicted it.
      const EntryId place = source_place(tier, request, key.source);
      if (!target && place && (memory_.is_over_futile_limit() || disk_.is_over_futile_limit())) {
        pass.budget = 0;  // The next pass tries this request again.
        return;
      }
      queue.requests.pop_front();
      --pass.budget;
      if (!target || !place) {
        if (target) target->tier->segments().free(target->place.slot, target->place.extents);
        end_request(key.purpose, tier, request);
        continue;
      }

      const SegmentSlot slot = target->place.slot;
      if (!order_by_target.contains(slot)) {
        order_by_target[slot] = pass.orders.size();
        add_order(key, queue, *target, pass);
      }
      CopyOrder& order = pass.orders[order_by_target[slot]];
      const uint32_t size = tier.entry(place).size;
      append_ranges(order.source_ranges, tier.extents(place), size);
      append_ranges(order.target_ranges, target->place.extents, size);
      running_[order.number].blocks.emplace_back(request, std::move(target->place));

      // Places that wait for a copy cannot be evicted, so they must be a small share of a segment.
      const uint64_t capacity_bytes = target->tier->segments()[slot].allocator.capacity_bytes();
      batch_bytes += size;
      ++batch_blocks;
      if (batch_bytes >= std::min(kMaxOrderBytes, capacity_bytes / 16)) return;
      if (batch_blocks == kMaxOrderBlocks) return;
    }
  }

  // Starts an order that has no blocks yet.
  void add_order(QueueKey key, CopyQueue& queue, const CopyTarget& target, PlanningPass& pass) {
    ++last_number_;
    ++queue.running_orders;
    pass.orders.push_back({last_number_, key.source, target.place.slot, {}, {}});
    running_[last_number_] = {key, target.tier, target.place.slot, pass.now_ms + timeout_ms_, {}};
  }

  // Allocates a place for the copy. Returns nothing if the block needs no copy, cannot be read, or
  // finds no room.
  std::optional<CopyTarget> choose_target(QueueKey key, Tier& tier, const CopyRequest& request) {
    if (!tier.segments()[key.source].is_up) return std::nullopt;
    if (!source_place(tier, request, key.source)) return std::nullopt;
    const Entry& entry = tier.entry(request.id);
    const std::optional<SegmentSlot> preferred =
        request.reader ? request.reader : sibling_of(key.source);
    const auto allocate_in = [&](Tier& target_tier, EvictionMode mode) {
      return allocate_target(tier, request.id, target_tier, mode, preferred);
    };
    switch (key.purpose) {
      case CopyPurpose::kToDisk: {
        if (disk_.is_hit(entry.ns, entry.key)) return std::nullopt;
        std::optional<CopyTarget> on_own_disk = allocate_in(disk_, EvictionMode::kPreferredOnly);
        if (on_own_disk) return on_own_disk;
        return allocate_in(disk_, EvictionMode::kNormal);
      }
      case CopyPurpose::kRestore:
        if (memory_.is_hit(entry.ns, entry.key)) return std::nullopt;
        return allocate_in(memory_, EvictionMode::kUnleasedOnly);
      case CopyPurpose::kSpread:
        if (tier.place_in(request.id, *request.reader)) return std::nullopt;
        return allocate_in(tier, EvictionMode::kPreferredOnly);
      case CopyPurpose::kDrain: {
        const bool is_drained = try_finish_drain(tier, request, key.source);
        if (is_drained) return std::nullopt;
        const bool is_last_disk = &tier == &disk_ && !disk_.segments().any_accepts_blocks();
        if (is_last_disk) return allocate_in(memory_, EvictionMode::kFreeSpaceOnly);
        return allocate_in(tier, EvictionMode::kStrictOrder);
      }
    }
    return std::nullopt;
  }

  std::optional<CopyTarget> allocate_target(Tier& source_tier, EntryId id, Tier& target_tier,
                                            EvictionMode mode,
                                            std::optional<SegmentSlot> preferred) {
    const Entry& entry = source_tier.entry(id);
    // Within one tier the copy is a replica, which no cap counts and which must not evict its
    // block.
    const bool is_replica = &target_tier == &source_tier;
    const EntryId referenced[] = {is_replica ? id : kNoEntry};
    const SegmentSlots preferred_slots = preferred ? SegmentSlots(&*preferred, 1) : SegmentSlots();
    std::optional<CopyTarget> target;
    source_tier.add_ref(referenced[0]);
    {
      Placement placement(target_tier, mode, kMaxSkippedVictims, preferred_slots, referenced);
      bool has_room = placement.check_fit(entry.size) == Outcome::kGranted;
      if (has_room && !is_replica) has_room = placement.make_room_under_cap(entry.ns, entry.size);
      if (has_room) has_room = placement.allocate(entry.size);
      if (has_room) target = CopyTarget{&target_tier, placement.place()};
      uint64_t& evictions =
          &target_tier == &disk_ ? totals_.disk_evictions : totals_.memory_evictions;
      evictions += placement.evicted_blocks();
    }
    source_tier.release_ref(referenced[0]);
    return target;
  }

  // Appends the first `size` bytes of the extents, which leaves out the padding at their end.
  static void append_ranges(std::vector<Extent>& ranges, std::span<const Extent> extents,
                            uint64_t size) {
    for (Extent extent : extents) {
      ranges.push_back({extent.offset, std::min(size, extent.size)});
      size -= ranges.back().size;
    }
  }

  Tier& memory_;
  Tier& disk_;
  const NamespaceRegistry& namespaces_;
  const uint64_t timeout_ms_;
  std::map<SegmentSlot, SegmentSlot> siblings_;  // A node's disk by its memory, and the reverse.
  std::map<QueueKey, CopyQueue> queues_;
  std::map<uint64_t, RunningOrder> running_;  // By number, so the oldest is first.
  QueueKey last_served_{};
  uint64_t last_number_ = 0;
  CopyTotals totals_;
};

}  // namespace kvpool
