// Adds one request to the suppliers of the blocks that it names.
#pragma once

#include "kvpool_server/master/native/tier/namespace_rules.h"

namespace kvpool {

// What a request asks for its blocks.
struct BlockPolicy {
  std::vector<Tag> tags;
  uint64_t ttl_ms = 0;         // 0: the default.
  bool is_searchable = false;  // Its client would have sent any tags that the request had.
};

// The change that one call makes to the label of each of its blocks.
class Supply {
 public:
  Supply(LabelTable& labels, const NamespaceRules& rules, NamespaceNumber ns,
         const BlockPolicy& policy)
      : labels_(labels),
        own_(own_label(labels, rules.expiry_ms(ns, policy.ttl_ms), policy)),
        add_(labels, [this](Label& label) { label.add(labels_[own_]); }) {}
  Supply(const Supply&) = delete;

  // The label of a block that this request alone has supplied.
  LabelId label() const { return own_; }

  // Does nothing unless the entry is alive.
  void add_to(Tier& tier, EntryId id) {
    if (!tier.is_alive(id)) return;
    tier.count_supplier(id);
    if (const LabelId label = tier.entry(id).label; label != own_) tier.relabel(id, add_(label));
  }

 private:
  static LabelId own_label(LabelTable& labels, uint64_t expires_ms, const BlockPolicy& policy) {
    if (expires_ms == Label::kNever && policy.tags.empty()) {
      return policy.is_searchable ? kPlainLabel : kUnsearchableLabel;
    }
    Label label{.expires_ms = expires_ms, .is_unsearchable = !policy.is_searchable};
    label.suppliers[0].tags = policy.tags;
    std::ranges::sort(label.suppliers[0].tags);
    return labels.intern(label);
  }

  LabelTable& labels_;
  const LabelId own_;
  LabelChange add_;
};

}  // namespace kvpool
