// Remembers what an eviction costs in each segment, so that a call need not ask them all.
#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "kvpool_server/master/native/index/entry.h"

namespace kvpool {

// What it costs to evict a segment's next victim. The lower of two is the better to evict.
struct VictimCost {
  bool is_leased;
  float value;  // As Evictor::cost() gives it.

  // That of a segment with no victim. It is above every other.
  static VictimCost none() { return {true, std::numeric_limits<float>::infinity()}; }

  auto operator<=>(const VictimCost&) const = default;
};

// The last measured cost of each segment of one tier.
class VictimCosts {
 public:
  // Its cost starts below every other, so that the next search measures it.
  void add_segment(SegmentSlot slot) {
    if (slot >= costs_.size()) costs_.resize(slot + 1, VictimCost::none());
    costs_[slot] = {false, -std::numeric_limits<float>::infinity()};
  }

  VictimCost operator[](SegmentSlot slot) const { return costs_[slot]; }
  void set(SegmentSlot slot, VictimCost cost) { costs_[slot] = cost; }

  // Finds the segment with the lowest cost, of those that `is_candidate` accepts and that have a
  // victim. The result's cost is fresh, but a cheaper segment can go unnoticed until its turn to be
  // measured comes. `measure(slot)` must call set().
  std::optional<SegmentSlot> cheapest(auto is_candidate, auto measure) {
    measure_in_turn(kMeasuredPerSearch, is_candidate, measure);
    const std::optional<SegmentSlot> found = confirm_lowest(is_candidate, measure);
    if (found) return found;
    measure_in_turn(costs_.size(), is_candidate, measure);
    return confirm_lowest(is_candidate, measure);
  }

 private:
  static constexpr size_t kMeasuredPerSearch = 4;

  void measure_in_turn(size_t count, auto is_candidate, auto measure) {
    for (size_t visited = 0; count > 0 && visited < costs_.size(); ++visited) {
      last_measured_ = (last_measured_ + 1) % costs_.size();
      if (!is_candidate(last_measured_)) continue;
      measure(last_measured_);
      --count;
    }
  }

  // Measures the lowest again, until one stays the lowest.
  std::optional<SegmentSlot> confirm_lowest(auto is_candidate, auto measure) {
    while (true) {
      std::optional<SegmentSlot> lowest;
      VictimCost lowest_cost = VictimCost::none();
      for (size_t slot = 0; slot < costs_.size(); ++slot) {
        if (!(costs_[slot] < lowest_cost && is_candidate(slot))) continue;
        lowest = slot;
        lowest_cost = costs_[slot];
      }
      if (!lowest) return std::nullopt;
      measure(*lowest);
      if (costs_[*lowest] <= lowest_cost) return lowest;
    }
  }

  std::vector<VictimCost> costs_;  // By slot.
  SegmentSlot last_measured_ = 0;
};

}  // namespace kvpool
