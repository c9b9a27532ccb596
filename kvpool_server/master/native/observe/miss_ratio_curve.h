// Estimates the hit rate that the pool would have at other capacities.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kvpool_server/master/native/eviction/evictor.h"
#include "kvpool_server/master/native/space/allocator.h"

namespace kvpool {

// A miss ratio curve from scaled-down simulations. One key in 2^n, chosen by its hash, goes through
// a shadow cache for each capacity. A shadow is 2^n times smaller than the pool that it stands for,
// holds no data, and evicts by the real policy's ranks.
class MissRatioCurve {
 public:
  explicit MissRatioCurve(Evictor& evictor) : evictor_(evictor) {}

  // It ignores 0, so that the shadows outlast a moment with no node, such as the only one's
  // restart.
  void set_capacity(uint64_t capacity_bytes) {
    if (capacity_bytes) capacity_bytes_ = capacity_bytes;
  }

  // `size_of(i)` is the size of the i-th block if the call shows that it exists, and otherwise 0.
  template <class SizeOf>
  void observe(const Access& access, SizeOf size_of) {
    if (access.keys.empty() || !capacity_bytes_) return;
    const uint32_t first_size = size_of(0);
    if (first_size) adjust_sampling_rate(first_size, access.keys.size());
    if (access.now - halved_at_ >= kHalfLifeRequests) halve_counts(access.now);
    accessed_keys_ += access.keys.size() - access.counted_keys;
    for (size_t i = 0; i < access.keys.size(); ++i) {
      if (!is_sampled(access.keys[i])) continue;
      simulate(access.keys[i], size_of(i), /*is_new_access=*/i >= access.counted_keys);
      if (positions_.size() > kMaxSamples) lower_sampling_rate(sampling_shift_ + 1);
    }
    for (size_t shadow = 0; shadow < kShadowCount; ++shadow) evict_to_capacity(shadow, access.now);
  }

  // Returns pairs of capacity factor and hit rate, or none before the first access. Sampled misses
  // are scaled up and divided by the exact count of accesses, so it hardly matters whether a very
  // hot key is in the sample.
  std::vector<std::pair<double, double>> hit_rates() const {
    std::vector<std::pair<double, double>> rates;
    if (accessed_keys_ == 0) return rates;
    for (size_t shadow = 0; shadow < kShadowCount; ++shadow) {
      const double miss_ratio = shadows_[shadow].misses / accessed_keys_;
      rates.emplace_back(kCapacityFactors[shadow], std::max(0.0, 1 - miss_ratio));
    }
    return rates;
  }

 private:
  static constexpr std::array<double, 5> kCapacityFactors{0.5, 1, 2, 4, 8};
  static constexpr size_t kShadowCount = kCapacityFactors.size();
  static constexpr size_t kTargetSamples = 1 << 15;
  static constexpr size_t kMaxSamples = 2 * kTargetSamples;
  static constexpr size_t kKeysInMeanSize = 1 << 20;
  static constexpr uint32_t kHalfLifeRequests = 100'000;
  static constexpr double kSlack = 1.0 / 32;  // How far a shadow goes above and below its capacity.

  // A sampled key that is in at least one shadow.
  struct Sample {
    KeyHash hash;
    AccessStamp stamp;
    uint32_t bytes;
    uint8_t shadow_bits;  // A bit for each shadow that holds it.
  };

  struct ShadowCache {
    std::vector<uint32_t> members;  // Positions in samples_.
    uint64_t bytes = 0;
    double misses = 0;  // Scaled up to all keys.
  };

  static bool has_bit(uint8_t bits, size_t shadow) { return (bits >> shadow) & 1; }

  bool is_sampled(KeyHash hash) const { return std::countl_zero(hash | 1) >= sampling_shift_; }
  uint64_t keys_per_sample() const { return uint64_t(1) << sampling_shift_; }

  // Counts a miss in each shadow that lacks the key, and adds the key there if its size is known.
  void simulate(KeyHash hash, uint32_t size, bool is_new_access) {
    const auto found = positions_.find(hash);
    const uint8_t old_bits = found == positions_.end() ? 0 : samples_[found->second].shadow_bits;
    if (is_new_access) {
      for (size_t shadow = 0; shadow < kShadowCount; ++shadow) {
        if (!has_bit(old_bits, shadow)) shadows_[shadow].misses += keys_per_sample();
      }
    }
    if (!old_bits && (!size || size > capacity_bytes_)) return;
    const uint32_t position = old_bits ? found->second : add_sample(hash, size);
    Sample& sample = samples_[position];
    sample.stamp = evictor_.stamp(hash);
    if (!size) return;
    for (size_t shadow = 0; shadow < kShadowCount; ++shadow) {
      if (has_bit(old_bits, shadow)) continue;
      sample.shadow_bits |= 1 << shadow;
      shadows_[shadow].members.push_back(position);
      shadows_[shadow].bytes += sample.bytes;
    }
  }

