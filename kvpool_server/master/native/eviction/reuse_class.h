// The classes into which the adaptive policy sorts blocks. It learns each class's reuse separately.
#pragma once

#include <array>
#include <cstdint>

namespace kvpool {

// A class is one level of each of three features. What a level means for reuse is learnt, and not
// assumed. ReusePredictor chooses the levels.
struct ReuseClass {
  enum Feature {
    kNewBlocks,    // How many never-seen blocks the block's last request brought.
    kAccessCount,  // How many requests have accessed the block.
    kTurnGap,      // The time between that conversation's requests, compared with the others.
    kFeatureCount,
  };
  static constexpr std::array<int, kFeatureCount> kLevelCounts{7, 4, 7};
  static constexpr int kMaxLevelCount = 7;
  static constexpr int kCount = kLevelCounts[0] * kLevelCounts[1] * kLevelCounts[2];

  // The last level of two features is special: the block was generated and not part of a prompt,
  // and the conversation has no earlier request.
  static constexpr int kGeneratedLevel = kLevelCounts[kNewBlocks] - 1;
  static constexpr int kUnknownGapLevel = kLevelCounts[kTurnGap] - 1;

  static ReuseClass from_number(int number) {
    const int rest = number / kLevelCounts[2];
    return {{rest / kLevelCounts[1], rest % kLevelCounts[1], number % kLevelCounts[2]}};
  }

  // From 0 to kCount - 1.
  uint8_t number() const {
    return (levels[0] * kLevelCounts[1] + levels[1]) * kLevelCounts[2] + levels[2];
  }

  std::array<int, kFeatureCount> levels;
};
static_assert(ReuseClass::kCount <= 256);

}  // namespace kvpool
