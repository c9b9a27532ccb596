// The LRU eviction policy, which never evicts a block before its descendants.
#pragma once

#include <cmath>
#include <vector>

#include "kvpool_server/master/native/eviction/evictor.h"
#include "kvpool_server/master/native/index/entry_list.h"

namespace kvpool {

// Evicts a segment's least recently used block that has no references.
//
// A block that reaches the old end while it has references leaves the list, and returns at that end
// when the last one is released. So a prompt's head ranks with its most recently used tail, without
// a walk up the chain at every access.
//
// Every touch comes with a lease of the same length, so leased blocks are the last here anyway.
class LruEvictor final : public Evictor {
 public:
  // `call_count` is the clock of Entry::used_at.
  LruEvictor(Index& index, const uint32_t& call_count) : index_(index), call_count_(call_count) {}

  void add_segment(SegmentSlot slot) override {
    if (slot >= lists_.size()) lists_.resize(slot + 1, EntryList(index_));
  }

  void observe(const Access& access) override { now_ = access.now; }
  AccessStamp stamp(KeyHash) override { return AccessStamp::at(now_, 0); }
  float rank(AccessStamp stamp) const override { return -float(stamp.age(now_)); }

  void touch(EntryId id) override {
    remove(id);
    list_of(id).add_as_newest(id);
  }

  void on_referenced(EntryId) override {}

  void on_unreferenced(EntryId id) override {
    if (!index_[id].is_in_list) list_of(id).add_as_oldest(id);
  }

  void remove(EntryId id) override { list_of(id).remove(id); }

  EntryId victim(SegmentSlot slot) override {
    EntryList& list = lists_[slot];
    while (list.oldest() && index_[list.oldest()].ref_count) list.remove(list.oldest());
    return list.oldest();
  }

  float cost(EntryId victim) override {
    const uint32_t age = call_count_ - index_[victim].used_at;
    return std::log(1.f + age) / std::log(kSimilarAge);
  }

 private:
  // A block that is this fraction as old as another costs one unit more to evict.
  static constexpr float kSimilarAge = 0.7f;

  EntryList& list_of(EntryId id) { return lists_[index_[id].slot]; }

  Index& index_;
  const uint32_t& call_count_;
  std::vector<EntryList> lists_;  // By slot.
  uint32_t now_ = 0;
};

}  // namespace kvpool
