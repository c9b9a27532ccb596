// Finds which hosts hold some keys, for the router. It only reads, so it keeps no block alive.
#pragma once

#include <unordered_map>
#include <vector>

#include "kvpool_server/master/native/tier/tiered_store.h"

namespace kvpool {

struct PrefixScore {
  size_t length;                      // How many leading keys are in the pool.
  std::vector<uint32_t> host_blocks;  // How many of those each host holds.
};

// Scores a fixed list of hosts by the blocks that they hold.
class HostScorer {
 public:
  // Each host is given as the slots of its segments. A node's memory stands for its disks too.
  HostScorer(const TieredStore& store, const std::vector<std::vector<SegmentSlot>>& hosts)
      : store_(store), host_count_(hosts.size()) {
    for (uint32_t host = 0; host < hosts.size(); ++host) {
      for (SegmentSlot slot : hosts[host]) {
        hosts_by_slot_[slot].push_back(host);
        for (SegmentSlot sibling : store.copy_planner().targets().siblings_of(slot)) {
          hosts_by_slot_[sibling].push_back(host);
        }
      }
    }
  }

  PrefixScore score_prefix(const NamespaceId& id, Keys keys) const {
    const NamespaceNumber ns = store_.namespaces().find(id);
    PrefixScore score{0, std::vector<uint32_t>(host_count_)};
    // The keys before this are counted for each host. A host with a block twice counts it once.
    std::vector<size_t> counted_to(host_count_);
    const auto count_block = [&](uint32_t host) {
      if (counted_to[host] > score.length) return;
      counted_to[host] = score.length + 1;
      ++score.host_blocks[host];
    };
    for (const Key& key : keys) {
      const bool is_present = for_each_holder(ns, key, count_block);
      if (!is_present) break;
      ++score.length;
    }
    return score;
  }

  // Returns a row for each host, with a byte for each key that is 1 if the host holds it.
  std::vector<uint8_t> score_each(const NamespaceId& id, Keys keys) const {
    const NamespaceNumber ns = store_.namespaces().find(id);
    std::vector<uint8_t> rows(host_count_ * keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      for_each_holder(ns, keys[i], [&](uint32_t host) { rows[host * keys.size() + i] = 1; });
    }
    return rows;
  }

 private:
  // Calls `visit(host)` for each readable place of the key. Returns whether the pool has the key.
  template <class Visitor>
  bool for_each_holder(NamespaceNumber ns, const Key& key, Visitor visit) const {
    bool is_present = false;
    for (const Tier* tier : {&store_.memory(), &store_.disk()}) {
      const EntryId id = tier->index().find(ns, key);
      if (!tier->is_hit(id)) continue;
      is_present = true;
      for (EntryId place : tier->places(id)) {
        const auto found = hosts_by_slot_.find(tier->entry(place).slot);
        if (found == hosts_by_slot_.end() || !tier->segment_of(place).is_up) continue;
        for (uint32_t host : found->second) visit(host);
      }
    }
    return is_present;
  }

  const TieredStore& store_;
  const size_t host_count_;
  std::unordered_map<SegmentSlot, std::vector<uint32_t>> hosts_by_slot_;
};

}  // namespace kvpool
