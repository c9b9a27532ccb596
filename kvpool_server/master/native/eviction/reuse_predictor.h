// Gives each accessed key a class, and ranks keys by how soon those of their class come back.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <vector>

#include "kvpool_server/master/native/eviction/access_history.h"
#include "kvpool_server/master/native/eviction/hit_density.h"

namespace kvpool {

// The model behind the adaptive policy. It learns from the requests alone, so what the pool happens
// to hold cannot bias it.
//
// A cohort is a run of keys that got the same stamp from one call. A turn gap is the number of
// requests between two turns of one conversation.
class ReusePredictor {
 public:
  // `pool_blocks` sets the size of the history.
  void observe(const Access& access, size_t pool_blocks) {
    history_.grow_for(pool_blocks, access.keys.size());
    if (access.now != now_) {
      now_ = access.now;
      histogram_.tick(now_);
      if (now_ % kRequestsPerUpdate == 0) density_.update(histogram_);
    }
    const std::span<const KeyHash> keys = access.keys;
    const size_t counted = access.counted_keys;
    record_generated(keys.first(counted), access.parent);
    if (counted == keys.size()) return;
    record_accessed(keys.subspan(counted), counted ? keys[counted - 1] : access.parent);
  }

  // A key that the history has forgotten is taken to be very old.
  AccessStamp stamp(KeyHash hash) {
    const HistoryRecord* record = history_.find(hash);
    return record ? record->stamp : AccessStamp::at(now_ - AccessStamp::kMaxAge / 2, 0);
  }

  // The hit density, with a tie-break that ranks the older key lower. So while nothing is learnt,
  // the order is that of LRU.
  float rank(AccessStamp stamp) const {
    return (density_.of(stamp, now_) + 1e-20f) / (1 + 1e-6f * stamp.age(now_));
  }

 private:
  using Records = std::span<HistoryRecord*>;

  static constexpr uint32_t kRequestsPerUpdate = 128;
  static constexpr int kGapStepsPerDoubling = 8;  // The unit of HistoryRecord::log_gap.
  static constexpr int kGapsInMean = 1000;
  static constexpr int kMaxLogCohortSize = 15;
  static constexpr size_t kAnchorsPerPrompt = 2;
  static constexpr size_t kPrefetchDistance = 8;

  // It gives 0 for 0.
  static int floor_log2(size_t count) { return std::bit_width(count | 1) - 1; }

  // The weight of `count` keys of a cohort. A cohort's keys mostly come back together, so they are
  // not independent evidence: a whole cohort of n counts as the square root of n.
  static float weight(size_t count, int log_cohort_size) {
    return count * std::exp2(-0.5f * log_cohort_size);
  }

  // Counts the reuse of the keys that were seen before, and gives every key a new class. `parent`
  // is the key that precedes them.
  void record_accessed(std::span<const KeyHash> keys, KeyHash parent) {
    std::vector<HistoryRecord*> records(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      if (i + kPrefetchDistance < keys.size()) history_.prefetch(keys[i + kPrefetchDistance]);
      records[i] = &history_.find_or_add(keys[i], now_);
    }
    repair_history(records);

    size_t new_keys = 0;
    HistoryRecord last_reused{};  // It is from the conversation's previous turn.
    for_each_cohort(records, [&](Records cohort, HistoryRecord old) {
      if (!old.access_count) {
        new_keys += cohort.size();
      } else if (old.stamp.age(now_) > 0) {
        histogram_.add_reuse(old.stamp, weight(cohort.size(), old.log_cohort_size), now_);
        last_reused = old;
      }
    });

    // A request that branches off a popular prefix, such as a system prompt, starts a conversation.
    const bool is_first_turn =
        last_reused.access_count == HistoryRecord::kMaxAccessCount && new_keys > 0;
    int log_gap = 0;
    if (!last_reused.access_count) {
      log_gap = log_gap_of(parent);
    } else if (!is_first_turn) {
      log_gap = measure_log_gap(last_reused);
    }

    const int new_blocks_level = std::min(floor_log2(new_keys), ReuseClass::kGeneratedLevel - 1);
    for_each_cohort(records, [&](Records cohort, HistoryRecord old) {
      const int access_count = std::min<int>(old.access_count + 1, HistoryRecord::kMaxAccessCount);
      stamp_cohort(cohort, new_blocks_level, access_count, log_gap);
    });
    const size_t anchors = std::min(kAnchorsPerPrompt, records.size());
    for (HistoryRecord* record : std::span(records).last(anchors)) record->is_anchor = true;
  }

