// Counts each entry's retained children, and lists the breaks in retained prefixes.
#pragma once

#include <algorithm>
#include <set>
#include <unordered_map>

#include "kvpool_server/master/native/index/entry.h"

namespace kvpool {

// A break is an entry that has a retained child and is not retained itself. That is so once its
// block has expired, been purged or been lost with its segment.
class RetainedChildren {
 public:
  bool contains(EntryId parent) const { return by_parent_.contains(parent); }
  const std::set<EntryId>& breaks() const { return breaks_; }

  // The latest end that the retention of any of its children has had.
  uint64_t until_ms(EntryId parent) const { return by_parent_.at(parent).until_ms; }

  void add(EntryId parent, bool is_parent_retained, uint64_t until_ms) {
    Children& children = by_parent_[parent];
    ++children.count;
    children.until_ms = std::max(children.until_ms, until_ms);
    if (parent && !is_parent_retained) breaks_.insert(parent);
  }

  void remove(EntryId parent) {
    if (--by_parent_.at(parent).count > 0) return;
    by_parent_.erase(parent);
    breaks_.erase(parent);
  }

  void on_retention_changed(EntryId id, bool is_retained) {
    if (is_retained) {
      breaks_.erase(id);
    } else if (contains(id)) {
      breaks_.insert(id);
    }
  }

 private:
  struct Children {
    uint32_t count = 0;
    uint64_t until_ms = 0;
  };

  std::unordered_map<EntryId, Children> by_parent_;
  std::set<EntryId> breaks_;
};

}  // namespace kvpool
