// Gives each key that a request uses a kind, and ranks keys by how soon that kind comes back.
#pragma once

#include "kvpool_server/master/native/eviction/density.h"
#include "kvpool_server/master/native/eviction/history.h"

namespace kvpool {

// It learns from the requests alone, so what the pool happens to hold cannot bias it.
class Forecast {
 public:
  void observe(const Use& use, size_t blocks) {
    history_.fit(blocks, use.prints.size());
    if (use.now != now_) {
      waits_.tick(now_ = use.now);
      if (now_ % kLearnEvery == 0) density_.learn(waits_);
    }
    const std::span<const Print> prints = use.prints;
    add_generated(prints.first(use.first_new), use.parent);
    if (use.first_new == prints.size()) return;
    add_used(prints.subspan(use.first_new), use.first_new ? prints[use.first_new - 1] : use.parent);
  }

  Mark mark(Print print) {
    const Record* record = history_.find(print);
    return record ? record->mark : Mark::at(now_ - Mark::kMaxAge / 2, 0);
  }

  // Among equals, and so while nothing is learnt, the older ranks lower.
  float rank(Mark mark) const {
    return (density_.of(mark, now_) + 1e-20f) / (1 + 1e-6f * mark.age(now_));
  }

 private:
  using Record = History::Record;

  static constexpr uint32_t kLearnEvery = 128;
  static constexpr int kPaceSteps = 8;  // A record's pace is 1 + 8 log2(gap), or 0 for none.

  static int log2(size_t count) { return std::bit_width(count | 1) - 1; }

  // The blocks of a cohort mostly come back together, so n of them count as the root of n.
  static float weight(size_t count, int cohort_bits) {
    return count * std::exp2(-0.5f * cohort_bits);
  }

  // `before` is the key that precedes them.
  void add_used(std::span<const Print> prints, Print before) {
    std::vector<Record*> records(prints.size());
    for (size_t i = 0; i < prints.size(); ++i) {
      if (i + 8 < prints.size()) history_.prefetch(prints[i + 8]);
      records[i] = &history_.find_or_add(prints[i], now_);
    }
    repair(records);
    size_t unseen = 0;
    Record deepest{};  // Of those that come back. It speaks for the conversation.
    for_each_run(records, [&](std::span<Record*> run, Record old) {
      if (!old.uses) unseen += run.size();
      if (!old.uses || !old.mark.age(now_)) return;
      waits_.end(old.mark, weight(run.size(), old.cohort_bits), now_);
      deepest = old;
    });
    // To branch off a much used prefix, such as a system prompt, is to start a conversation.
    const bool is_first_turn = deepest.uses == History::kMostUses && unseen;
    const int pace = is_first_turn ? 0 : deepest.uses ? measure_pace(deepest) : pace_of(before);
    const int novelty = std::min(log2(unseen), Kind::kGenerated - 1);
    for_each_run(records, [&](std::span<Record*> run, Record old) {
      begin_wait(run, novelty, std::min<int>(old.uses + 1, History::kMostUses), pace);
    });
    for (Record* record : std::span(records).last(std::min<size_t>(2, records.size())))
      record->is_anchor = true;
  }

  // A key was seen if its child was. So a prompt's last two keys, kept as anchors, stand in for the
  // rest long after those are forgotten. One known key among unknown ones is a chance match.
  static void repair(std::span<Record*> records) {
    for (size_t i = records.size(); i--;) {
      Record& record = *records[i];
      const bool has_seen_child = i + 1 < records.size() && records[i + 1]->uses;
      if (has_seen_child && !record.uses) {
        const uint16_t tag = record.tag;
        record = *records[i + 1], record.tag = tag;
      } else if (!has_seen_child && i && !records[i - 1]->uses) {
        record.uses = 0;
      }
    }
  }

  // The keys of a request that is counted already are known, but for those that it has generated.
  void add_generated(std::span<const Print> prints, Print parent) {
    size_t known = prints.size();
    while (known && !history_.find(prints[known - 1])) --known;
    if (known == prints.size()) return;
    const int pace = pace_of(known ? prints[known - 1] : parent);
    std::vector<Record*> records;
    for (Print print : prints.subspan(known)) records.push_back(&history_.find_or_add(print, now_));
    begin_wait(records, Kind::kGenerated, 1, pace);
  }

  void begin_wait(std::span<Record*> cohort, int novelty, int uses, int pace) {
    const Mark mark = Mark::at(now_, Kind{{novelty, log2(uses), pace_level(pace)}}.number());
    const int bits = std::min(log2(cohort.size()), 15);
    for (Record* record : cohort)
      *record = {mark, record->tag, false, uint8_t(pace), uint8_t(uses), uint8_t(bits)};
    waits_.begin(mark, weight(cohort.size(), bits), now_);
  }

  template <class Visit>
  static void for_each_run(std::span<Record*> records, Visit visit) {
    for (size_t first = 0, end = 0; first < records.size(); first = end) {
      const Record record = *records[first];
      while (end < records.size() && records[end]->is_like(record)) ++end;
      visit(records.subspan(first, end - first), record);
    }
  }

  int pace_of(Print print) {
    const Record* record = print ? history_.find(print) : nullptr;
    return record ? record->pace : 0;
  }

  // The gap that has just ended, averaged with the earlier ones.
  int measure_pace(const Record& old) {
    int pace = 1 + kPaceSteps * std::log2(1.f + old.mark.age(now_));
    if (old.pace) pace = (pace + old.pace + 1) / 2;
    paces_ = std::min(paces_ + 1, 1000);
    mean_pace_ += (pace - mean_pace_) / paces_;
    return pace;
  }

  // One level for each doubling of the gap, with the mean in the middle of level 2.
  int pace_level(int pace) const {
    if (!pace) return Kind::kNoPace;
    return std::clamp<int>((pace - mean_pace_) / kPaceSteps + 2.5f, 0, Kind::kNoPace - 1);
  }

  History history_;
  Waits waits_;
  Density density_;
  uint32_t now_ = 0;
  float mean_pace_ = 0;  // Of about the last `paces_`.
  int paces_ = 0;
};

}  // namespace kvpool
