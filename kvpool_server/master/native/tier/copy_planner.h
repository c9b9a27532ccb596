// Plans the copies that nodes make: to disk, back to memory, towards readers, and off a node.
#pragma once

#include "kvpool_server/master/native/space/placement.h"

namespace kvpool {

enum class Purpose : uint8_t { kSave, kRestore, kSpread, kDrain };

// Blocks that one node is to copy from one segment. Both lists of ranges cover the same bytes.
struct Job {
  uint64_t number;
  uint16_t from, to;
  std::vector<Extent> source_ranges, target_ranges;
};

struct MoveTotals {
  std::array<uint64_t, 4> copied_bytes{};  // By Purpose.
  uint64_t failed_blocks = 0, unsaved_blocks = 0, memory_evictions = 0, disk_evictions = 0;
};

// A source is never pinned, so a slow copy cannot hold up a put. A copy counts only if its source
// is still in place when it ends, which shows that no other block was written over it meanwhile.
class CopyPlanner {
 public:
  static constexpr uint64_t kJobMs = 10'000;

  CopyPlanner(Tier& memory, Tier& disk, const Names& names)
      : memory_(memory), disk_(disk), names_(names) {}

  MoveTotals totals;
  std::map<uint16_t, uint16_t> neighbours;  // A node's disk by its memory, and the reverse.

  bool is_busy(uint16_t from) const {
    auto queue = queues_.lower_bound({from, {}});
    return queue != queues_.end() && queue->first.first == from;
  }

  // `towards` is the reader's node, if it has one.
  void wish(Purpose purpose, Tier& tier, EntryId home, uint16_t from,
            std::optional<uint16_t> towards = {}) {
    Entry& entry = tier.index[home];
    if (is_marked(purpose) && entry.is_queued) return;
    entry.is_queued |= is_marked(purpose);
    Queue& queue = queues_[{from, purpose}];
    queue.tier = &tier;
    queue.wishes.push_back({entry.write_id, home, towards});
    if (queue.wishes.size() > 2 * tier.space.segments[from].blocks + kJobBlocks)
      give_up(purpose, tier, queue.wishes.front()), queue.wishes.pop_front();
  }

  std::vector<Job> plan(uint64_t now_ms) {
    while (!running_.empty() && running_.begin()->second.end_ms <= now_ms)
      finish(running_.begin()->first, running_.begin()->second.to, false);
    std::vector<Job> jobs;
    size_t budget = 4 * kJobBlocks;
    memory_.vain_evictions = disk_.vain_evictions = 0;
    // It goes on where it left off, so that every queue has its turn.
    for (size_t turns = queues_.size(); turns-- && budget;) {
      auto next = queues_.upper_bound(last_served_);
      auto& [key, queue] = *(next == queues_.end() ? queues_.begin() : next);
      last_served_ = key;
      while (budget && queue.jobs < kJobsInFlight && !queue.wishes.empty())
        start(key, queue, now_ms, budget, jobs);
      if (!queue.jobs && queue.wishes.empty()) queues_.erase(last_served_);
    }
    return jobs;
  }

  bool can_plan() const {
    return std::ranges::any_of(queues_, [](const auto& pair) {
      return pair.second.wishes.empty() ? !pair.second.jobs : pair.second.jobs < kJobsInFlight;
    });
  }

  void finish(uint64_t number, uint16_t to, bool is_copied) {
    auto found = running_.find(number);
    if (found == running_.end() || found->second.to != to) return;
    const Running job = std::move(running_.extract(found).mapped());
    const auto [from, purpose] = job.queue;
    Queue& queue = queues_.at(job.queue);
    --queue.jobs;
    bool was_overtaken = false;
    for (const auto& [wish, place] : job.blocks) {
      Tier &source = *queue.tier, &target = *job.target;
      if (!is_copied) {
        target.space.quarantine(to, place.extents), ++totals.failed_blocks;
      } else if (!source_of(source, wish, from)) {
        target.space.free(to, place.extents), was_overtaken = true;
      } else {
        const Block block = source.describe(wish.home);
        if (target.settle(block, place, false)) totals.copied_bytes[int(purpose)] += block.size;
        else target.space.free(to, place.extents);
        if (purpose == Purpose::kDrain) let_drained_go(source, wish, from);
      }
      give_up(purpose, source, wish);
    }
    // When puts outrun the disk, the oldest wishes are for the very blocks that go next.
    if (std::deque<CopyRequest>& wishes = queue.wishes; was_overtaken && purpose == Purpose::kSave)
      for (size_t count = std::min(wishes.size() / 2, 64 * kJobBlocks); count--; wishes.pop_front())
        wishes.push_back(wishes.front());
  }

