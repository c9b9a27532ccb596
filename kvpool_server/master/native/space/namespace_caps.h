// Counts what each namespace holds in one tier, and chooses the victims of one that is at its cap.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "kvpool_server/master/native/index/index.h"
#include "kvpool_server/master/native/index/recency_list.h"

namespace kvpool {

// What one namespace holds in one tier. Unfinished blocks are counted, and replicas are not.
struct NamespaceUsage {
  uint64_t blocks = 0;
  uint64_t bytes = 0;
  uint64_t cap_bytes = 0;  // 0: no cap.
};

// The usage and cap of every namespace. One with a cap also has an LRU list of its own blocks.
class NamespaceCaps {
 public:
  explicit NamespaceCaps(const Index& index) : index_(index) {}

  NamespaceUsage usage(NamespaceNumber ns) const {
    return ns < accounts_.size() ? accounts_[ns].usage : NamespaceUsage{};
  }

  // Starts the namespace's LRU list afresh. The caller must then pass each block that is stored
  // already to add_as_oldest().
  void set_cap(NamespaceNumber ns, uint64_t cap_bytes) {
    Account& account = account_of(ns);
    account.usage.cap_bytes = cap_bytes;
    account.lru = cap_bytes ? std::make_unique<RecencyList>() : nullptr;
  }

  void count_added(NamespaceNumber ns, uint64_t bytes) {
    NamespaceUsage& usage = account_of(ns).usage;
    ++usage.blocks;
    usage.bytes += bytes;
  }

  void count_removed(NamespaceNumber ns, uint64_t bytes) {
    NamespaceUsage& usage = account_of(ns).usage;
    --usage.blocks;
    usage.bytes -= bytes;
  }

  void count_eviction(NamespaceNumber ns) { ++account_of(ns).evictions; }

  // Returns the namespace's evictions since the last call.
  uint64_t take_evictions(NamespaceNumber ns) { return std::exchange(account_of(ns).evictions, 0); }

  // These three take a stored entry, and do nothing if its namespace has no cap.
  void touch(EntryId id) {
    if (RecencyList* lru = lru_of(id)) lru->touch(id);
  }
  void add_as_oldest(EntryId id) {
    if (RecencyList* lru = lru_of(id)) lru->add_as_oldest(id);
  }
  void remove(EntryId id) {
    if (RecencyList* lru = lru_of(id)) lru->remove(id);
  }

  // The oldest block with no references in a namespace that has a cap, or kNoEntry. As in
  // LruEvictor, a block with references leaves the list until the last one is released.
  EntryId victim(NamespaceNumber ns) {
    RecencyList& lru = *accounts_[ns].lru;
    while (lru.oldest() && index_[lru.oldest()].ref_count) lru.remove(lru.oldest());
    return lru.oldest();
  }

 private:
  struct Account {
    NamespaceUsage usage;
    uint64_t evictions = 0;
    std::unique_ptr<RecencyList> lru;  // Only with a cap.
  };

  Account& account_of(NamespaceNumber ns) {
    if (ns >= accounts_.size()) accounts_.resize(ns + 1);
    return accounts_[ns];
  }

  RecencyList* lru_of(EntryId id) { return accounts_[index_[id].ns].lru.get(); }

  const Index& index_;
  std::vector<Account> accounts_;  // By namespace number.
};

}  // namespace kvpool
