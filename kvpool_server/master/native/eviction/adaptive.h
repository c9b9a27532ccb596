// Evicts the block that can expect the fewest hits for the time it would be kept.
#pragma once

#include <deque>

#include "kvpool_server/master/native/eviction/forecast.h"

namespace kvpool {

// Ranks change with age and with what is learnt, so no order is kept. The policy lists the leaves,
// which are the stored blocks with no holds, and picks from a random sample of them.
class Adaptive final : public Eviction {
 public:
  Adaptive(Index& index, const Leases& leases, const Uses& uses, uint64_t seed)
      : index_(index), leases_(leases), uses_(uses), random_(seed) {}

  void observe(const Use& use) override {
    forecast_.observe(use, index_.size());
    // Ranks go out of date, but slowly where there are many leaves, since those are old.
    now_ = use.now;
    if (now_ - sampled_at_ > leaves_.size() / kLeavesPerRequest) picks_left_ = 0;
  }

  Mark mark(Print print) override { return forecast_.mark(print); }
  float rank(Mark mark) const override { return forecast_.rank(mark); }

  void touch(EntryId id) override {
    if (!index_[id].holds) let_go(id);
  }

  void hold(EntryId id) override { remove(id); }

  void let_go(EntryId id) override {
    Entry& entry = index_[id];
    if (!entry.leaf) leaves_.emplace_back(), entry.leaf = leaves_.size();
    leaves_[entry.leaf - 1] = {id, mark(uses_.print(entry.space, entry.key))};
    if (candidates_.size() >= 2 * kSample) picks_left_ = 0;
    if (picks_left_) push(candidate(leaves_[entry.leaf - 1]));
  }

  void remove(EntryId id) override {
    uint32_t place = index_[id].leaf;
    if (!place) return;
    leaves_[place - 1] = leaves_.back();
    index_[leaves_.back().id].leaf = place;
    leaves_.pop_back();
    index_[id].leaf = 0;
  }

  EntryId victim() override {
    while (!leaves_.empty()) {
      if (!picks_left_ || candidates_.empty()) sample();
      std::ranges::pop_heap(candidates_, std::greater());
      Candidate best = candidates_.back();
      candidates_.pop_back();
      const Entry& entry = index_[best.id];
      if (!entry.leaf || leaves_[entry.leaf - 1].mark.used_at != best.used_at) continue;
      if (!best.is_leased && leases_.covers(entry)) {
        push({true, best.rank, best.id, best.used_at});
        continue;
      }
      picks_left_ -= best.id != exposed_;  // A whole chain is one pick.
      exposed_ = entry.parent;
      return best.id;
    }
    return kNone;
  }

 private:
  static constexpr size_t kSample = 256, kPicks = 16;  // The most chains to take from a sample.
  static constexpr size_t kLeavesPerRequest = 1024;

  struct Leaf {
    EntryId id;
    Mark mark;
  };

  struct Candidate {
    bool is_leased;  // Found out only when it comes first, since reading an entry is slow.
    float rank;
    EntryId id;
    uint32_t used_at;  // Shows whether it has been used since.

    auto operator<=>(const Candidate&) const = default;
  };

  Candidate candidate(Leaf leaf) const {
    return {false, rank(leaf.mark), leaf.id, leaf.mark.used_at};
  }

  void push(Candidate candidate) {
    candidates_.push_back(candidate);
    std::ranges::push_heap(candidates_, std::greater());
  }

  void sample() {
    const uint64_t count = leaves_.size(), size = std::min<uint64_t>(count, kSample);
    std::array<Leaf, kSample> drawn;  // Apart from the ranking, so that the cache misses overlap.
    for (size_t i = 0; i < size; ++i)
      drawn[i] = leaves_[count <= kSample ? i : (mix(++random_) >> 32) * count >> 32];
    candidates_.clear();
    for (size_t i = 0; i < size; ++i) candidates_.push_back(candidate(drawn[i]));
    std::ranges::make_heap(candidates_, std::greater());
    picks_left_ = kPicks, sampled_at_ = now_;
  }

  Index& index_;
  const Leases& leases_;
  const Uses& uses_;
  Forecast forecast_;
  std::deque<Leaf> leaves_;  // An entry's `leaf` is its place here, counted from 1.
  std::vector<Candidate> candidates_;  // The sample and the leaves made since: a heap, lowest first.
  size_t picks_left_ = 0;
  uint32_t now_ = 0, sampled_at_ = 0;
  EntryId exposed_ = kNone;  // The last victim's parent.
  uint64_t random_;
};

}  // namespace kvpool