  // Before the node's slot can be used again.
  void forget(uint16_t node) {
    std::vector<std::pair<uint64_t, uint16_t>> ended;
    for (const auto& [number, job] : running_)
      if (job.to == node || job.queue.first == node) ended.emplace_back(number, job.to);
    for (auto [number, to] : ended) finish(number, to, false);
    for (Purpose purpose : {Purpose::kSave, Purpose::kRestore, Purpose::kSpread, Purpose::kDrain})
      if (auto queue = queues_.extract({node, purpose}))
        for (const CopyRequest& wish : queue.mapped().wishes) give_up(purpose, *queue.mapped().tier, wish);
    if (auto neighbour = neighbours.extract(node)) neighbours.erase(neighbour.mapped());
  }

  void for_each_target(const Tier& tier, auto visit) const {
    for (const auto& [number, job] : running_)
      for (const auto& [wish, place] : job.blocks)
        for (Extent extent : place.extents)
          if (job.target == &tier) visit(job.to, extent);
  }

  // For a node that stays after all.
  void stop_draining(uint16_t node) {
    if (auto queue = queues_.find({node, Purpose::kDrain}); queue != queues_.end())
      queue->second.wishes.clear();
  }

 private:
  static constexpr size_t kJobBlocks = 512, kJobsInFlight = 2, kPatience = 256;
  static constexpr uint64_t kJobBytes = 32 << 20;

  using QueueKey = std::pair<uint16_t, Purpose>;  // The source node first.

  struct CopyRequest {
    uint64_t write_id;
    EntryId home;
    std::optional<uint16_t> towards;
  };

  struct Queue {
    Tier* tier;
    std::deque<CopyRequest> wishes;
    size_t jobs = 0;
  };

  struct Running {
    QueueKey queue;
    Tier* target;
    uint16_t to;
    uint64_t end_ms;
    std::vector<std::pair<CopyRequest, Place>> blocks;
  };

  // These wishes come with every use, so an entry's is_queued keeps them from repeating.
  static bool is_marked(Purpose purpose) { return purpose <= Purpose::kRestore; }

  static bool is_current(Tier& tier, const CopyRequest& wish) {
    const Entry& entry = tier.index[wish.home];
    return entry.state == State::kStored && entry.write_id == wish.write_id;
  }

  EntryId source_of(Tier& tier, const CopyRequest& wish, uint16_t from) {
    if (!is_current(tier, wish) || !tier.is_hit(wish.home)) return kNone;
    return names_.is_retired(tier.index[wish.home].space) ? kNone : tier.place_on(wish.home, from);
  }

  void give_up(Purpose purpose, Tier& tier, const CopyRequest& wish) {
    if (!is_current(tier, wish)) totals.unsaved_blocks += purpose == Purpose::kSave;
    else if (is_marked(purpose)) tier.index[wish.home].is_queued = false;
  }

  bool is_in(Tier& tier, const Entry& entry) {
    return tier.is_hit(tier.index.find(entry.space, entry.key));
  }

  // True if the block has no need of its place on a draining node, which it then loses.
  bool let_drained_go(Tier& tier, const CopyRequest& wish, uint16_t from) {
    const EntryId place = source_of(tier, wish, from);
    if (!place || tier.space.segments[from].is_open) return true;
    auto is_safe_in = [&](Tier& other) {
      const EntryId id = other.index.find(tier.index[wish.home].space, tier.index[wish.home].key);
      auto is_staying = [&](EntryId at) { return other.segment_of(at).accepts(); };
      return other.is_hit(id) && std::ranges::any_of(other.places(id), is_staying);
    };
    const bool is_spare = is_safe_in(tier) || (tier.space.ranked({}).empty() && is_safe_in(memory_));
    if (is_spare) tier.lose(place);
    return is_spare;
  }

