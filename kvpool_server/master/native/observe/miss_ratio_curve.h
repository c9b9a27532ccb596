// Estimates the hit rate that the pool would have at other capacities.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "kvpool_server/master/native/space/allocator.h"
#include "kvpool_server/master/native/eviction/eviction.h"

namespace kvpool {

// One key in 2^n goes through shadow pools that are 2^n times too small, hold no data, and evict by
// the real policy's ranks.
class MissRatioCurve {
 public:
  static constexpr std::array<double, 5> kFactors{0.5, 1, 2, 4, 8};

  explicit MissRatioCurve(Eviction& eviction) : eviction_(eviction) {}

  // The shadows outlast a moment with no node, such as the restart of the only one.
  void resize(uint64_t capacity_bytes) {
    if (capacity_bytes) capacity_bytes_ = capacity_bytes;
  }

  // `size_of(i)` is the size of a block that the call shows to exist, or else 0.
  template <class SizeOf>
  void observe(const Use& use, SizeOf size_of) {
    if (use.prints.empty() || !capacity_bytes_) return;
    if (uint32_t size = size_of(0)) choose_rate(size, use.prints.size());
    if (use.now - halved_at_ >= kHalfLifeRequests) halve(use.now);
    used_keys_ += use.prints.size() - use.first_new;
    for (size_t i = 0; i < use.prints.size(); ++i) {
      if (!is_sampled(use.prints[i])) continue;
      see(use.prints[i], size_of(i), i >= use.first_new);
      if (places_.size() > kMostSamples) thin(shift_ + 1);
    }
    for (size_t shadow = 0; shadow < kFactors.size(); ++shadow) trim(shadow, use.now);
  }

  // Pairs of factor and hit rate; none before the first use. Misses are scaled up and set against
  // the exact count of uses, so it hardly matters whether a very hot key is in the sample.
  std::vector<std::pair<double, double>> hit_rates() const {
    std::vector<std::pair<double, double>> rates;
    for (size_t shadow = 0; used_keys_ && shadow < kFactors.size(); ++shadow)
      rates.emplace_back(kFactors[shadow], std::max(0.0, 1 - shadows_[shadow].misses / used_keys_));
    return rates;
  }

 private:
  static constexpr size_t kAimedSamples = 1 << 15, kMostSamples = 2 * kAimedSamples;
  static constexpr uint32_t kHalfLifeRequests = 100'000;
  static constexpr double kSlack = 1.0 / 32;  // A shadow swings this far about its capacity.

  struct Sample {
    Print print;
    Mark mark;
    uint32_t bytes;
    uint8_t shadows;  // A bit for each that holds it.
  };

  struct Shadow {
    std::vector<uint32_t> members;  // Places in samples_.
    uint64_t bytes = 0;
    double misses = 0;
  };

  bool is_sampled(Print print) const { return std::countl_zero(print | 1) >= shift_; }

  void see(Print print, uint32_t size, bool is_new_use) {
    auto found = places_.find(print);
    const uint8_t holders = found == places_.end() ? 0 : samples_[found->second].shadows;
    for (size_t shadow = 0; is_new_use && shadow < kFactors.size(); ++shadow)
      if (!(holders >> shadow & 1)) shadows_[shadow].misses += uint64_t(1) << shift_;
    if (!holders && (!size || size > capacity_bytes_)) return;
    const uint32_t place = holders ? found->second : add(print, size);
    Sample& sample = samples_[place];
    sample.mark = eviction_.mark(print);
    for (size_t shadow = 0; size && shadow < kFactors.size(); ++shadow) {
      if (holders >> shadow & 1) continue;
      sample.shadows |= 1 << shadow;
      shadows_[shadow].members.push_back(place);
      shadows_[shadow].bytes += sample.bytes;
    }
  }

  uint32_t add(Print print, uint32_t size) {
    if (unused_.empty()) unused_.push_back(samples_.size()), samples_.emplace_back();
    const uint32_t place = places_[print] = unused_.back();
    unused_.pop_back();
    samples_[place] = {print, {}, uint32_t(Allocator::footprint(size)), 0};
    return place;
  }

  // The caller takes it out of the shadow's members.
  void evict(size_t shadow, uint32_t place) {
    Sample& sample = samples_[place];
    shadows_[shadow].bytes -= sample.bytes;
    if (!(sample.shadows &= ~(1 << shadow))) places_.erase(sample.print), unused_.push_back(place);
  }

  // Evicts in batches, which spreads the cost of ranking every member.
  void trim(size_t number, uint32_t now) {
    Shadow& shadow = shadows_[number];
    const double capacity = kFactors[number] * capacity_bytes_ / double(uint64_t(1) << shift_);
    if (shadow.bytes <= capacity * (1 + kSlack)) return;
    std::vector<std::pair<float, uint32_t>> ranked;
    ranked.reserve(shadow.members.size());
    for (uint32_t place : shadow.members) {
      const Mark mark = samples_[place].mark;  // A real pool holds the running request's blocks.
      ranked.emplace_back(mark.age(now) ? eviction_.rank(mark) : INFINITY, place);
    }
    const double aim = capacity * (1 - kSlack);
    auto kept = ranked.begin();
    while (shadow.bytes > capacity) {
      auto end = kept + std::max<ptrdiff_t>(1, (ranked.end() - kept) * (1 - aim / shadow.bytes));
      std::nth_element(kept, end, ranked.end());
      for (; kept != end && shadow.bytes > aim; ++kept) evict(number, kept->second);
    }
    shadow.members.clear();
    for (; kept != ranked.end(); ++kept) shadow.members.push_back(kept->second);
  }

  // Aims for kAimedSamples in the largest shadow. Keys that a higher rate takes in would all look
  // new, so the rate only rises when it is far too low, and the estimate then starts afresh.
  void choose_rate(uint32_t size, size_t count) {
    sized_keys_ = std::min<double>(sized_keys_ + count, std::max<size_t>(count, 1 << 20));
    mean_bytes_ += (Allocator::footprint(size) - mean_bytes_) * count / sized_keys_;
    const int wanted =
        std::bit_width(uint64_t(kFactors.back() * capacity_bytes_ / mean_bytes_ / kAimedSamples));
    if (wanted > shift_) thin(wanted);
    if (wanted + 2 < shift_ && places_.size() < kAimedSamples / 4) {
      samples_.clear(), unused_.clear(), places_.clear();
      shadows_ = {}, used_keys_ = 0, shift_ = wanted;
    }
  }

  void thin(int shift) {
    shift_ = shift;
    for (size_t shadow = 0; shadow < kFactors.size(); ++shadow)
      std::erase_if(shadows_[shadow].members, [&](uint32_t place) {
        return !is_sampled(samples_[place].print) && (evict(shadow, place), true);
      });
  }

  void halve(uint32_t now) {
    halved_at_ = now, used_keys_ /= 2;
    for (Shadow& shadow : shadows_) shadow.misses /= 2;
  }

  Eviction& eviction_;
  std::vector<Sample> samples_;
  std::vector<uint32_t> unused_;
  std::unordered_map<Print, uint32_t> places_;
  std::array<Shadow, kFactors.size()> shadows_;
  uint64_t capacity_bytes_ = 0;
  double used_keys_ = 0, sized_keys_ = 0, mean_bytes_ = 0;
  uint32_t halved_at_ = 0;
  int shift_ = 0;
};

}  // namespace kvpool
