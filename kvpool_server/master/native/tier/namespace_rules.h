// The caps, quotas and default lifetimes that apply to each namespace.
#pragma once

#include <map>
#include <vector>

#include "kvpool_server/master/native/tier/tier.h"

namespace kvpool {

// What the master has been told of namespaces and tenants. It passes caps on to the two tiers.
//
// A function that returns true has changed the rules of blocks that may be stored already. The
// caller must then begin a sweep.
class NamespaceRules {
 public:
  NamespaceRules(Tier& memory, Tier& disk, const NamespaceRegistry& namespaces)
      : memory_(memory), disk_(disk), namespaces_(namespaces) {}

  // The cap of a namespace that set_namespace() has not named, since its fields are not known.
  uint64_t default_cap_bytes = 0;
  uint64_t default_ttl_ms = 0;  // 0: blocks do not expire.

  // The cap applies to each tier separately. 0 means none.
  bool set_namespace(const NamespaceId& id, uint64_t cap_bytes, TenantNumber tenant) {
    const NamespaceNumber ns = namespaces_.find(id);
    // The blocks of a namespace stay with the first tenant whose lists they have entered.
    if (const TenantNumber first = memory_.caps().tenant_of(ns)) tenant = first;
    by_id_[id] = {cap_bytes, tenant};
    const bool is_changed =
        ns != kUnknownNamespace &&
        (memory_.caps().tenant_of(ns) != tenant || memory_.caps().usage(ns).cap_bytes != cap_bytes);
    if (is_changed) apply(ns);
    return is_changed;
  }

  // Its rules stay in force for as long as the namespace has blocks.
  void forget_namespace(const NamespaceId& id) { by_id_.erase(id); }

  // Each figure may be 0, for none.
  void set_tenant(TenantNumber tenant, uint64_t memory_bytes, uint64_t disk_bytes,
                  uint64_t ttl_ms) {
    memory_.caps().set_quota(tenant, memory_bytes);
    disk_.caps().set_quota(tenant, disk_bytes);
    if (tenant >= ttls_ms_.size()) ttls_ms_.resize(tenant + 1);
    ttls_ms_[tenant] = ttl_ms;
  }

  // Call it when a namespace gets its number.
  void apply(NamespaceNumber ns) {
    const auto found = by_id_.find(namespaces_.id(ns));
    const Rule rule = found == by_id_.end() ? Rule{default_cap_bytes, kNoTenant} : found->second;
    for (Tier* tier : {&memory_, &disk_}) {
      tier->caps().set_cap(ns, rule.cap_bytes);
      tier->caps().set_tenant(ns, rule.tenant);
    }
  }

  // When a block that is supplied now expires. With a `ttl_ms` of 0, the default applies.
  uint64_t expiry_ms(NamespaceNumber ns, uint64_t ttl_ms) const {
    const TenantNumber tenant = memory_.caps().tenant_of(ns);
    if (!ttl_ms && tenant < ttls_ms_.size()) ttl_ms = ttls_ms_[tenant];
    if (!ttl_ms) ttl_ms = default_ttl_ms;
    return ttl_ms ? (memory_.labels().now_ms() + ttl_ms) & ~rounding_mask(ttl_ms) : Label::kNever;
  }

  // For a block that was stored before its namespace had a default lifetime. It starts now.
  LabelId with_default_expiry(NamespaceNumber ns, LabelId id) {
    LabelTable& labels = memory_.labels();
    const uint64_t expires_ms = expiry_ms(ns, 0);
    if (expires_ms == Label::kNever || labels[id].expires_ms != Label::kNever) return id;
    Label label = labels[id];
    label.expires_ms = expires_ms;
    return labels.intern(label);
  }

  // A deadline is rounded by under 1% of its duration, so that requests share labels, and a prompt
  // that is supplied again and again is seldom logged again.
  static uint64_t rounding_mask(uint64_t duration_ms) {
    return std::bit_floor(duration_ms / 128 | 1) - 1;
  }

 private:
  struct Rule {
    uint64_t cap_bytes;
    TenantNumber tenant;
  };

  Tier& memory_;
  Tier& disk_;
  const NamespaceRegistry& namespaces_;
  std::map<NamespaceId, Rule> by_id_;
  std::vector<uint64_t> ttls_ms_;  // By tenant.
};

}  // namespace kvpool
