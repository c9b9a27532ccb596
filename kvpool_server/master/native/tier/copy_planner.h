// Plans the copies that segments make: between the tiers, to other hosts, and off a node.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "kvpool_server/master/native/tier/backups.h"
#include "kvpool_server/master/native/tier/copy_targets.h"
#include "kvpool_server/master/native/tier/retention.h"

namespace kvpool {

// Blocks that one segment is to fetch from another. Both lists of ranges cover the same bytes.
struct CopyOrder {
  uint64_t number;
  SegmentSlot source;
  SegmentSlot target;
  std::vector<Extent> source_ranges;
  std::vector<Extent> target_ranges;
};

struct CopyTotals {
  std::array<uint64_t, 5> copied_bytes{};  // By CopyPurpose.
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

  // The share of a tier that may be retained, which a copy must not exceed.
  double retain_share = 0.25;

  uint64_t last_number() const { return last_number_; }

  // The number of the oldest order that is running, or else of the next.
  uint64_t oldest_number() const {
    return running_.empty() ? last_number_ + 1 : running_.begin()->first;
  }

  const CopyTotals& totals() const { return totals_; }

  const CopyTargets& targets() const { return targets_; }
  CopyTargets& targets() { return targets_; }

  // Call it just before a block is discarded from memory.
  void on_discard(const Entry& entry) {
    if (entry.copy_state != CopyState::kNone) ++totals_.unsaved_blocks;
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
      if (tier.entry(id).copy_state != CopyState::kNone) return;
      tier.set_copy_state(id, CopyState::kQueued);
    }
    CopyQueue& queue = queue_of({source, purpose}, tier);
    queue.requests.push_back({tier.entry(id).write_id, id, reader});
    if (queue.requests.size() > 2 * tier.segments()[source].stored_blocks + kMaxOrderBlocks) {
      drop_request(purpose, tier, queue.requests.front());
      queue.requests.pop_front();
    }
  }

  // Queues a backup of each block up to this shared head that lacks one.
  void request_backups(EntryId head) {
    for (EntryId id : backups_.begin(head)) {
      request(CopyPurpose::kBackup, memory_, id, memory_.entry(id).slot);
    }
  }

