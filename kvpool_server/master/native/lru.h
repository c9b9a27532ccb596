// Prefix-aware LRU: chooses which stored block leaves next.
#pragma once

#include "eviction.h"

namespace kvpool {

// A block that reaches the cold end while held steps out of the queue, and returns there when it
// is let go. That ranks a head with its most recent tail, without walking the chain at every use.
class Lru final : public Eviction {
 public:
  Lru(Index& index, const Leases& leases) : index_(index), leases_(leases) {}

  void observe(const Use& use) override { now_ = use.now; }
  Mark mark(Print) override { return Mark::at(now_, 0); }
  float rank(Mark mark) const override { return -float(mark.age(now_)); }

  void touch(EntryId id) override {
    remove(id);
    link(id, kMain, ends_[kMain].hottest, kNone);
  }

  void hold(EntryId) override {}

  void let_go(EntryId id) override {
    if (index_[id].queue == kOut) link(id, kMain, kNone, ends_[kMain].coldest);
  }

  void remove(EntryId id) override {
    Entry& entry = index_[id];
    if (entry.queue == kOut) return;
    (entry.colder ? index_[entry.colder].hotter : ends_[entry.queue].coldest) = entry.hotter;
    (entry.hotter ? index_[entry.hotter].colder : ends_[entry.queue].hottest) = entry.colder;
    entry.queue = kOut;
  }

  EntryId victim() override {
    for (;;) {
      EntryId id = ends_[kMain].coldest, spared = ends_[kSpared].coldest;
      if (spared && (!id || !leases_.covers(index_[spared]))) id = spared;
      if (!id) return kNone;
      if (!index_[id].holds && (id == spared || !leases_.covers(index_[id]))) return id;
      remove(id);
      if (!index_[id].holds) spare(id);
    }
  }

 private:
  enum Queue : uint8_t { kOut, kMain, kSpared };

  struct Ends {
    EntryId coldest = kNone, hottest = kNone;
  };

  // Keeps a parent whose child has just left ahead of blocks that were leased after it.
  void spare(EntryId id) {
    EntryId coldest = ends_[kSpared].coldest;
    if (coldest && index_[id].lease_end < index_[coldest].lease_end)
      link(id, kSpared, kNone, coldest);
    else
      link(id, kSpared, ends_[kSpared].hottest, kNone);
  }

  void link(EntryId id, Queue queue, EntryId colder, EntryId hotter) {
    Entry& entry = index_[id];
    entry.queue = queue, entry.colder = colder, entry.hotter = hotter;
    (colder ? index_[colder].hotter : ends_[queue].coldest) = id;
    (hotter ? index_[hotter].colder : ends_[queue].hottest) = id;
  }

  Index& index_;
  const Leases& leases_;
  Ends ends_[3];
  uint32_t now_ = 0;
};

}  // namespace kvpool
