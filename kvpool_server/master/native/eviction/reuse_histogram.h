// Measures how long blocks wait for their next use, by kind and age.
#pragma once

#include <algorithm>
#include <cmath>

#include "kvpool_server/master/native/eviction/eviction.h"
#include "kvpool_server/master/native/eviction/kind.h"

namespace kvpool {

// Ages fall into bands, kSteps to each doubling. A band's reuses over the time waited in it give
// the rate of reuse at that age, which blocks that never come back lower as they should.
class Waits {
 public:
  static constexpr int kSteps = 4, kLevels = 22, kBands = (kLevels + 1) * kSteps;

  static int band(uint32_t age) {
    int level = std::bit_width(age / (2 * kSteps));
    return level * kSteps + (age >> level);
  }
  static float width(int band) { return 1u << std::max(0, band / kSteps - 1); }

  int bands() const { return bands_; }  // Those that any wait can have reached.
  float reuses(int kind, int band) const { return reuses_[band][kind]; }
  float waited(int kind, int band) const { return waited_[band][kind]; }

  void begin(Mark mark, float weight, uint32_t now) { add_waiting(mark, weight, now); }

  void end(Mark mark, float weight, uint32_t now) {
    add_waiting(mark, -weight, now);
    reuses_[band(mark.age(now))][mark.kind] += weight;
  }

  // Call for each request. At level n, waits are grouped in cells by their start, 2^n requests to
  // a cell. Every 2^n requests each cell lines up with one band, and is charged to it.
  void tick(uint32_t now) {
    for (int level = 0; level < kLevels && now % (1u << level) == 0; ++level) {
      const uint32_t cell = now >> level;
      const float width = 1u << level;
      const float kept = std::exp2(-width / std::max(kHalfLifeRequests, kHalfLifeCells * width));
      for (int step = level ? kSteps : 0; step < 2 * kSteps; ++step) {
        const int band = level * kSteps + step;
        const Row& waiting = waiting_[level][(cell - step - 1) % kCells];
        for (int kind = 0; kind < Kind::kCount; ++kind) {
          waited_[band][kind] = kept * waited_[band][kind] + width * std::max(waiting[kind], kTiny);
          reuses_[band][kind] = kept * reuses_[band][kind] + kTiny;
        }
        if (cell > uint32_t(step)) bands_ = std::max(bands_, band + 1);
      }
      waiting_[level][cell % kCells] = {};
    }
  }

 private:
  static constexpr int kCells = 4 * kSteps;
  // Old evidence fades, but that on long waits more slowly, since it takes longer to gather.
  static constexpr float kHalfLifeRequests = 4000, kHalfLifeCells = 64;
  static constexpr float kTiny = 1e-12f;  // Keeps what fades clear of denormals, which are slow.

  using Row = std::array<float, Kind::kCount>;

  void add_waiting(Mark mark, float weight, uint32_t now) {
    const uint32_t start = now - mark.age(now);
    for (int level = 0; level < kLevels; ++level)
      if (((now >> level) - (start >> level)) << level >> level < kCells)  // The clock wraps.
        waiting_[level][(start >> level) % kCells][mark.kind] += weight;
  }

  int bands_ = 0;
  Row waiting_[kLevels][kCells]{};
  Row reuses_[kBands]{}, waited_[kBands]{};
};

}  // namespace kvpool
