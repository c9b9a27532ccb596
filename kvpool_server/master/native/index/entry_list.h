// A list of entries whose links are in the entries themselves.
#pragma once

#include "kvpool_server/master/native/index/index.h"

namespace kvpool {

// A doubly linked list, from its oldest entry to its newest. An entry is in at most one such list.
class EntryList {
 public:
  explicit EntryList(Index& index) : index_(&index) {}

  // Returns kNoEntry if the list is empty.
  EntryId oldest() const { return oldest_; }

  // These two take an entry that is in no list.
  void add_as_newest(EntryId id) { insert_between(id, newest_, kNoEntry); }
  void add_as_oldest(EntryId id) { insert_between(id, kNoEntry, oldest_); }

  // Does nothing if the entry is in no list.
  void remove(EntryId id) {
    Entry& entry = (*index_)[id];
    if (!entry.is_in_list) return;
    link_after(entry.older) = entry.newer;
    link_before(entry.newer) = entry.older;
    entry.is_in_list = false;
  }

 private:
  // The link to the next newer entry, and to the next older. kNoEntry stands for the list's ends.
  EntryId& link_after(EntryId id) { return id ? (*index_)[id].newer : oldest_; }
  EntryId& link_before(EntryId id) { return id ? (*index_)[id].older : newest_; }

  void insert_between(EntryId id, EntryId older, EntryId newer) {
    Entry& entry = (*index_)[id];
    entry.is_in_list = true;
    entry.older = older;
    entry.newer = newer;
    link_after(older) = id;
    link_before(newer) = id;
  }

  Index* index_;
  EntryId oldest_ = kNoEntry;
  EntryId newest_ = kNoEntry;
};

}  // namespace kvpool
