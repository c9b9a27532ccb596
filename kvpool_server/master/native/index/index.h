// The hash table that holds a tier's entries, and finds them by namespace and whole key.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "kvpool_server/master/native/index/entry.h"

namespace kvpool {

// A hash table of entries, with linear probing. It has many small shards, so that growth rehashes
// only a small part at a time. Entries never move, so a reference to one stays valid.
class Index {
 public:
  explicit Index(uint64_t seed) : seed_(seed) { new_entry(); }  // Takes id 0, which is kNoEntry.

  Entry& operator[](EntryId id) { return chunks_[id / kChunkEntries][id % kChunkEntries]; }
  const Entry& operator[](EntryId id) const {
    return chunks_[id / kChunkEntries][id % kChunkEntries];
  }

  // One more than the highest id that was ever used.
  EntryId end_id() const { return end_id_; }

  // The number of entries, with placeholders and replicas.
  size_t size() const { return end_id_ - 1 - unused_ids_.size(); }

  // The number of keys in one namespace, with placeholders.
  size_t key_count(NamespaceNumber ns) const {
    return ns < key_counts_.size() ? key_counts_[ns] : 0;
  }

  // Returns kNoEntry if the key is absent.
  EntryId find(NamespaceNumber ns, const Key& key) const { return find(hash_of(ns, key), ns, key); }

  // Finds many keys. It works in groups, so that the CPU cache misses of a group overlap.
  std::vector<EntryId> find_all(NamespaceNumber ns, Keys keys) const {
    constexpr size_t kGroupKeys = 32;
    std::vector<EntryId> ids(keys.size());
    for (size_t first = 0; first < keys.size(); first += kGroupKeys) {
      const size_t count = std::min(kGroupKeys, keys.size() - first);
      uint64_t hashes[kGroupKeys];
      for (size_t i = 0; i < count; ++i) {
        hashes[i] = hash_of(ns, keys[first + i]);
        __builtin_prefetch(&first_cell(hashes[i]));
      }
      for (size_t i = 0; i < count; ++i) __builtin_prefetch(&(*this)[first_cell(hashes[i]).id]);
      for (size_t i = 0; i < count; ++i) ids[first + i] = find(hashes[i], ns, keys[first + i]);
    }
    return ids;
  }

  // Adds a placeholder. The key must be absent.
  EntryId insert(NamespaceNumber ns, const Key& key) {
    const uint64_t hash = hash_of(ns, key);
    Shard& shard = shards_[shard_number(hash)];
    ++shard.count;
    if (shard.count * 10 > shard.cells.size() * 7) shard.grow();
    const EntryId id = new_entry();
    Entry& entry = (*this)[id];
    entry.key = key;
    entry.ns = ns;
    entry.state = EntryState::kPlaceholder;
    shard.add({uint32_t(hash), id});
    if (ns >= key_counts_.size()) key_counts_.resize(ns + 1);
    ++key_counts_[ns];
    return id;
  }

  // Erases an entry that insert() added. Its fields can be read until its id is used again.
  void erase(EntryId id) {
    const Entry& entry = (*this)[id];
    const uint64_t hash = hash_of(entry.ns, entry.key);
    Shard& shard = shards_[shard_number(hash)];
    const size_t mask = shard.cells.size() - 1;
    size_t gap = hash & mask;
    while (shard.cells[gap].id != id) gap = (gap + 1) & mask;
    // Moves later cells back over the gap, unless that would put one before where its probe starts.
    for (size_t at = (gap + 1) & mask; shard.cells[at].id; at = (at + 1) & mask) {
      const size_t probe_length = (at - shard.cells[at].tag) & mask;
      if (probe_length >= ((at - gap) & mask)) {
        shard.cells[gap] = shard.cells[at];
        gap = at;
      }
    }
    shard.cells[gap] = {};
    --shard.count;
    --key_counts_[entry.ns];
    free_entry(id);
  }

  // A replica has an id and an entry, but no cell in the hash table.
  EntryId insert_replica() {
    const EntryId id = new_entry();
    (*this)[id].state = EntryState::kReplica;
    return id;
  }

  void erase_replica(EntryId id) { free_entry(id); }

 private:
  static constexpr size_t kChunkEntries = 1 << 14;
  static constexpr int kShardBits = 10;

  struct Cell {
    uint32_t tag;  // The hash's low half.
    EntryId id;    // kNoEntry if the cell is empty.
  };

  struct Shard {
    std::vector<Cell> cells = std::vector<Cell>(8);  // Its size is a power of two.
    size_t count = 0;

    void add(Cell cell) {
      const size_t mask = cells.size() - 1;
      size_t at = cell.tag & mask;
      while (cells[at].id) at = (at + 1) & mask;
      cells[at] = cell;
    }

    void grow() {
      std::vector<Cell> old(cells.size() * 2);
      old.swap(cells);
      for (Cell cell : old) {
        if (cell.id) add(cell);
      }
    }
  };

  // Users' keys need not look random, so all 32 bytes are mixed under a secret seed.
  uint64_t hash_of(NamespaceNumber ns, const Key& key) const { return mix(mix(seed_ + ns), key); }

  static size_t shard_number(uint64_t hash) { return hash >> (64 - kShardBits); }

  // The cell at which a probe for this hash starts.
  const Cell& first_cell(uint64_t hash) const {
    const std::vector<Cell>& cells = shards_[shard_number(hash)].cells;
    return cells[hash & (cells.size() - 1)];
  }

  EntryId find(uint64_t hash, NamespaceNumber ns, const Key& key) const {
    const std::vector<Cell>& cells = shards_[shard_number(hash)].cells;
    const size_t mask = cells.size() - 1;
    for (size_t at = hash & mask; cells[at].id; at = (at + 1) & mask) {
      if (cells[at].tag != uint32_t(hash)) continue;
      const Entry& entry = (*this)[cells[at].id];
      if (entry.ns == ns && entry.key == key) return cells[at].id;
    }
    return kNoEntry;
  }

  // Returns the id of a zeroed entry.
  EntryId new_entry() {
    EntryId id;
    if (unused_ids_.empty()) {
      // A chunk is not cleared, so that its page faults are spread over the calls that fill it.
      if (end_id_ % kChunkEntries == 0) chunks_.emplace_back(new Entry[kChunkEntries]);
      id = end_id_;
      ++end_id_;
    } else {
      id = unused_ids_.back();
      unused_ids_.pop_back();
    }
    (*this)[id] = Entry{};
    return id;
  }

  void free_entry(EntryId id) {
    (*this)[id].state = EntryState::kUnused;
    unused_ids_.push_back(id);
  }

  uint64_t seed_;
  std::array<Shard, 1 << kShardBits> shards_;
  std::vector<std::unique_ptr<Entry[]>> chunks_;
  std::vector<EntryId> unused_ids_;
  std::vector<uint32_t> key_counts_;  // By namespace number.
  EntryId end_id_ = 0;
};

}  // namespace kvpool