  void start(QueueKey key, Queue& queue, uint64_t now_ms, size_t& budget, std::vector<Job>& jobs) {
    const auto [from, purpose] = key;
    Tier& source = *queue.tier;
    std::map<uint16_t, size_t> by_target;  // Positions in `jobs`.
    // Places that wait for a copy cannot be evicted, so they must be a small share of a segment.
    bool is_full = false;
    for (uint64_t bytes = 0, count = 0; !is_full && budget && !queue.wishes.empty(); --budget) {
      const CopyRequest wish = queue.wishes.front();
      queue.wishes.pop_front();
      Place place;
      Tier* target = source.space.segments[from].up ? choose(key, source, wish, place) : nullptr;
      const EntryId at = source_of(source, wish, from);  // Making room may have evicted it.
      if (!target && at && (memory_.is_spent() || disk_.is_spent())) {
        queue.wishes.push_front(wish), budget = 0;
        return;
      }
      if (!target || !at) {
        if (target) target->space.free(place.node, place.extents);
        give_up(purpose, source, wish);
        continue;
      }
      if (by_target.try_emplace(place.node, jobs.size()).second) {
        jobs.push_back({++last_number_, from, place.node, {}, {}}), ++queue.jobs;
        running_[last_number_] = {key, target, place.node, now_ms + kJobMs, {}};
      }
      Job& job = jobs[by_target[place.node]];
      const uint32_t size = source.index[at].size;
      append(job.source_ranges, source.space.extents(at, source.index[at]), size);
      append(job.target_ranges, place.extents, size);
      const uint64_t capacity = target->space.segments[place.node].allocator.capacity();
      is_full = (bytes += size) >= std::min(kJobBytes, capacity / 16) || ++count == kJobBlocks;
      running_[job.number].blocks.emplace_back(wish, std::move(place));
    }
  }

  // The tier in which a place was allocated, or null if the block needs no copy or has no room.
  Tier* choose(QueueKey key, Tier& source, const CopyRequest& wish, Place& place) {
    const auto [from, purpose] = key;
    if (!source_of(source, wish, from)) return nullptr;
    const Entry& entry = source.index[wish.home];
    std::vector<uint16_t> preferred;
    if (wish.towards) preferred.push_back(*wish.towards);
    else if (neighbours.contains(from)) preferred.push_back(neighbours[from]);

    auto into = [&](Tier& target, Force force) -> Tier* {
      const EntryId prefix[] = {&target == &source ? source.hold(wish.home) : kNone};
      bool is_found;
      {
        Placement room(target, force, kPatience, preferred, prefix);
        is_found = room.prospect(entry.size) == Outcome::kGranted &&
                   (&target == &source || room.keep_cap(entry.space, entry.size)) &&
                   room.find(entry.size);
        (&target == &disk_ ? totals.disk_evictions : totals.memory_evictions) += room.evicted_blocks;
        place = std::move(room.place);
      }
      source.let_go(prefix[0]);
      return is_found ? &target : nullptr;
    };
    switch (purpose) {
      case Purpose::kSave:
        if (is_in(disk_, entry)) return nullptr;
        return into(disk_, Force::kGentle) ? &disk_ : into(disk_, Force::kUsual);
      case Purpose::kRestore:
        return is_in(memory_, entry) ? nullptr : into(memory_, Force::kSparing);
      case Purpose::kSpread:
        return source.place_on(wish.home, *wish.towards) ? nullptr : into(source, Force::kGentle);
      default:
        if (let_drained_go(source, wish, from)) return nullptr;
        if (&source == &disk_ && disk_.space.ranked({}).empty()) return into(memory_, Force::kNone);
        return into(source, Force::kInOrder);
    }
  }

  static void append(std::vector<Extent>& ranges, std::span<const Extent> extents, uint64_t size) {
    for (Extent extent : extents) {
      ranges.push_back({extent.offset, std::min(size, extent.size)});
      size -= ranges.back().size;
    }
  }

  Tier &memory_, &disk_;
  const Names& names_;
  std::map<QueueKey, Queue> queues_;
  std::map<uint64_t, Running> running_;  // The oldest first.
  QueueKey last_served_{};
  uint64_t last_number_ = 0;
};

}  // namespace kvpool
