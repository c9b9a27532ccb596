// Estimates the hit rate that the pool would have with more or less memory, or disk.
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

// What a call shows of one of its keys.
struct ObservedKey {
  uint32_t size;  // 0 if the call does not show that the block exists.
  bool is_in_memory;
  bool is_on_disk;
};

// A miss ratio curve from scaled-down simulations. One key in 2^n, chosen by its hash, goes through
// a shadow cache for each capacity of each tier. A shadow is 2^n times smaller than the tier that
// it stands for, holds no data, and evicts as that tier does.
//
// Every access goes to both tiers, so neither's contents depend on the other's size. A key misses
// in a pool if it is in neither that pool's shadow of memory nor its shadow of disk.
class MissRatioCurve {
 public:
  using HitRates = std::vector<std::pair<double, double>>;  // Capacity factor and hit rate.

  MissRatioCurve(Evictor& evictor, uint64_t disk_alignment_bytes)
      : evictor_(evictor), disk_alignment_bytes_(disk_alignment_bytes) {}

  // The shadows outlast a moment with no node, such as the only one's restart. While there is no
  // disk, those of disk are kept but not used.
  void set_capacity(uint64_t memory_bytes, uint64_t disk_bytes) {
    if (!memory_bytes) return;
    memory_bytes_ = memory_bytes;
    disk_bytes_ = disk_bytes;
  }

  // `key_at(i)` gives the i-th key's ObservedKey. Keys that are not `counted` take room in the
  // shadows, but are neither hits nor misses.
  template <class KeyAt>
  void observe(const Access& access, bool is_counted, KeyAt key_at) {
    if (access.keys.empty() || !memory_bytes_) return;
    const uint32_t first_size = key_at(0).size;
    if (first_size) adjust_sampling_rate(first_size, access.keys.size());
    if (access.now - halved_at_ >= kHalfLifeRequests) halve_counts(access.now);
    const size_t first_new = is_counted ? access.counted_keys : access.keys.size();
    accessed_keys_ += access.keys.size() - first_new;
    for (size_t i = 0; i < access.keys.size(); ++i) {
      if (!is_sampled(access.keys[i])) continue;
      simulate(access.keys[i], key_at(i), /*is_new_access=*/i >= first_new, access.now);
      if (positions_.size() > kMaxSamples) lower_sampling_rate(sampling_shift_ + 1);
    }
    for (size_t shadow = 0; shadow < live_shadows(); ++shadow)
      evict_to_capacity(shadow, access.now);
  }

  // The pool's hit rates with other amounts of memory, and its disks as they are. There are none
  // before the first access.
  HitRates hit_rates_by_memory() const { return hit_rates(0); }

  // The same with other amounts of disk. There are none if the pool has no disk.
  HitRates hit_rates_by_disk() const { return disk_bytes_ ? hit_rates(kFirstOfDisk) : HitRates(); }

 private:
  using ShadowBits = uint16_t;  // A bit for each shadow: those of memory, then those of disk.

  static constexpr std::array<double, 5> kCapacityFactors{0.5, 1, 2, 4, 8};
  static constexpr size_t kFactorCount = kCapacityFactors.size();
  static constexpr size_t kFirstOfDisk = kFactorCount;
  static constexpr size_t kShadowCount = 2 * kFactorCount;
  static constexpr size_t kActualSize = 1;                // Its position in kCapacityFactors.
  static constexpr ShadowBits kActualOrLarger = 0b11110;  // Among one tier's shadows.
  static constexpr size_t kTargetSamples = 1 << 15;
  static constexpr size_t kMaxSamples = 2 * kTargetSamples;
  static constexpr size_t kKeysInMeanSize = 1 << 20;
  static constexpr uint32_t kHalfLifeRequests = 100'000;
  static constexpr double kSlack = 1.0 / 32;  // How far a shadow goes above and below its capacity.

  // A sampled key that is in at least one shadow.
  struct Sample {
    KeyHash hash;
    AccessStamp stamp;  // For the policy of memory.
    uint32_t used_at;   // For the disks' LRU.
    uint32_t bytes;     // In memory.
    ShadowBits shadow_bits;
  };

  struct ShadowCache {
    std::vector<uint32_t> members;  // Positions in samples_.
    uint64_t bytes = 0;
    // Those of a pool that has this shadow's capacity, and the other tier as it is. They are scaled
    // up to all keys.
    double misses = 0;
  };

  static bool has_bit(ShadowBits bits, size_t shadow) { return (bits >> shadow) & 1; }
  static bool is_of_disk(size_t shadow) { return shadow >= kFirstOfDisk; }

  size_t live_shadows() const { return disk_bytes_ ? kShadowCount : kFirstOfDisk; }
  bool is_sampled(KeyHash hash) const { return std::countl_zero(hash | 1) >= sampling_shift_; }
  uint64_t keys_per_sample() const { return uint64_t(1) << sampling_shift_; }

  uint64_t bytes_in(size_t shadow, const Sample& sample) const {
    if (!is_of_disk(shadow)) return sample.bytes;
    return (sample.bytes + disk_alignment_bytes_ - 1) & ~(disk_alignment_bytes_ - 1);
  }

