// Prefix-aware LRU: chooses which stored block leaves next.
#pragma once

#include "index.h"

namespace kvpool {

// A block is of no use without its ancestors, so only one with no holds is ever chosen. One that
// reaches the cold end while held steps out of the queue, and returns there when it is let go.
// That ranks a head with its most recent tail, without walking the chain at every use.
//
// Every touch comes with a lease of one length, so leased blocks are the last here anyway.
class Recency {
 public:
  explicit Recency(Index& index) : index_(index) {}

  void touch(EntryId id) {
    remove(id);
    link(id, hottest_, kNone);
  }

  // Call when a stored entry's holds reach zero.
  void let_go(EntryId id) {
    if (!index_[id].queue) link(id, kNone, coldest_);
  }

  void remove(EntryId id) {
    Entry& entry = index_[id];
    if (!entry.queue) return;
    (entry.colder ? index_[entry.colder].hotter : coldest_) = entry.hotter;
    (entry.hotter ? index_[entry.hotter].colder : hottest_) = entry.colder;
    entry.queue = 0;
  }

  EntryId victim() {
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
};

}  // namespace kvpool
