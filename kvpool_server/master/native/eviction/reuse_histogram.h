// Measures how soon keys are accessed again, by class and age.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "kvpool_server/master/native/eviction/evictor.h"
#include "kvpool_server/master/native/eviction/reuse_class.h"

namespace kvpool {

// Two counts for each class and each bin of ages: the reuses at that age, and the exposure, which
// is the total time that keys have spent at that age. Reuses over exposure is the reuse rate (the
// hazard rate of survival analysis). A key that never comes back adds only exposure, and so lowers
// the rate as it should.
//
// The bins are logarithmic. At scale 0, ages 0 to 7 have a bin each. Each later scale n has
// kBinsPerDoubling bins that are 2^n requests wide.
class ReuseHistogram {
 public:
  static constexpr int kBinsPerDoubling = 4;
  static constexpr int kScales = 22;
  static constexpr int kMaxBins = (kScales + 1) * kBinsPerDoubling;

  static int bin_of(uint32_t age) {
    const int scale = std::bit_width(age / (2 * kBinsPerDoubling));
    return scale * kBinsPerDoubling + (age >> scale);
  }

  // In requests.
  static float bin_width(int bin) { return 1u << std::max(0, bin / kBinsPerDoubling - 1); }

  // The number of bins that any key can have reached so far.
  int bin_count() const { return bin_count_; }

  float reuses(int reuse_class, int bin) const { return reuses_[bin][reuse_class]; }
  float exposure(int reuse_class, int bin) const { return exposure_[bin][reuse_class]; }

  // Some keys have just been given this stamp. They add exposure until they are reused.
  void add_idle(AccessStamp stamp, float weight, uint32_t now) {
    const uint32_t accessed_at = now - stamp.age(now);
    for (int scale = 0; scale < kScales; ++scale) {
      const uint32_t interval = accessed_at >> scale;
      // The shifts drop the top bits of the difference, since the clock wraps.
      const uint32_t intervals_ago = (((now >> scale) - interval) << scale) >> scale;
      if (intervals_ago < kIntervals) {
        idle_[scale][interval % kIntervals][stamp.reuse_class] += weight;
      }
    }
  }

  // Some keys that had this stamp have been accessed again.
  void add_reuse(AccessStamp stamp, float weight, uint32_t now) {
    add_idle(stamp, -weight, now);
    reuses_[bin_of(stamp.age(now))][stamp.reuse_class] += weight;
  }

  // Adds exposure and decays old counts. Call it once for each request.
  //
  // At scale n, idle keys are grouped by their last access, in intervals of 2^n requests. Every 2^n
  // requests, each interval's ages line up with one bin, and its keys are charged to that bin.
  void tick(uint32_t now) {
    for (int scale = 0; scale < kScales && now % (1u << scale) == 0; ++scale) {
      const uint32_t interval = now >> scale;
      const float width = 1u << scale;
      const float half_life = std::max(kHalfLifeRequests, kHalfLifeIntervals * width);
      const float decay = std::exp2(-width / half_life);
      for (int step = scale ? kBinsPerDoubling : 0; step < 2 * kBinsPerDoubling; ++step) {
        const int bin = scale * kBinsPerDoubling + step;
        const ByClass& idle = idle_[scale][(interval - step - 1) % kIntervals];
        for (int c = 0; c < ReuseClass::kCount; ++c) {
          exposure_[bin][c] = decay * exposure_[bin][c] + width * std::max(idle[c], kTiny);
          reuses_[bin][c] = decay * reuses_[bin][c] + kTiny;
        }
        if (interval > uint32_t(step)) bin_count_ = std::max(bin_count_, bin + 1);
      }
      idle_[scale][interval % kIntervals] = {};
    }
  }

 private:
  static constexpr int kIntervals = 4 * kBinsPerDoubling;  // The size of each scale's ring.
  // Old counts decay. Those of high ages do so more slowly, since they take longer to gather.
  static constexpr float kHalfLifeRequests = 4000;
  static constexpr float kHalfLifeIntervals = 64;
  static constexpr float kTiny = 1e-12f;  // Keeps decaying counts above denormals, which are slow.

  using ByClass = std::array<float, ReuseClass::kCount>;

  int bin_count_ = 0;
  ByClass idle_[kScales][kIntervals]{};  // The weight of the keys that have not been reused yet.
  ByClass reuses_[kMaxBins]{};
  ByClass exposure_[kMaxBins]{};
};

}  // namespace kvpool