  // Sampled misses are scaled up and divided by the exact count of accesses, so it hardly matters
  // whether a very hot key is in the sample.
  HitRates hit_rates(size_t first_shadow) const {
    HitRates rates;
    if (accessed_keys_ == 0) return rates;
    for (size_t i = 0; i < kFactorCount; ++i) {
      double misses = shadows_[first_shadow + i].misses;
      if (is_of_disk(first_shadow)) misses += misses_without_disk_;
      rates.emplace_back(kCapacityFactors[i], std::max(0.0, 1 - misses / accessed_keys_));
    }
    return rates;
  }

  // Counts the key's misses, and adds it to the shadows that lack it if its size is known.
  void simulate(KeyHash hash, ObservedKey key, bool is_new_access, uint32_t now) {
    const auto found = positions_.find(hash);
    const ShadowBits old_bits = found == positions_.end() ? 0 : samples_[found->second].shadow_bits;
    if (is_new_access) count_misses(old_bits ? old_bits : bits_of_unseen(key));
    if (!old_bits && (!key.size || key.size > memory_bytes_)) return;
    const uint32_t position = old_bits ? found->second : add_sample(hash, key.size);
    Sample& sample = samples_[position];
    sample.stamp = evictor_.stamp(hash);
    sample.used_at = now;
    if (!key.size) return;
    for (size_t shadow = 0, end = live_shadows(); shadow < end; ++shadow) {
      if (has_bit(old_bits, shadow)) continue;
      sample.shadow_bits |= 1 << shadow;
      shadows_[shadow].members.push_back(position);
      shadows_[shadow].bytes += bytes_in(shadow, sample);
    }
  }

  // The pool can have a block that no shadow has, such as one that a node kept through the master's
  // restart. A larger tier would have it too.
  static ShadowBits bits_of_unseen(ObservedKey key) {
    return (key.is_in_memory ? kActualOrLarger : 0) |
           (key.is_on_disk ? kActualOrLarger << kFirstOfDisk : 0);
  }

  // `bits` are those of the shadows that have the key.
  void count_misses(ShadowBits bits) {
    const auto count_in_tier = [&](size_t first_shadow) {
      for (size_t shadow = first_shadow; shadow < first_shadow + kFactorCount; ++shadow) {
        if (!has_bit(bits, shadow)) shadows_[shadow].misses += keys_per_sample();
      }
    };
    if (!disk_bytes_ || !has_bit(bits, kFirstOfDisk + kActualSize)) count_in_tier(0);
    if (has_bit(bits, kActualSize)) return;
    if (disk_bytes_) {
      count_in_tier(kFirstOfDisk);
    } else {
      misses_without_disk_ += keys_per_sample();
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
    samples_[position] = {hash, {}, 0, uint32_t(Allocator::footprint(size)), 0};
    return position;
  }

  // The caller removes the position from the shadow's members.
  void evict(size_t shadow, uint32_t position) {
    Sample& sample = samples_[position];
    shadows_[shadow].bytes -= bytes_in(shadow, sample);
    sample.shadow_bits &= ~(1 << shadow);
    if (sample.shadow_bits) return;
    positions_.erase(sample.hash);
    free_positions_.push_back(position);
  }

  // The lowest rank leaves first. A real pool does not evict the running request's blocks.
  float rank_in(size_t shadow, const Sample& sample, uint32_t now) const {
    if (is_of_disk(shadow)) return -float(now - sample.used_at);
    return sample.stamp.age(now) ? evictor_.rank(sample.stamp) : INFINITY;
  }

  // Evicts in batches, which spreads the cost of ranking every member.
  void evict_to_capacity(size_t shadow, uint32_t now) {
    ShadowCache& cache = shadows_[shadow];
    const double tier_bytes = is_of_disk(shadow) ? disk_bytes_ : memory_bytes_;
    const double capacity =
        kCapacityFactors[shadow % kFactorCount] * tier_bytes / keys_per_sample();
    if (cache.bytes <= capacity * (1 + kSlack)) return;
    std::vector<std::pair<float, uint32_t>> ranked;  // Rank and position.
    ranked.reserve(cache.members.size());
    for (uint32_t position : cache.members) {
      ranked.emplace_back(rank_in(shadow, samples_[position], now), position);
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
    const double largest_bytes = kCapacityFactors.back() * std::max(memory_bytes_, disk_bytes_);
    const int wanted_shift = std::bit_width(uint64_t(largest_bytes / mean_bytes_ / kTargetSamples));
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
    misses_without_disk_ = 0;
    sampling_shift_ = shift;
  }

  void halve_counts(uint32_t now) {
    halved_at_ = now;
    accessed_keys_ /= 2;
    misses_without_disk_ /= 2;
    for (ShadowCache& cache : shadows_) cache.misses /= 2;
  }

  Evictor& evictor_;
  const uint64_t disk_alignment_bytes_;
  std::vector<Sample> samples_;
  std::vector<uint32_t> free_positions_;
  std::unordered_map<KeyHash, uint32_t> positions_;
  std::array<ShadowCache, kShadowCount> shadows_;
  uint64_t memory_bytes_ = 0;
  uint64_t disk_bytes_ = 0;
  double accessed_keys_ = 0;
  double misses_without_disk_ = 0;  // While the pool had none. They count for every size of disk.
  double mean_bytes_ = 0;  // A moving average of the sizes of about the last keys_in_mean_ blocks.
  double keys_in_mean_ = 0;
  uint32_t halved_at_ = 0;
  int sampling_shift_ = 0;  // One key in 2 to this power is sampled.
};

}  // namespace kvpool
