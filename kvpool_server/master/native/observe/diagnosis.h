// Works out why keys miss. It changes nothing, and counts as no use of them.
#pragma once

#include "kvpool_server/master/native/pool.h"

namespace kvpool {

// The keys of one call that share a reason. All but `count` is about the first of them.
struct Finding {
  Reason reason = Reason::kNeverStored;
  std::optional<uint32_t> age_s;  // Since it departed.
  std::optional<uint16_t> node;   // Where it is, if it has a place.
  std::optional<size_t> other;    // Which of the other namespaces has it.
  size_t count = 0;
};

class Diagnosis {
 public:
  // Of `others`, only the first that has the first unknown key is searched for the rest.
  Diagnosis(Pool& pool, const NamespaceId& id, Keys keys, std::span<const NamespaceId> others)
      : pool_(pool), keys_(keys), others_(others), hashes_(keys.size()) {
    for (size_t i = 0; i < keys.size(); ++i) hashes_[i] = pool.departures.hash(id, keys[i]);
    const uint32_t name = pool.names.find(id);
    for (Tier* tier : {&pool.memory, &pool.disk})
      if (tier->index.count(name)) tiers_.emplace_back(tier, tier->index.find_all(name, keys));
  }

  // In a chain, a key that is present is of no use behind a missing one, and takes its reason.
  std::vector<Finding> findings(bool is_chain) {
    std::vector<Finding> all;
    Reason last = Reason::kPresent;
    for (size_t i = 0, ahead = 0; i < keys_.size(); ++i) {
      for (; ahead < std::min(keys_.size(), i + kAhead); ++ahead) pool_.departures.prefetch(hashes_[ahead]);
      Finding finding = examine(i);
      if (is_chain && finding.reason == Reason::kPresent) finding.reason = last;
      auto same = std::ranges::find(all, last = finding.reason, &Finding::reason);
      if (same == all.end()) same = all.insert(same, finding);
      ++same->count;
    }
    return all;
  }

 private:
  static constexpr size_t kAhead = 16;

  Finding examine(size_t i) {
    for (auto& [tier, ids] : tiers_)
      if (ids[i] && tier->is_hit(ids[i])) return {Reason::kPresent, {}, tier->index[ids[i]].node};
    for (auto& [tier, ids] : tiers_)
      if (const Entry& entry = tier->index[ids[i]]; entry.state >= State::kWriting) {
        const bool is_live = entry.state == State::kWriting && tier->segment_of(ids[i]).up;
        return {is_live ? Reason::kUnfinished : Reason::kNodeDown, {}, entry.node};
      }
    if (const auto record = pool_.departures.find(hashes_[i]); record.reason)
      return {Reason(record.reason), pool_.departures.age_s(record)};
    if (!std::exchange(has_searched_, true))
      for (size_t other = 0; other < others_.size() && !other_; ++other)
        if (has(other_name_ = pool_.names.find(others_[other]), keys_[i])) other_ = other;
    if (other_ && has(other_name_, keys_[i])) return {Reason::kOtherNamespace, {}, {}, other_};
    return {};
  }

  bool has(uint32_t name, const Key& key) {
    return pool_.memory.is_hit(pool_.memory.index.find(name, key)) ||
           pool_.disk.is_hit(pool_.disk.index.find(name, key));
  }

  Pool& pool_;
  Keys keys_;
  std::span<const NamespaceId> others_;
  std::vector<uint64_t> hashes_;
  std::vector<std::pair<Tier*, std::vector<EntryId>>> tiers_;
  bool has_searched_ = false;
  std::optional<size_t> other_;
  uint32_t other_name_ = Names::kEmpty;
};

}  // namespace kvpool
