// Turns the count of calls at which a block was last used into a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace kvpool {

// Samples of the count of calls, at most one a second. Older ones are thinned out.
class CallTimes {
 public:
  void advance(uint64_t now_ms, uint32_t call_count) {
    now_ms_ = now_ms;
    call_count_ = call_count;
    const bool is_due = samples_.empty() || (now_ms >= samples_.back().at_ms + 1000 &&
                                             call_count != samples_.back().call_count);
    if (!is_due) return;
    samples_.push_back({now_ms, call_count});
    if (samples_.size() <= kMaxSamples) return;
    // A sample goes if its neighbours are close together for their age.
    std::vector<Sample> kept{samples_[0]};
    for (size_t i = 1; i + 1 < samples_.size(); ++i) {
      const uint64_t next_ms = samples_[i + 1].at_ms;
      if (32 * (next_ms - kept.back().at_ms) > now_ms - next_ms) kept.push_back(samples_[i]);
    }
    kept.push_back(samples_.back());
    samples_ = std::move(kept);
  }

  // How long ago the count had this value.
  uint64_t age_ms(uint32_t used_at) const {
    const auto is_earlier = [&](const Sample& sample) {
      return uint32_t(call_count_ - sample.call_count) > uint32_t(call_count_ - used_at);
    };
    if (int32_t(used_at - call_count_) > 0) return 0;
    const auto later = std::find_if(samples_.rbegin(), samples_.rend(), is_earlier).base();
    return later == samples_.end() ? 0 : now_ms_ - later->at_ms;
  }

 private:
  static constexpr size_t kMaxSamples = 4096;

  struct Sample {
    uint64_t at_ms;
    uint32_t call_count;
  };

  std::vector<Sample> samples_;
  uint64_t now_ms_ = 0;
  uint32_t call_count_ = 0;
};

}  // namespace kvpool