  // Takes keys of a request that is counted already. The history knows those of its prompt, so the
  // unknown ones at the end are blocks that it has generated.
  void record_generated(std::span<const KeyHash> keys, KeyHash parent) {
    size_t known = keys.size();
    while (known && !history_.find(keys[known - 1])) --known;
    if (known == keys.size()) return;
    const int log_gap = log_gap_of(known ? keys[known - 1] : parent);
    std::vector<HistoryRecord*> records;
    for (KeyHash hash : keys.subspan(known)) records.push_back(&history_.find_or_add(hash, now_));
    stamp_cohort(records, ReuseClass::kGeneratedLevel, 1, log_gap);
  }

  // Corrects the lossy history's errors along one prompt. A key was seen if its child was, so the
  // anchors at a prompt's end restore the other keys long after those are forgotten. One known key
  // among unknown ones is a collision of tags.
  static void repair_history(Records records) {
    for (size_t end = records.size(); end > 0; --end) {
      const size_t i = end - 1;
      HistoryRecord& record = *records[i];
      const bool has_seen_child = end < records.size() && records[i + 1]->access_count;
      if (has_seen_child && !record.access_count) {
        const uint16_t own_tag = record.tag;
        record = *records[i + 1];
        record.tag = own_tag;
      } else if (!has_seen_child && i > 0 && !records[i - 1]->access_count) {
        record.access_count = 0;
      }
    }
  }

  void stamp_cohort(Records cohort, int new_blocks_level, int access_count, int log_gap) {
    const ReuseClass reuse_class{{new_blocks_level, floor_log2(access_count), gap_level(log_gap)}};
    const AccessStamp stamp = AccessStamp::at(now_, reuse_class.number());
    const int log_size = std::min(floor_log2(cohort.size()), kMaxLogCohortSize);
    for (HistoryRecord* record : cohort) {
      *record = {.stamp = stamp,
                 .tag = record->tag,
                 .is_anchor = false,
                 .log_gap = uint8_t(log_gap),
                 .access_count = uint8_t(access_count),
                 .log_cohort_size = uint8_t(log_size)};
    }
    histogram_.add_idle(stamp, weight(cohort.size(), log_size), now_);
  }

  // Calls `visit` with each run of records from one cohort, and a copy of the run's first record.
  template <class Visitor>
  static void for_each_cohort(Records records, Visitor visit) {
    size_t end = 0;
    for (size_t first = 0; first < records.size(); first = end) {
      const HistoryRecord record = *records[first];
      while (end < records.size() && records[end]->has_same_cohort(record)) ++end;
      visit(records.subspan(first, end - first), record);
    }
  }

  int log_gap_of(KeyHash hash) {
    const HistoryRecord* record = hash ? history_.find(hash) : nullptr;
    return record ? record->log_gap : 0;
  }

  // Returns the turn gap that has just ended, averaged with the conversation's earlier ones. It
  // also updates the mean over all conversations.
  int measure_log_gap(const HistoryRecord& previous_turn) {
    int log_gap = 1 + kGapStepsPerDoubling * std::log2(1.f + previous_turn.stamp.age(now_));
    if (previous_turn.log_gap) log_gap = (log_gap + previous_turn.log_gap + 1) / 2;
    gap_count_ = std::min(gap_count_ + 1, kGapsInMean);
    mean_log_gap_ += (log_gap - mean_log_gap_) / gap_count_;
    return log_gap;
  }

  // One level for each doubling of the gap, with the mean in the middle of level 2.
  int gap_level(int log_gap) const {
    if (!log_gap) return ReuseClass::kUnknownGapLevel;
    const int level = (log_gap - mean_log_gap_) / kGapStepsPerDoubling + 2.5f;
    return std::clamp(level, 0, ReuseClass::kUnknownGapLevel - 1);
  }

  AccessHistory history_;
  ReuseHistogram histogram_;
  HitDensity density_;
  uint32_t now_ = 0;
  float mean_log_gap_ = 0;  // A moving average of about the last gap_count_ gaps.
  int gap_count_ = 0;
};

}  // namespace kvpool