  // Fails the orders that have timed out, and returns new ones. It does a bounded amount of work.
  std::vector<CopyOrder> plan(uint64_t now_ms) {
    while (!running_.empty() && running_.begin()->second.deadline_ms <= now_ms) {
      const auto& [number, oldest] = *running_.begin();
      finish(number, oldest.target, /*is_copied=*/false);
    }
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
        order.target_tier->wipes().quarantine(target, place.extents);
        ++totals_.failed_blocks;
      } else if (!source_place(source_tier, request, source)) {
        target_segments.free(target, place.extents);
        lost_a_source = true;
      } else {
        adopt_copy(purpose, source_tier.describe(request.id), *order.target_tier, place);
        if (purpose == CopyPurpose::kDrain) try_finish_drain(source_tier, request, source);
        if (purpose == CopyPurpose::kBackup) backups_.keep_a_spare(request.id);
        if (purpose == CopyPurpose::kSpread && should_move(request.id, target)) {
          memory_.swap_with_spare(request.id, target);
        }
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
        drop_request(key.purpose, *queue.tier, request);
      }
      item = queues_.erase(item);
    }
    targets_.remove_segment(slot);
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
  // Each order costs two messages. Spares and backups are of whole prefixes, which can be
  // gigabytes.
  static constexpr uint64_t kMaxReplicaOrderBytes = 128 << 20;
  static constexpr size_t kMaxRunningOrders = 2;  // For each queue.
  static constexpr size_t kRequestsPerPass = 4 * kMaxOrderBlocks;
  static constexpr size_t kMaxPostponedRequests = 64 * kMaxOrderBlocks;

  // One block to copy. The write id shows whether the entry still holds that block.
  struct CopyRequest {
    uint64_t write_id;
    EntryId id;
    std::optional<SegmentSlot> reader;
    bool follows_ancestors = false;  // Its queued ancestors have been moved ahead of it.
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
    EntryId last_copied = kNoEntry;  // The last block to get a target, and that target.
    SegmentSlot last_target = 0;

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

    void spend(size_t requests) { budget -= std::min(budget, requests); }
  };

  CopyQueue& queue_of(QueueKey key, Tier& tier) {
    CopyQueue& queue = queues_[key];
    queue.tier = &tier;
    return queue;
  }

  // These are requested at every access, so an entry's copy_state keeps them from repeating.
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

  // Ends a request, whether or not its block was copied.
  void end_request(CopyPurpose purpose, Tier& tier, const CopyRequest& request) {
    if (purpose == CopyPurpose::kBackup) backups_.end(request.write_id);
    if (is_between_tiers(purpose) && is_still_stored(tier, request)) {
      tier.set_copy_state(request.id, CopyState::kNone);
    }
  }

  // Ends a request that is still queued.
  void drop_request(CopyPurpose purpose, Tier& tier, const CopyRequest& request) {
    if (!is_repeat(purpose, tier, request)) end_request(purpose, tier, request);
  }

  // Whether another request for the block has been handled, since that one was moved ahead.
  static bool is_repeat(CopyPurpose purpose, const Tier& tier, const CopyRequest& request) {
    return is_between_tiers(purpose) && tier.entry(request.id).copy_state != CopyState::kQueued;
  }

  // Puts the ancestors of a queue's first block ahead of it, if they too wait for the disk. A block
  // on disk is useless without them. Returns how many it moved.
  size_t put_ancestors_first(CopyQueue& queue) {
    CopyRequest& request = queue.requests.front();
    if (request.follows_ancestors || !is_still_stored(memory_, request)) return 0;
    request.follows_ancestors = true;
    size_t count = 0;
    EntryId id = memory_.entry(request.id).parent;
    for (; memory_.entry(id).copy_state == CopyState::kQueued; id = memory_.entry(id).parent) {
      const Entry& entry = memory_.entry(id);
      queue_of({entry.slot, CopyPurpose::kToDisk}, memory_)
          .requests.push_front({entry.write_id, id, std::nullopt, true});
      ++count;
    }
    return count;
  }

  // Whether a block's new spare should become its primary place. The old place may then be evicted
  // at any time. So the target must be staying, and must not share its host with the backup.
  bool should_move(EntryId id, SegmentSlot target) const {
    return memory_.is_only_user(id, target) && memory_.segments()[target].accepts_blocks() &&
           !backups_.is_lost_with(id, target);
  }

  void adopt_copy(CopyPurpose purpose, BlockDescription block, Tier& tier, const Place& place) {
    // A cap does not count the copies that are running, so others may have taken this one's room.
    if (!tier.is_hit(block.ns, block.key) && !make_room_under_cap(block, tier)) {
      return tier.segments().free(place.slot, place.extents);
    }
    if (tier.labels().is_retained(block.label)) {
      block.label =
          Retention(tier, retain_share, tier.segments().live_bytes()).label_of_copy(block);
    }
    const bool is_adopted = tier.adopt(block, place, /*is_recovered=*/false);
    if (is_adopted) {
      totals_.copied_bytes[int(purpose)] += block.size;
    } else {
      tier.segments().free(place.slot, place.extents);
    }
  }

  bool make_room_under_cap(const BlockDescription& block, Tier& tier) {
    if (tier.caps().has_room_for(block.ns, tier.segments().footprint(block.size))) return true;
    Placement placement(tier, {});
    const bool has_room = placement.make_room_under_cap(block.ns, block.size);
    (tier.is_disk() ? totals_.disk_evictions : totals_.memory_evictions) +=
        placement.evicted_blocks();
    return has_room;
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
    const bool is_replica =
        key.purpose == CopyPurpose::kSpread || key.purpose == CopyPurpose::kBackup;
    const uint64_t max_bytes = is_replica ? kMaxReplicaOrderBytes : kMaxOrderBytes;
    uint64_t batch_bytes = 0;
    size_t batch_blocks = 0;
    while (pass.budget > 0 && !queue.requests.empty()) {
      if (key.purpose == CopyPurpose::kToDisk) pass.spend(put_ancestors_first(queue) / 8);
      const CopyRequest request = queue.requests.front();
      TargetSearch search = find_target(key, queue, request);
      pass.spend(1 + (search.memory_evictions + search.disk_evictions) / 8);
      std::optional<CopyTarget>& target = search.target;
      // It is found only now, since making room may have evicted it.
      const EntryId place = source_place(tier, request, key.source);
      if (search.is_cut_short && place) {
        pass.budget = 0;  // The next pass tries this request again.
        return;
      }
      queue.requests.pop_front();
      if (!target || !place) {
        if (target) target->tier->segments().free(target->place.slot, target->place.extents);
        drop_request(key.purpose, tier, request);
        continue;
      }

      const SegmentSlot slot = target->place.slot;
      queue.last_copied = request.id;
      queue.last_target = slot;
      if (is_between_tiers(key.purpose)) tier.set_copy_state(request.id, CopyState::kRunning);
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
      if (batch_bytes >= std::min(max_bytes, capacity_bytes / 16)) return;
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

  // Allocates a place for the copy, unless the block needs none or cannot be read.
  TargetSearch find_target(QueueKey key, CopyQueue& queue, const CopyRequest& request) {
    Tier& tier = *queue.tier;
    if (!tier.segments()[key.source].is_up || !source_place(tier, request, key.source)) return {};
    if (is_repeat(key.purpose, tier, request)) return {};
    if (key.purpose == CopyPurpose::kDrain && try_finish_drain(tier, request, key.source))
      return {};
    BlockToCopy block{key.purpose, tier, request.id, key.source, request.reader, std::nullopt};
    if (queue.last_copied && queue.last_copied == tier.entry(request.id).parent) {
      block.parents_target = queue.last_target;
    }
    TargetSearch search = targets_.find(block);
    totals_.memory_evictions += search.memory_evictions;
    totals_.disk_evictions += search.disk_evictions;
    return search;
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
  CopyTargets targets_{memory_, disk_};
  Backups backups_{memory_};
  std::map<QueueKey, CopyQueue> queues_;
  std::map<uint64_t, RunningOrder> running_;  // By number, so the oldest is first.
  QueueKey last_served_{};
  uint64_t last_number_ = 0;
  CopyTotals totals_;
};

}  // namespace kvpool
