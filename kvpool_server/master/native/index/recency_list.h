// Some entries in the order of their last use, at no cost to the entries that are not among them.
#pragma once

#include <list>
#include <unordered_map>

#include "kvpool_server/master/native/index/index.h"

namespace kvpool {

class Recency {
 public:
  EntryId coldest() const { return order_.empty() ? kNone : order_.front(); }

  void touch(EntryId id) {
    remove(id);
    places_[id] = order_.insert(order_.end(), id);
  }

  // As the coldest, unless it is here already.
  void include(EntryId id) {
    if (!places_.contains(id)) places_[id] = order_.insert(order_.begin(), id);
  }

  void remove(EntryId id) {
    if (auto place = places_.extract(id)) order_.erase(place.mapped());
  }

 private:
  std::list<EntryId> order_;
  std::unordered_map<EntryId, std::list<EntryId>::iterator> places_;
};

}  // namespace kvpool
