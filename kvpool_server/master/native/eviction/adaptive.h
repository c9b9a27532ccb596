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
//   5. leaf_sampler.h samples the blocks that a segment may evict, and chooses the lowest.
#pragma once

#include <cmath>
#include <deque>

#include "kvpool_server/master/native/eviction/evictor.h"
#include "kvpool_server/master/native/eviction/leaf_sampler.h"

namespace kvpool {

// One predictor for the whole tier, and a sampler for each segment.
class AdaptiveEvictor final : public Evictor {
 public:
  AdaptiveEvictor(Index& index, const Leases& leases, const AccessTracker& accesses, uint64_t seed)
      : index_(index), leases_(leases), accesses_(accesses), seed_(seed) {}

  void add_segment(SegmentSlot slot) override {
    while (slot >= samplers_.size()) {
      samplers_.emplace_back(index_, leases_, predictor_, mix(seed_ + samplers_.size()));
    }
  }

  void observe(const Access& access) override {
    predictor_.observe(access, index_.size());
    if (access.now == now_) return;
    now_ = access.now;
    const float keys = access.keys.size();
    keys_per_request_ += (keys - keys_per_request_) / std::clamp(now_, 1u, kRequestsInMean);
  }

  AccessStamp stamp(KeyHash hash) override { return predictor_.stamp(hash); }
  float rank(AccessStamp stamp) const override { return predictor_.rank(stamp); }

  void touch(EntryId id) override {
    if (!index_[id].ref_count) add_or_update_leaf(id);
  }

  void on_referenced(EntryId id) override { remove(id); }
  void on_unreferenced(EntryId id) override { add_or_update_leaf(id); }
  void remove(EntryId id) override { sampler_of(id).remove(id); }

  EntryId victim(SegmentSlot slot) override { return samplers_[slot].lowest(now_); }

  // Its measure is the hit rate that the pool would have if all its blocks were like the victim.
  float cost(EntryId victim) override {
    const float hits_per_request = rank(sampler_of(victim).stamp_of(victim)) * index_.size();
    return std::sqrt(hits_per_request / keys_per_request_ + kSmallHitRate) / kUnit;
  }

 private:
  static constexpr uint32_t kRequestsInMean = 1000;
  // With these, one unit of cost is 1.5 points of hit rate among victims that will hardly be used
  // again, and 4.5 points among those of a pool that is far too small for its traffic.
  static constexpr float kUnit = 0.036f;
  static constexpr float kSmallHitRate = 0.03f;

  LeafSampler& sampler_of(EntryId id) { return samplers_[index_[id].slot]; }

  void add_or_update_leaf(EntryId id) {
    const Entry& entry = index_[id];
    sampler_of(id).add_or_update(id, stamp(accesses_.hash_of(entry.ns, entry.key)));
  }

  Index& index_;
  const Leases& leases_;
  const AccessTracker& accesses_;
  const uint64_t seed_;
  ReusePredictor predictor_;
  std::deque<LeafSampler> samplers_;  // By slot.
  uint32_t now_ = 0;
  float keys_per_request_ = 1;  // A moving average.
};

}  // namespace kvpool
