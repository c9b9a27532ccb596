// Prefix-aware LRU: chooses which stored block leaves next.
#pragma once

#include "kvpool_server/master/native/eviction/eviction.h"

namespace kvpool {

// A block that reaches the cold end while held steps out of the queue, and returns there when it
// is let go. That ranks a head with its most recent tail, without walking the chain at every use.
// Every touch comes with a lease of one length, so leased blocks are the last here anyway.
class Lru final : public Eviction {
 public:
  explicit Lru(Index& index) : index_(index) {}

  void observe(const Use& use) override { now_ = use.now; }
  Mark mark(Print) override { return Mark::at(now_, 0); }
  float rank(Mark mark) const override { return -float(mark.age(now_)); }

  void touch(EntryId id) override {
    remove(id);
    link(id, hottest_, kNone);
  }

  void hold(EntryId) override {}

  void let_go(EntryId id) override {
    if (!index_[id].queue) link(id, kNone, coldest_);
  }

  void remove(EntryId id) override {
    Entry& entry = index_[id];
    if (!entry.queue) return;
    (entry.colder ? index_[entry.colder].hotter : coldest_) = entry.hotter;
    (entry.hotter ? index_[entry.hotter].colder : hottest_) = entry.colder;
    entry.queue = 0;
  }

  EntryId victim() override {
    while (coldest_ && index_[coldest_].holds) remove(coldest_);
    return coldest_;
  }

 private:
  void link(EntryId id, EntryId colder, EntryId hotter) {
    Entry& entry = index_[id];
    entry.queue = 1, entry.colder = colder, entry.hotter = hotter;
    (colder ? index_[colder].hotter : coldest_) = id;
    (hotter ? index_[hotter].colder : hottest_) = id;
  }

  Index& index_;
  EntryId coldest_ = kNone, hottest_ = kNone;
  uint32_t now_ = 0;
};

}  // namespace kvpool
