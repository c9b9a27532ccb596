// Retains and releases the blocks of one tier, within the share that may be retained.
#pragma once

#include <ranges>
#include <vector>

#include "kvpool_server/master/native/tier/tier.h"

namespace kvpool {

// One call's view of a tier's retention. A retained block has a reference, so nothing evicts it.
//
// A block keeps its ancestors in the pool. So they are retained with it and released after it, and
// the count of retained bytes is all that a put cannot evict.
class Retention {
 public:
  // `pool_bytes` is the tier's capacity. The same share applies to each cap and quota.
  Retention(Tier& tier, double share, uint64_t pool_bytes)
      : tier_(tier),
        share_(share),
        pool_bytes_(pool_bytes),
        extend_(tier.labels(), [this](Label& label) { label.retained_until_ms = until_ms_; }),
        end_(tier.labels(), [](Label& label) { label.retained_until_ms = 0; }) {}
  Retention(const Retention&) = delete;

  // Whether a namespace may have so many more bytes retained.
  bool has_room(NamespaceNumber ns, uint64_t bytes) {
    const auto fits = [&](const Account* account) {
      const NamespaceUsage& usage = account->usage;
      return !usage.cap_bytes || usage.retained_bytes + bytes <= share_ * usage.cap_bytes;
    };
    return tier_.caps().retained_bytes() + bytes <= share_ * pool_bytes_ &&
           std::ranges::all_of(tier_.caps().accounts_of(ns), fits);
  }

  // Retains a block and its ancestors, from the first, for as long as there is room. It shortens no
  // retention. Returns whether the block is retained. Give every call the same `until_ms`.
  bool retain(EntryId id, uint64_t until_ms) {
    until_ms_ = until_ms;
    std::vector<EntryId> chain;
    for (; id; id = tier_.entry(id).parent) {
      if (!tier_.entry(id).is_writing_or_stored()) continue;
      if (tier_.label_of(id).retained_until_ms >= until_ms) break;
      chain.push_back(id);
    }
    for (EntryId each : chain | std::views::reverse) {
      const Entry& entry = tier_.entry(each);
      if (!tier_.is_retained(each) && !has_room(entry.ns, tier_.segments().footprint(entry.size))) {
        return false;
      }
      tier_.relabel(each, extend_(entry.label));
    }
    return true;
  }

  // Retains the blocks that have been stored again at a break or before it, whether or not there is
  // room: no put can evict them, so they must count. Returns how many entries it has visited.
  size_t mend(EntryId at_break) {
    until_ms_ = tier_.retained_children().until_ms(at_break);
    size_t count = 1;
    if (until_ms_ <= tier_.labels().now_ms()) return count;
    for (EntryId id = at_break; id && !tier_.is_retained(id);
         id = tier_.entry(id).parent, ++count) {
      if (tier_.entry(id).is_writing_or_stored()) tier_.relabel(id, extend_(tier_.entry(id).label));
    }
    return count;
  }

  // Whether a retained block follows a break, and so cannot be reached by a prompt.
  bool follows_break(EntryId id) const {
    while (tier_.is_retained(id)) id = tier_.entry(id).parent;
    return id != kNoEntry;
  }

  // Releases a block, unless a retained one follows it. Returns whether it did.
  bool release(EntryId id) {
    if (!tier_.is_retained(id) || tier_.has_retained_child(id)) return false;
    end(id);
    return true;
  }

  // For a retention whose time is up. No block that follows this one can be retained for longer.
  void end(EntryId id) { tier_.relabel(id, end_(tier_.entry(id).label)); }

  // The label for a new copy of a block. It is not retained if that would exceed the share.
  LabelId label_of_copy(const BlockDescription& block) {
    const bool is_refused = tier_.labels().is_retained(block.label) &&
                            !has_room(block.ns, tier_.segments().footprint(block.size));
    return is_refused ? end_(block.label) : block.label;
  }

 private:
  Tier& tier_;
  const double share_;
  const uint64_t pool_bytes_;
  uint64_t until_ms_ = 0;
  LabelChange extend_, end_;
};

}  // namespace kvpool
