// Which hosts hold some keys. It only reads, so a router's questions keep no block alive.
#pragma once

#include <unordered_map>

#include "kvpool_server/master/native/pool.h"

namespace kvpool {

class Scorer {
 public:
  // A host is the slots of its segments. A node's memory stands for its disk too.
  Scorer(Pool& pool, const std::vector<std::vector<uint16_t>>& hosts)
      : pool_(pool), host_count_(hosts.size()) {
    for (uint32_t host = 0; host < hosts.size(); ++host) {
      for (uint16_t slot : hosts[host]) {
        hosts_of_[slot].push_back(host);
        if (auto disk = pool.moves.neighbours.find(slot); disk != pool.moves.neighbours.end())
          hosts_of_[disk->second].push_back(host);
      }
    }
  }

  // How many leading keys are in the pool, and how many of those each host holds.
  std::pair<size_t, std::vector<uint32_t>> prefix(const NamespaceId& id, Keys keys) {
    const uint32_t name = pool_.names.find(id);
    std::vector<uint32_t> counts(host_count_);
    std::vector<size_t> counted_to(host_count_);  // A host with two copies counts once.
    size_t length = 0;
    auto count = [&](uint32_t host) {
      if (counted_to[host] <= length) counted_to[host] = length + 1, ++counts[host];
    };
    while (length < keys.size() && visit(name, keys[length], count)) ++length;
    return {length, counts};
  }

  // For each host in turn, a byte for each key.
  std::vector<uint8_t> each(const NamespaceId& id, Keys keys) {
    const uint32_t name = pool_.names.find(id);
    std::vector<uint8_t> held(host_count_ * keys.size());
    for (size_t i = 0; i < keys.size(); ++i)
      visit(name, keys[i], [&](uint32_t host) { held[host * keys.size() + i] = 1; });
    return held;
  }

 private:
  // Returns whether the key is in the pool at all.
  template <class OnHost>
  bool visit(uint32_t name, const Key& key, OnHost on_host) {
    bool is_present = false;
    for (Tier* tier : {&pool_.memory, &pool_.disk}) {
      const EntryId id = tier->index.find(name, key);
      if (!tier->is_hit(id)) continue;
      is_present = true;
      for (EntryId place : tier->places(id)) {
        const auto found = hosts_of_.find(tier->index[place].node);
        if (found != hosts_of_.end() && tier->segment_of(place).up)
          std::ranges::for_each(found->second, on_host);
      }
    }
    return is_present;
  }

  Pool& pool_;
  const size_t host_count_;
  std::unordered_map<uint16_t, std::vector<uint32_t>> hosts_of_;
};

}  // namespace kvpool
