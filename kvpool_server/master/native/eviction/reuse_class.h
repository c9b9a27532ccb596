// The kinds of block whose reuse is learnt separately.
#pragma once

#include <array>
#include <cstdint>

namespace kvpool {

// One level of each trait. What a level means for reuse is learnt, not assumed.
struct Kind {
  enum Trait {
    kNovelty,  // How many never-seen blocks the block's last request brought.
    kUses,     // How many requests have used the block.
    kPace,     // How fast that request's conversation comes back, against the others.
    kTraits,
  };
  static constexpr std::array<int, kTraits> kLevels{7, 4, 7};
  static constexpr int kMostLevels = 7, kCount = kLevels[0] * kLevels[1] * kLevels[2];

  // The last level of two traits is special.
  static constexpr int kGenerated = kLevels[kNovelty] - 1, kNoPace = kLevels[kPace] - 1;

  static Kind numbered(int number) {
    const int rest = number / kLevels[2];
    return {{rest / kLevels[1], rest % kLevels[1], number % kLevels[2]}};
  }

  uint8_t number() const { return (levels[0] * kLevels[1] + levels[1]) * kLevels[2] + levels[2]; }

  std::array<int, kTraits> levels;
};
static_assert(Kind::kCount <= 256);

}  // namespace kvpool
