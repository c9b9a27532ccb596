// Computes hit density: the hits that a block can expect for each request that it is kept.
// The measure is from LHD (Beckmann, Chen and Cidon, NSDI'18).
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "kvpool_server/master/native/eviction/reuse_histogram.h"

namespace kvpool {

// A table of hit densities by class and age, which is computed from a ReuseHistogram.
class HitDensity {
 public:
  float of(AccessStamp stamp, uint32_t now) const {
    return densities_[stamp.reuse_class][ReuseHistogram::bin_of(stamp.age(now))];
  }

  // Recomputes the table. Most classes are too rare to be measured alone. So a class's reuse rate
  // starts as that of all blocks, is corrected for each feature in turn, and only then is corrected
  // for the class itself.
  void update(const ReuseHistogram& histogram) {
    bin_count_ = histogram.bin_count();
    start_from_overall_rates(histogram);
    for (int feature = 0; feature < ReuseClass::kFeatureCount; ++feature) {
      correct_for_feature(feature, histogram);
    }
    for (int c = 0; c < ReuseClass::kCount; ++c) {
      ReuseCounts counts;
      add_counts(counts, histogram, c);
      multiply(rates_[c], correction(counts, kClassPriorReuses));
      compute_densities(densities_[c], rates_[c]);
    }
  }

 private:
  using ByAge = std::array<float, ReuseHistogram::kMaxBins>;

  // The weight of the prior: how many reuses it takes to move a rate half way to what they show.
  static constexpr float kFeaturePriorReuses = 4;
  static constexpr float kClassPriorReuses = 16;
  static constexpr float kNeighbourWeight = 0.5f;  // Of the next bin's counts, when smoothing.

  // The reuses that some classes had, and those that their current rates predict.
  struct ReuseCounts {
    ByAge observed{};
    ByAge expected{};
  };

  // The expected result of keeping a block through some consecutive bins.
  struct AgeRange {
    float hits;
    float time;
    float survival;  // The chance that it reaches the range's end without a reuse.
  };

  void start_from_overall_rates(const ReuseHistogram& histogram) {
    for (int bin = 0; bin < bin_count_; ++bin) {
      float reuses = 0;
      float exposure = 0;
      for (int c = 0; c < ReuseClass::kCount; ++c) {
        reuses += histogram.reuses(c, bin);
        exposure += histogram.exposure(c, bin);
      }
      // The added terms keep it from being 0 or 0/0.
      const float rate = (reuses + 0.01f) / (exposure + ReuseHistogram::bin_width(bin));
      for (ByAge& rates : rates_) rates[bin] = rate;
    }
  }

  // Pools the classes that share a level of this feature, and corrects their rates together.
  void correct_for_feature(int feature, const ReuseHistogram& histogram) {
    const auto level_of = [&](int c) { return ReuseClass::from_number(c).levels[feature]; };
    ReuseCounts counts[ReuseClass::kMaxLevelCount];
    for (int c = 0; c < ReuseClass::kCount; ++c) add_counts(counts[level_of(c)], histogram, c);
    ByAge factors[ReuseClass::kMaxLevelCount];
    for (int level = 0; level < ReuseClass::kLevelCounts[feature]; ++level) {
      factors[level] = correction(counts[level], kFeaturePriorReuses);
    }
    for (int c = 0; c < ReuseClass::kCount; ++c) multiply(rates_[c], factors[level_of(c)]);
  }

  void add_counts(ReuseCounts& counts, const ReuseHistogram& histogram, int reuse_class) const {
    for (int bin = 0; bin < bin_count_; ++bin) {
      counts.observed[bin] += histogram.reuses(reuse_class, bin);
      counts.expected[bin] += histogram.exposure(reuse_class, bin) * rates_[reuse_class][bin];
    }
  }

  void multiply(ByAge& rates, const ByAge& factors) const {
    for (int bin = 0; bin < bin_count_; ++bin) rates[bin] *= factors[bin];
  }

  // The factor by which each rate is off: observed over expected reuses near that age. Where reuses
  // are few, it shrinks towards the ratio over all ages, and that ratio shrinks towards 1.
  ByAge correction(const ReuseCounts& counts, float prior) const {
    float all_observed = prior;
    float all_expected = prior;
    for (int bin = 0; bin < bin_count_; ++bin) {
      all_observed += counts.observed[bin];
      all_expected += counts.expected[bin];
    }
    const ByAge observed = smooth(counts.observed);
    const ByAge expected = smooth(counts.expected);
    ByAge factors{};
    for (int bin = 0; bin < bin_count_; ++bin) {
      factors[bin] =
          (observed[bin] + prior * all_observed / all_expected) / (expected[bin] + prior);
    }
    return factors;
  }

  // Adds to each bin those on both sides, with weights that fall exponentially with distance.
  ByAge smooth(const ByAge& counts) const {
    ByAge smoothed{};
    float from_younger = 0;
    float from_older = 0;
    for (int up = 0; up < bin_count_; ++up) {  // One pass in each direction, side by side.
      const int down = bin_count_ - 1 - up;
      from_younger = kNeighbourWeight * from_younger + counts[up];
      smoothed[up] += from_younger;
      smoothed[down] += from_older;
      from_older = kNeighbourWeight * (from_older + counts[down]);
    }
    return smoothed;
  }

  // A block's density is the best hits per time that it can get by being kept until any later age.
  // This works back from the oldest bin, with a stack of ranges. Each bin starts a range, which
  // absorbs the ranges after it for as long as they have a higher density.
  void compute_densities(ByAge& densities, const ByAge& rates) const {
    AgeRange stack[ReuseHistogram::kMaxBins];
    int depth = 0;
    for (int bin = bin_count_ - 1; bin >= 0; --bin) {
      const float width = ReuseHistogram::bin_width(bin);
      const float survival = std::exp(-std::min(rates[bin] * width, 20.f));
      const float time = width * (1 + survival) / 2;
      AgeRange range{time * rates[bin], time, survival};
      for (; depth > 0; --depth) {
        const AgeRange& next = stack[depth - 1];
        const bool is_denser = next.hits * range.time > range.hits * next.time;
        if (!is_denser) break;
        range.hits += range.survival * next.hits;
        range.time += range.survival * next.time;
        range.survival *= next.survival;
      }
      stack[depth] = range;
      ++depth;
      densities[bin] = range.hits / range.time;
    }
  }

  int bin_count_ = 0;
  ByAge rates_[ReuseClass::kCount]{};  // Reuses for each request of exposure.
  ByAge densities_[ReuseClass::kCount]{};
};

}  // namespace kvpool