  uint32_t add_sample(KeyHash hash, uint32_t size) {
    if (free_positions_.empty()) {
      free_positions_.push_back(samples_.size());
      samples_.emplace_back();
    }
    const uint32_t position = free_positions_.back();
    free_positions_.pop_back();
    positions_[hash] = position;
    samples_[position] = {hash, {}, uint32_t(Allocator::footprint(size)), 0};
    return position;
  }

  // The caller removes the position from the shadow's members.
  void evict(size_t shadow, uint32_t position) {
    Sample& sample = samples_[position];
    shadows_[shadow].bytes -= sample.bytes;
    sample.shadow_bits &= ~(1 << shadow);
    if (sample.shadow_bits) return;
    positions_.erase(sample.hash);
    free_positions_.push_back(position);
  }

  // Evicts in batches, which spreads the cost of ranking every member.
  void evict_to_capacity(size_t shadow, uint32_t now) {
    ShadowCache& cache = shadows_[shadow];
    const double capacity = kCapacityFactors[shadow] * capacity_bytes_ / double(keys_per_sample());
    if (cache.bytes <= capacity * (1 + kSlack)) return;
    std::vector<std::pair<float, uint32_t>> ranked;  // Rank and position.
    ranked.reserve(cache.members.size());
    for (uint32_t position : cache.members) {
      const AccessStamp stamp = samples_[position].stamp;
      // A real pool does not evict the running request's blocks.
      ranked.emplace_back(stamp.age(now) ? evictor_.rank(stamp) : INFINITY, position);
    }
    const double target_bytes = capacity * (1 - kSlack);
    auto next = ranked.begin();
    while (cache.bytes > capacity) {
      // Selects about enough of the lowest ranks, without sorting them all.
      const double excess_share = 1 - target_bytes / cache.bytes;
      const auto end = next + std::max<ptrdiff_t>(1, (ranked.end() - next) * excess_share);
      std::nth_element(next, end, ranked.end());
      for (; next != end && cache.bytes > target_bytes; ++next) evict(shadow, next->second);
    }
    cache.members.clear();
    for (; next != ranked.end(); ++next) cache.members.push_back(next->second);
  }

  // Aims for kTargetSamples in the largest shadow. The keys that a higher rate adds would all look
  // new, so the rate rises only when it is far too low, and the estimate then starts afresh.
  void adjust_sampling_rate(uint32_t size, size_t key_count) {
    keys_in_mean_ =
        std::min<double>(keys_in_mean_ + key_count, std::max(key_count, kKeysInMeanSize));
    mean_bytes_ += (Allocator::footprint(size) - mean_bytes_) * key_count / keys_in_mean_;
    const double largest_blocks = kCapacityFactors.back() * capacity_bytes_ / mean_bytes_;
    const int wanted_shift = std::bit_width(uint64_t(largest_blocks / kTargetSamples));
    if (wanted_shift > sampling_shift_) lower_sampling_rate(wanted_shift);
    if (wanted_shift + 2 < sampling_shift_ && positions_.size() < kTargetSamples / 4) {
      restart(wanted_shift);
    }
  }

  void lower_sampling_rate(int shift) {
    sampling_shift_ = shift;
    const auto is_dropped = [&](uint32_t position) { return !is_sampled(samples_[position].hash); };
    for (size_t shadow = 0; shadow < kShadowCount; ++shadow) {
      for (uint32_t position : shadows_[shadow].members) {
        if (is_dropped(position)) evict(shadow, position);
      }
      std::erase_if(shadows_[shadow].members, is_dropped);
    }
  }

  void restart(int shift) {
    samples_.clear();
    free_positions_.clear();
    positions_.clear();
    shadows_ = {};
    accessed_keys_ = 0;
    sampling_shift_ = shift;
  }

  void halve_counts(uint32_t now) {
    halved_at_ = now;
    accessed_keys_ /= 2;
    for (ShadowCache& cache : shadows_) cache.misses /= 2;
  }

  Evictor& evictor_;
  std::vector<Sample> samples_;
  std::vector<uint32_t> free_positions_;
  std::unordered_map<KeyHash, uint32_t> positions_;
  std::array<ShadowCache, kShadowCount> shadows_;
  uint64_t capacity_bytes_ = 0;
  double accessed_keys_ = 0;
  double mean_bytes_ = 0;  // A moving average of the sizes of about the last keys_in_mean_ blocks.
  double keys_in_mean_ = 0;
  uint32_t halved_at_ = 0;
  int sampling_shift_ = 0;  // One key in 2 to this power is sampled.
};

}  // namespace kvpool
