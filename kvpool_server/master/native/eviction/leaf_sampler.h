// Finds a low-ranked block among the leaves of one segment, for the adaptive policy.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <vector>

#include "kvpool_server/master/native/eviction/reuse_predictor.h"
#include "kvpool_server/master/native/index/index.h"
#include "kvpool_server/master/native/index/leases.h"

namespace kvpool {

// One segment's leaves, and a random sample of them in order of rank. A leaf is a stored block with
// no references. Ranks change with age and with what is learnt, so the leaves are not kept in
// order.
class LeafSampler {
 public:
  LeafSampler(Index& index, const Leases& leases, const ReusePredictor& predictor, uint64_t seed)
      : index_(index), leases_(leases), predictor_(predictor), random_state_(seed) {}

  AccessStamp stamp_of(EntryId leaf) const { return leaves_[index_[leaf].leaf_number - 1].stamp; }

  // A new leaf, such as the last victim's parent, also competes with the current sample.
  void add_or_update(EntryId id, AccessStamp stamp) {
    Entry& entry = index_[id];
    if (!entry.leaf_number) {
      leaves_.emplace_back();
      entry.leaf_number = leaves_.size();
    }
    const Leaf leaf{id, stamp};
    leaves_[entry.leaf_number - 1] = leaf;
    if (candidates_.size() >= 2 * kSampleSize) discard_sample();
    if (picks_left_) push_candidate(to_candidate(leaf));
  }

  // Does nothing if the block is not a leaf.
  void remove(EntryId id) {
    const uint32_t number = index_[id].leaf_number;
    if (!number) return;
    if (id == lowest_) count_pick(id);
    leaves_[number - 1] = leaves_.back();
    index_[leaves_.back().id].leaf_number = number;
    leaves_.pop_back();
    index_[id].leaf_number = 0;
  }

  // The lowest-ranked leaf of the sample, or kNoEntry if there are no leaves. `now` is the clock of
  // the stamps.
  EntryId lowest(uint32_t now) {
    // A sample's ranks go out of date, but slowly if there are many leaves, since those are old.
    if (now - sampled_at_ > leaves_.size() / kLeavesPerRequest) discard_sample();
    while (!leaves_.empty()) {
      if (!picks_left_ || candidates_.empty()) draw_sample(now);
      Candidate candidate = candidates_.front();
      if (!is_current(candidate)) {
        pop_candidate();
      } else if (!candidate.is_leased && leases_.is_leased(index_[candidate.id])) {
        pop_candidate();
        candidate.is_leased = true;  // It now comes after every candidate with no lease.
        push_candidate(candidate);
      } else {
        lowest_ = candidate.id;
        return lowest_;
      }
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

  // The entry may have been reused since it was ranked, for a block in another segment.
  bool is_current(const Candidate& candidate) const {
    const uint32_t number = index_[candidate.id].leaf_number;
    if (!number || number > leaves_.size()) return false;
    const Leaf& leaf = leaves_[number - 1];
    return leaf.id == candidate.id && leaf.stamp.accessed_at == candidate.accessed_at;
  }

  // A whole chain is one pick.
  void count_pick(EntryId id) {
    if (picks_left_ && id != last_victims_parent_) --picks_left_;
    last_victims_parent_ = index_[id].parent;
    lowest_ = kNoEntry;
  }

  Candidate to_candidate(Leaf leaf) const {
    return {false, predictor_.rank(leaf.stamp), leaf.id, leaf.stamp.accessed_at};
  }

  void push_candidate(Candidate candidate) {
    candidates_.push_back(candidate);
    std::ranges::push_heap(candidates_, std::greater());
  }

  void pop_candidate() {
    std::ranges::pop_heap(candidates_, std::greater());
    candidates_.pop_back();
  }

  void discard_sample() { picks_left_ = 0; }

  // Takes all the leaves if they are few. Otherwise it draws them at random, with replacement.
  void draw_sample(uint32_t now) {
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
    sampled_at_ = now;
  }

  uint64_t random_below(uint64_t end) {
    ++random_state_;
    return ((mix(random_state_) >> 32) * end) >> 32;
  }

  Index& index_;
  const Leases& leases_;
  const ReusePredictor& predictor_;
  std::deque<Leaf> leaves_;  // An entry's leaf_number is its position here, from 1. 0: not a leaf.
  std::vector<Candidate> candidates_;  // A min-heap of the sample and the leaves made since.
  size_t picks_left_ = 0;
  uint32_t sampled_at_ = 0;
  EntryId lowest_ = kNoEntry;  // What lowest() last returned.
  EntryId last_victims_parent_ = kNoEntry;
  uint64_t random_state_;
};

}  // namespace kvpool
