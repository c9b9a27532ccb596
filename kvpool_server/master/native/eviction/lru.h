// The LRU eviction policy, which never evicts a block before its descendants.
#pragma once

#include "kvpool_server/master/native/eviction/evictor.h"
#include "kvpool_server/master/native/index/index.h"

namespace kvpool {

// Evicts the least recently used block that has no references. The list's links are in the entries.
//
// A block that reaches the old end while it has references leaves the list, and returns at that end
// when the last one is released. So a prompt's head ranks with its most recently used tail, without
// a walk up the chain at every access.
//
// Every touch comes with a lease of the same length, so leased blocks are the last here anyway.
class LruEvictor final : public Evictor {
 public:
  explicit LruEvictor(Index& index) : index_(index) {}

  void observe(const Access& access) override { now_ = access.now; }
  AccessStamp stamp(KeyHash) override { return AccessStamp::at(now_, 0); }
  float rank(AccessStamp stamp) const override { return -float(stamp.age(now_)); }

  void touch(EntryId id) override {
    remove(id);
    insert_between(id, newest_, kNoEntry);
  }

  void on_referenced(EntryId) override {}

  void on_unreferenced(EntryId id) override {
    if (!index_[id].is_in_lru_list) insert_between(id, kNoEntry, oldest_);
  }

  void remove(EntryId id) override {
    Entry& entry = index_[id];
    if (!entry.is_in_lru_list) return;
    link_after(entry.older) = entry.newer;
    link_before(entry.newer) = entry.older;
    entry.is_in_lru_list = false;
  }

  EntryId victim() override {
    while (oldest_ && index_[oldest_].ref_count) remove(oldest_);
    return oldest_;
  }

 private:
  // The link to the next newer entry, and to the next older. kNoEntry stands for the list's ends.
  EntryId& link_after(EntryId id) { return id ? index_[id].newer : oldest_; }
  EntryId& link_before(EntryId id) { return id ? index_[id].older : newest_; }

  void insert_between(EntryId id, EntryId older, EntryId newer) {
    Entry& entry = index_[id];
    entry.is_in_lru_list = true;
    entry.older = older;
    entry.newer = newer;
    link_after(older) = id;
    link_before(newer) = id;
  }

  Index& index_;
  EntryId oldest_ = kNoEntry;
  EntryId newest_ = kNoEntry;
  uint32_t now_ = 0;
};

}  // namespace kvpool
