// The adaptive eviction policy, which evicts the block with the lowest hit density.
//
// A block's hit density is the hits that it can expect, divided by the time for which it must be
// kept to get them. The measure is from LHD (Beckmann, Chen and Cidon, NSDI'18). The policy learns
// it from the traffic, in these steps:
//
//   1. access_tracker.h groups calls into requests. Time is counted in requests, and a block's age
//      is the number of requests since its last access.
//   2. reuse_predictor.h gives each accessed key a class (reuse_class.h), from features such as how
//      often it was accessed. access_history.h remembers the class, even after an eviction.
//   3. reuse_histogram.h counts, for each class and age, how many keys were accessed again, and how
//      much time keys spent at that age. Their ratio is the reuse rate.
//   4. hit_density.h smooths those rates, and turns them into a hit density for each class and age.
//   5. This file samples the blocks that may be evicted, and chooses the lowest.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include "kvpool_server/master/native/eviction/evictor.h"
#include "kvpool_server/master/native/eviction/reuse_predictor.h"
#include "kvpool_server/master/native/index/index.h"
#include "kvpool_server/master/native/index/leases.h"

namespace kvpool {

// Evicts the lowest-ranked of a random sample of leaves. A leaf is a stored block with no
// references. Ranks change with age and with what is learnt, so the leaves are not kept in order.
class AdaptiveEvictor final : public Evictor {
 public:
  AdaptiveEvictor(Index& index, const Leases& leases, const AccessTracker& accesses, uint64_t seed)
      : index_(index), leases_(leases), accesses_(accesses), random_state_(seed) {}

  void observe(const Access& access) override {
    predictor_.observe(access, index_.size());
    now_ = access.now;
    // A sample's ranks go out of date, but slowly if there are many leaves, since those are old.
    if (now_ - sampled_at_ > leaves_.size() / kLeavesPerRequest) discard_sample();
  }

  AccessStamp stamp(KeyHash hash) override { return predictor_.stamp(hash); }
  float rank(AccessStamp stamp) const override { return predictor_.rank(stamp); }

  void touch(EntryId id) override {
    if (!index_[id].ref_count) add_or_update_leaf(id);
  }

  void on_referenced(EntryId id) override { remove(id); }
  void on_unreferenced(EntryId id) override { add_or_update_leaf(id); }

  void remove(EntryId id) override {
    const uint32_t number = index_[id].leaf_number;
    if (!number) return;
    leaves_[number - 1] = leaves_.back();
    index_[leaves_.back().id].leaf_number = number;
    leaves_.pop_back();
    index_[id].leaf_number = 0;
  }

  EntryId victim() override {
    while (!leaves_.empty()) {
      if (!picks_left_ || candidates_.empty()) draw_sample();
      Candidate lowest = pop_candidate();
      const Entry& entry = index_[lowest.id];
      const bool is_current =
          entry.leaf_number &&
          leaves_[entry.leaf_number - 1].stamp.accessed_at == lowest.accessed_at;
      if (!is_current) continue;
      if (!lowest.is_leased && leases_.is_leased(entry)) {
        lowest.is_leased = true;  // It now comes after every candidate with no lease.
        push_candidate(lowest);
        continue;
      }
      if (lowest.id != last_victims_parent_) --picks_left_;  // A whole chain is one pick.
      last_victims_parent_ = entry.parent;
      return lowest.id;
    }
    return kNoEntry;
  }

 private:
  static constexpr size_t kSampleSize = 256;
  static constexpr size_t kPicksPerSample = 16;  // The most chains to evict from one sample.
  // A sample stays valid for one more request for each so many leaves.
  static constexpr size_t kLeavesPerRequest = 1024;

  struct Leaf {
    EntryId id;
    AccessStamp stamp;
  };

  // A leaf and its rank. Candidates compare by their fields in order, and the lowest is evicted.
  struct Candidate {
    bool is_leased;  // Checked only when it is the lowest, since reading an entry is slow.
    float rank;
    EntryId id;
    uint32_t accessed_at;  // Shows whether the block has been accessed since it was ranked.

    auto operator<=>(const Candidate&) const = default;
  };

  // A new leaf, such as the last victim's parent, also competes with the current sample.
  void add_or_update_leaf(EntryId id) {
    Entry& entry = index_[id];
    if (!entry.leaf_number) {
      leaves_.emplace_back();
      entry.leaf_number = leaves_.size();
    }
    const Leaf leaf{id, stamp(accesses_.hash_of(entry.ns, entry.key))};
    leaves_[entry.leaf_number - 1] = leaf;
    if (candidates_.size() >= 2 * kSampleSize) discard_sample();
    if (picks_left_) push_candidate(to_candidate(leaf));
  }

  Candidate to_candidate(Leaf leaf) const {
    return {false, rank(leaf.stamp), leaf.id, leaf.stamp.accessed_at};
  }

  void push_candidate(Candidate candidate) {
    candidates_.push_back(candidate);
    std::ranges::push_heap(candidates_, std::greater());
  }

  Candidate pop_candidate() {
    std::ranges::pop_heap(candidates_, std::greater());
    const Candidate lowest = candidates_.back();
    candidates_.pop_back();
    return lowest;
  }

  void discard_sample() { picks_left_ = 0; }

  // Takes all the leaves if they are few. Otherwise it draws them at random, with replacement.
  void draw_sample() {
    const uint64_t leaf_count = leaves_.size();
    const uint64_t size = std::min<uint64_t>(leaf_count, kSampleSize);
    // They are all read before any is ranked, so that the CPU cache misses overlap.
    std::array<Leaf, kSampleSize> drawn;
    for (size_t i = 0; i < size; ++i) {
      drawn[i] = leaves_[leaf_count <= kSampleSize ? i : random_below(leaf_count)];
    }
    candidates_.clear();
    for (size_t i = 0; i < size; ++i) candidates_.push_back(to_candidate(drawn[i]));
    std::ranges::make_heap(candidates_, std::greater());
    picks_left_ = kPicksPerSample;
    sampled_at_ = now_;
  }

  uint64_t random_below(uint64_t end) {
    ++random_state_;
    return ((mix(random_state_) >> 32) * end) >> 32;
  }

  Index& index_;
  const Leases& leases_;
  const AccessTracker& accesses_;
  ReusePredictor predictor_;
  std::deque<Leaf> leaves_;  // An entry's leaf_number is its position here, from 1. 0: not a leaf.
  std::vector<Candidate> candidates_;  // A min-heap of the sample and the leaves made since.
  size_t picks_left_ = 0;
  uint32_t now_ = 0;
  uint32_t sampled_at_ = 0;
  EntryId last_victims_parent_ = kNoEntry;
  uint64_t random_state_;
};

}  // namespace kvpool
