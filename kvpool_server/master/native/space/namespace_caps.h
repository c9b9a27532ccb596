// Counts what each namespace and tenant holds in one tier, and chooses the victims of one that is
// at its cap. A tenant's cap is called its quota.
#pragma once

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "kvpool_server/master/native/index/index.h"
#include "kvpool_server/master/native/index/recency_list.h"

namespace kvpool {

// The master numbers the tenants that have a quota. All other namespaces belong to kNoTenant.
using TenantNumber = uint32_t;
constexpr TenantNumber kNoTenant = 0;

// What some namespaces hold in one tier. Unfinished blocks are counted, and replicas are not.
struct NamespaceUsage {
  uint64_t blocks = 0;
  uint64_t bytes = 0;
  uint64_t retained_bytes = 0;
  uint64_t cap_bytes = 0;  // 0: no cap.
};

// The usage of one namespace or one tenant. With a cap, it also has an LRU list of its own blocks.
struct Account {
  NamespaceUsage usage;
  std::unique_ptr<RecencyList> lru;

  bool has_room_for(uint64_t bytes) const {
    return !usage.cap_bytes || usage.bytes + bytes <= usage.cap_bytes;
  }
};

// The accounts of one tier. After a call that gives blocks a new cap, the caller must pass each
// stored block to add_as_oldest().
class NamespaceCaps {
 public:
  explicit NamespaceCaps(const Index& index) : index_(index) {}

  NamespaceUsage usage(NamespaceNumber ns) const {
    return ns < namespaces_.size() ? namespaces_[ns].account.usage : NamespaceUsage{};
  }

  uint64_t retained_bytes() const { return retained_bytes_; }
  std::vector<Account>& tenants() { return tenants_; }

  // The two accounts in which a namespace's blocks count: its own, and its tenant's.
  std::array<Account*, 2> accounts_of(NamespaceNumber ns) {
    NamespaceRow& row = row_of(ns);
    return {&row.account, &tenants_[row.tenant]};
  }

  bool has_room_for(NamespaceNumber ns, uint64_t bytes) {
    const auto [own, tenants] = accounts_of(ns);
    return own->has_room_for(bytes) && tenants->has_room_for(bytes);
  }

  void set_cap(NamespaceNumber ns, uint64_t cap_bytes) { apply_cap(row_of(ns).account, cap_bytes); }

  void set_quota(TenantNumber tenant, uint64_t quota_bytes) {
    if (tenant >= tenants_.size()) tenants_.resize(tenant + 1);
    apply_cap(tenants_[tenant], quota_bytes);
  }

  // A namespace that has blocks may leave only a tenant that has no quota.
  void set_tenant(NamespaceNumber ns, TenantNumber tenant) {
    if (tenant >= tenants_.size()) tenants_.resize(tenant + 1);
    NamespaceRow& row = row_of(ns);
    NamespaceUsage &from = tenants_[row.tenant].usage, &to = tenants_[tenant].usage;
    for (auto figure :
         {&NamespaceUsage::blocks, &NamespaceUsage::bytes, &NamespaceUsage::retained_bytes}) {
      from.*figure -= row.account.usage.*figure;
      to.*figure += row.account.usage.*figure;
    }
    row.tenant = tenant;
  }

  TenantNumber tenant_of(NamespaceNumber ns) const {
    return ns < namespaces_.size() ? namespaces_[ns].tenant : kNoTenant;
  }

  void count_added(NamespaceNumber ns, uint64_t bytes) {
    for (Account* account : accounts_of(ns)) {
      ++account->usage.blocks;
      account->usage.bytes += bytes;
    }
  }

  void count_removed(NamespaceNumber ns, uint64_t bytes) {
    for (Account* account : accounts_of(ns)) {
      --account->usage.blocks;
      account->usage.bytes -= bytes;
    }
  }

  // `bytes` is negative for a block that is no longer retained.
  void count_retained(NamespaceNumber ns, int64_t bytes) {
    retained_bytes_ += bytes;
    for (Account* account : accounts_of(ns)) account->usage.retained_bytes += bytes;
  }

  void count_eviction(NamespaceNumber ns) { ++row_of(ns).evictions; }

  // Returns the namespace's evictions since the last call.
  uint64_t take_evictions(NamespaceNumber ns) { return std::exchange(row_of(ns).evictions, 0); }

  // These three take a stored entry, and do nothing if it is under no cap.
  void touch(EntryId id) { for_each_list(id, &RecencyList::touch); }
  void add_as_oldest(EntryId id) { for_each_list(id, &RecencyList::add_as_oldest); }
  void remove(EntryId id) { for_each_list(id, &RecencyList::remove); }

  // The oldest block with no references in an account that has a cap, or kNoEntry. As in
  // LruEvictor, a block with references leaves the list until the last one is released.
  EntryId victim(Account& account) {
    RecencyList& lru = *account.lru;
    while (lru.oldest() && index_[lru.oldest()].ref_count) lru.remove(lru.oldest());
    return lru.oldest();
  }

 private:
  struct NamespaceRow {
    Account account;
    TenantNumber tenant = kNoTenant;
    uint64_t evictions = 0;
  };

  NamespaceRow& row_of(NamespaceNumber ns) {
    if (ns >= namespaces_.size()) namespaces_.resize(ns + 1);
    return namespaces_[ns];
  }

  void apply_cap(Account& account, uint64_t cap_bytes) {
    account.usage.cap_bytes = cap_bytes;
    if (bool(cap_bytes) == bool(account.lru)) return;
    account.lru = cap_bytes ? std::make_unique<RecencyList>() : nullptr;
    list_count_ += cap_bytes ? 1 : -1;
  }

  void for_each_list(EntryId id, void (RecencyList::*change)(EntryId)) {
    if (!list_count_) return;
    for (Account* account : accounts_of(index_[id].ns)) {
      if (account->lru) (*account->lru.*change)(id);
    }
  }

  const Index& index_;
  std::vector<NamespaceRow> namespaces_;                    // By number.
  std::vector<Account> tenants_ = std::vector<Account>(1);  // By number.
  int list_count_ = 0;
  uint64_t retained_bytes_ = 0;
};

}  // namespace kvpool
