// Works out why keys miss. It changes no block, and does not count as an access.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kvpool_server/master/native/tier/tiered_store.h"

namespace kvpool {

// The keys of one call that share a reason. The optional fields describe the first of them.
struct MissGroup {
  MissReason reason = MissReason::kNeverStored;
  std::optional<uint32_t> age_s = {};          // Since it left the pool.
  std::optional<SegmentSlot> slot = {};        // Where it is, if it has a place.
  std::optional<size_t> other_namespace = {};  // Which of `others` has it.
  size_t key_count = 0;
};

// One search for the reasons why some keys miss. It looks in the index, then in the tombstones, and
// then in other namespaces.
class MissDiagnosis {
 public:
  // `others` are searched once, for the first key that is otherwise unknown. Only the first of them
  // that has that key is searched for the later keys.
  MissDiagnosis(const TieredStore& store, Tombstones& tombstones, const NamespaceId& id, Keys keys,
                std::span<const NamespaceId> others)
      : store_(store), tombstones_(tombstones), keys_(keys), others_(others), hashes_(keys.size()) {
    for (size_t i = 0; i < keys.size(); ++i) hashes_[i] = tombstones.hash_of(id, keys[i]);
    const NamespaceNumber ns = store.namespaces().find(id);
    for (const Tier* tier : {&store.memory(), &store.disk()}) {
      if (tier->index().key_count(ns)) found_.emplace_back(tier, tier->index().find_all(ns, keys));
    }
  }

  // In a chain, a key that is present is of no use after a missing one, and takes that one's
  // reason.
  std::vector<MissGroup> group_by_reason(bool is_chain) {
    std::vector<MissGroup> groups;
    MissReason previous = MissReason::kPresent;
    size_t prefetched = 0;
    for (size_t i = 0; i < keys_.size(); ++i) {
      for (; prefetched < std::min(keys_.size(), i + kPrefetchDistance); ++prefetched) {
        tombstones_.prefetch(hashes_[prefetched]);
      }
      MissGroup miss = explain(i);
      if (is_chain && miss.reason == MissReason::kPresent) miss.reason = previous;
      previous = miss.reason;
      auto group = std::ranges::find(groups, miss.reason, &MissGroup::reason);
      if (group == groups.end()) group = groups.insert(group, miss);
      ++group->key_count;
    }
    return groups;
  }

 private:
  static constexpr size_t kPrefetchDistance = 16;

  MissGroup explain(size_t i) {
    for (const auto& [tier, ids] : found_) {
      if (tier->is_hit(ids[i])) {
        return {.reason = MissReason::kPresent, .slot = tier->entry(ids[i]).slot};
      }
    }
    for (const auto& [tier, ids] : found_) {
      const Entry& entry = tier->entry(ids[i]);
      if (!entry.is_writing_or_stored()) continue;
      if (!tier->is_alive(ids[i])) return {.reason = MissReason::kExpired};
      const bool is_writing = entry.state == EntryState::kWriting && tier->segment_of(ids[i]).is_up;
      return {.reason = is_writing ? MissReason::kUnfinished : MissReason::kNodeDown,
              .slot = entry.slot};
    }
    const Tombstone tombstone = tombstones_.find(hashes_[i]);
    const auto reason = MissReason(tombstone.reason);
    if (reason != MissReason::kNeverStored) {
      return {.reason = reason, .age_s = tombstones_.age_s(tombstone)};
    }
    if (!has_searched_others_) search_others(keys_[i]);
    if (other_index_ && is_present(other_ns_, keys_[i])) {
      return {.reason = MissReason::kOtherNamespace, .other_namespace = other_index_};
    }
    return {.reason = MissReason::kNeverStored};
  }

  void search_others(const Key& key) {
    has_searched_others_ = true;
    for (size_t i = 0; i < others_.size(); ++i) {
      const NamespaceNumber ns = store_.namespaces().find(others_[i]);
      if (!is_present(ns, key)) continue;
      other_index_ = i;
      other_ns_ = ns;
      return;
    }
  }

  bool is_present(NamespaceNumber ns, const Key& key) const {
    return store_.memory().is_hit(ns, key) || store_.disk().is_hit(ns, key);
  }

  const TieredStore& store_;
  Tombstones& tombstones_;
  Keys keys_;
  std::span<const NamespaceId> others_;
  std::vector<uint64_t> hashes_;  // Of the keys, for the tombstones.
  std::vector<std::pair<const Tier*, std::vector<EntryId>>> found_;  // The keys' entries, by tier.
  bool has_searched_others_ = false;
  std::optional<size_t> other_index_;  // The one of others_ that the search chose.
  NamespaceNumber other_ns_ = kUnknownNamespace;
};

}  // namespace kvpool
