// A list of some entries, in the order of their last use.
#pragma once

#include <list>
#include <unordered_map>

#include "kvpool_server/master/native/index/entry.h"

namespace kvpool {

// An LRU list that is kept outside the entries, so that those which are not in it cost nothing.
class RecencyList {
 public:
  // Returns kNoEntry if the list is empty.
  EntryId oldest() const { return order_.empty() ? kNoEntry : order_.front(); }

  // Makes the entry the newest, and adds it if it is absent.
  void touch(EntryId id) {
    remove(id);
    positions_[id] = order_.insert(order_.end(), id);
  }

  // Does nothing if the entry is in the list already.
  void add_as_oldest(EntryId id) {
    if (!positions_.contains(id)) positions_[id] = order_.insert(order_.begin(), id);
  }

  void remove(EntryId id) {
    const auto position = positions_.find(id);
    if (position == positions_.end()) return;
    order_.erase(position->second);
    positions_.erase(position);
  }

 private:
  std::list<EntryId> order_;  // The oldest first.
  std::unordered_map<EntryId, std::list<EntryId>::iterator> positions_;
};

}  // namespace kvpool
