// Adds the blocks of a segment's inventory to its tier.
#pragma once

#include <algorithm>
#include <span>

#include "kvpool_server/master/native/tier/namespace_rules.h"

namespace kvpool {

// The tags that were purged while a segment was away.
struct PurgedTags {
  std::span<const TagDigest> digests;  // Sorted.
  bool is_any = false;                 // They are no longer known, so each tag may be among them.

  bool covers(const Supplier& supplier) const {
    return std::ranges::any_of(supplier.tags, [&](const Tag& tag) {
      return is_any || std::ranges::binary_search(digests, digest_of(tag));
    });
  }
};

// The recovery of one part of one inventory.
class Recovery {
 public:
  Recovery(Tier& tier, SegmentSlot slot, SegmentLogs& logs, NamespaceRules& rules,
           const PurgedTags& purged)
      : tier_(tier), logs_(logs), rules_(rules), purged_(purged), place_{slot, {}} {}

  // Takes one block's records. `number_of(id)` numbers a namespace. Returns false if the block is
  // malformed, expired, purged or not needed.
  bool add(std::span<const LedgerRecord> records, auto number_of) {
    const LedgerRecord& first = records[0];
    if (!read_block(records, place_.extents, label_)) return false;
    LabelTable& labels = tier_.labels();
    LabelId stored = first.flags & LedgerRecord::kIsSearchable ? kPlainLabel : kUnsearchableLabel;
    LabelId current = stored;
    if (first.extent_count & LedgerRecord::kHasLabel) {
      stored = labels.intern(label_);
      if (records.size() != place_.extents.size() + label_record_count(labels, stored))
        return false;
      std::erase_if(label_.suppliers, [&](const Supplier& each) { return purged_.covers(each); });
      if (label_.suppliers.empty() || labels.is_expired(stored)) return false;
      current = labels.intern(label_);
    }
    if (!tier_.segments().allocate_at(place_, first.size)) return false;
    const NamespaceNumber ns = number_of(first.namespace_id);
    current = rules_.with_default_expiry(ns, current);
    BlockDescription block{ns,         first.key, std::nullopt,     first.write_id,
                           first.size, current,   kUnknownSuppliers};
    if (first.flags & LedgerRecord::kHasParent) block.parent = first.parent;
    if (current != stored) logs_.log_commit(place_.slot, block, place_.extents, stored);
    if (tier_.adopt(block, place_, /*is_recovered=*/true)) return true;
    if (current != stored) logs_.log_free(place_.slot, place_.extents, current);
    tier_.segments().free(place_.slot, place_.extents);
    return false;
  }

 private:
  Tier& tier_;
  SegmentLogs& logs_;
  NamespaceRules& rules_;
  const PurgedTags& purged_;
  Place place_;
  Label label_;
};

}  // namespace kvpool
