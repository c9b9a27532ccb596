// Hit density: the hits that a block can expect for the time it is kept, by its kind and age.
// The measure is from LHD (Beckmann, Chen and Cidon, NSDI'18).
#pragma once

#include "kvpool_server/master/native/eviction/waits.h"

namespace kvpool {

class Density {
 public:
  float of(Mark mark, uint32_t now) const {
    return density_[mark.kind][Waits::band(mark.age(now))];
  }

  // Most kinds are too rare to be measured alone. So the rate of reuse starts as that of all
  // blocks, is corrected for each trait in turn, and only then for the kind itself.
  void learn(const Waits& waits) {
    bands_ = waits.bands();
    Curve reuses{}, waited{};
    for (int b = 0; b < bands_; ++b) {
      for (int k = 0; k < Kind::kCount; ++k)
        reuses[b] += waits.reuses(k, b), waited[b] += waits.waited(k, b);
      const float rate = (reuses[b] + 0.01f) / (waited[b] + Waits::width(b));  // Never 0 or 0/0.
      for (Curve& curve : rates_) curve[b] = rate;
    }
    for (int trait = 0; trait < Kind::kTraits; ++trait) correct_for(trait, waits);
    for (int k = 0; k < Kind::kCount; ++k) {
      Evidence evidence;
      add(evidence, waits, k);
      scale(rates_[k], correction(evidence, kKindDoubt));
      fill(density_[k], rates_[k]);
    }
  }

 private:
  using Curve = std::array<float, Waits::kBands>;

  // How many reuses it takes to move a rate half way to what they say.
  static constexpr float kTraitDoubt = 4, kKindDoubt = 16;
  static constexpr float kBlur = 0.5f;  // The weight of evidence from the next band.

  struct Evidence {
    Curve seen{}, expected{};  // Reuses.
  };

  void add(Evidence& evidence, const Waits& waits, int kind) const {
    for (int b = 0; b < bands_; ++b) {
      evidence.seen[b] += waits.reuses(kind, b);
      evidence.expected[b] += waits.waited(kind, b) * rates_[kind][b];
    }
  }

  void scale(Curve& curve, const Curve& factors) const {
    for (int b = 0; b < bands_; ++b) curve[b] *= factors[b];
  }

  void correct_for(int trait, const Waits& waits) {
    Evidence evidence[Kind::kMostLevels];
    Curve factors[Kind::kMostLevels];
    for (int k = 0; k < Kind::kCount; ++k) add(evidence[Kind::numbered(k).levels[trait]], waits, k);
    for (int level = 0; level < Kind::kLevels[trait]; ++level)
      factors[level] = correction(evidence[level], kTraitDoubt);
    for (int k = 0; k < Kind::kCount; ++k)
      scale(rates_[k], factors[Kind::numbered(k).levels[trait]]);
  }

  // Seen over expected near each age, drawn towards the ratio over all ages, and that towards 1.
  Curve correction(const Evidence& evidence, float doubt) const {
    float seen = doubt, expected = doubt;
    for (int b = 0; b < bands_; ++b) seen += evidence.seen[b], expected += evidence.expected[b];
    Curve factors = blur(evidence.seen);
    const Curve expected_near = blur(evidence.expected);
    for (int b = 0; b < bands_; ++b)
      factors[b] = (factors[b] + doubt * seen / expected) / (expected_near[b] + doubt);
    return factors;
  }

  Curve blur(const Curve& curve) const {
    Curve blurred{};
    float younger = 0, older = 0;
    for (int up = 0, down = bands_ - 1; up < bands_; ++up, --down) {
      blurred[up] += younger = kBlur * younger + curve[up];
      blurred[down] += older;
      older = kBlur * (older + curve[down]);
    }
    return blurred;
  }

  // A block is worth keeping until whichever later age gives the most hits per time held. Working
  // back from the oldest age, a stay takes in the following ones for as long as they are better.
  void fill(Curve& density, const Curve& rates) const {
    struct Stay {
      float hits, time, unused;  // The last is the chance of reaching its end.
    } stays[Waits::kBands];
    for (int count = 0, b = bands_; b--;) {
      const float unused = std::exp(-std::min(rates[b] * Waits::width(b), 20.f));
      const float time = Waits::width(b) * (1 + unused) / 2;
      Stay stay{time * rates[b], time, unused};
      while (count && stays[count - 1].hits * stay.time > stay.hits * stays[count - 1].time) {
        const Stay& next = stays[--count];
        stay = {stay.hits + stay.unused * next.hits, stay.time + stay.unused * next.time,
                stay.unused * next.unused};
      }
      stays[count++] = stay;
      density[b] = stay.hits / stay.time;
    }
  }

  int bands_ = 0;
  Curve rates_[Kind::kCount]{}, density_[Kind::kCount]{};
};

}  // namespace kvpool
