// Holds a tier's entries, and finds them by namespace and whole key.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "kvpool_server/master/native/index/key_hasher.h"
#include "kvpool_server/master/native/index/key_table.h"

namespace kvpool {

// The entries of one tier. They never move, so a reference to one stays valid.
class Index {
 public:
  explicit Index(uint64_t seed) : hasher_(seed) { new_entry(); }  // Takes id 0, which is kNoEntry.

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
  EntryId find(NamespaceNumber ns, const Key& key) const { return find(hasher_(ns, key), ns, key); }

  // Finds many keys. It works in groups, so that the CPU cache misses of a group overlap.
  std::vector<EntryId> find_all(NamespaceNumber ns, Keys keys) const {
    constexpr size_t kGroupKeys = 64;
    std::vector<EntryId> ids(keys.size());
    for (size_t first = 0; first < keys.size(); first += kGroupKeys) {
      const size_t count = std::min(kGroupKeys, keys.size() - first);
      Hash hashes[kGroupKeys];
      for (size_t i = 0; i < count; ++i) {
        hashes[i] = hasher_(ns, keys[first + i]);
        table_.prefetch(hashes[i]);
      }
      for (size_t i = 0; i < count; ++i) {
        ids[first + i] = table_.find(hashes[i], [](EntryId) { return true; });
        prefetch_entry(ids[first + i]);
      }
      for (size_t i = 0; i < count; ++i) {
        EntryId& id = ids[first + i];
        if (id && !has_key(id, ns, keys[first + i])) id = find(hashes[i], ns, keys[first + i]);
      }
    }
    return ids;
  }

  // Adds a placeholder if the key is absent. Returns the key's id, and whether it is new.
  std::pair<EntryId, bool> find_or_insert(NamespaceNumber ns, const Key& key) {
    const Hash hash = hasher_(ns, key);
    if (const EntryId found = find(hash, ns, key)) return {found, false};
    const EntryId id = new_entry();
    Entry& entry = (*this)[id];
    entry.key = key;
    entry.ns = ns;
    entry.state = EntryState::kPlaceholder;
    table_.insert(hash, id);
    if (ns >= key_counts_.size()) key_counts_.resize(ns + 1);
    ++key_counts_[ns];
    return {id, true};
  }

  // Erases an entry that has a key. Its fields can be read until its id is used again.
  void erase(EntryId id) {
    const Entry& entry = (*this)[id];
    table_.erase(hasher_(entry.ns, entry.key), id);
    --key_counts_[entry.ns];
    free_entry(id);
  }

  // Starts to fetch the memory that erase() would need.
  void prepare_to_erase(EntryId id) const {
    table_.prefetch(hasher_((*this)[id].ns, (*this)[id].key));
  }

  void prefetch_entry(EntryId id) const {
    const char* start = reinterpret_cast<const char*>(&(*this)[id]);
    __builtin_prefetch(start);
    __builtin_prefetch(start + sizeof(Entry) / 2);
    __builtin_prefetch(start + sizeof(Entry) - 1);
  }

  // A replica has an id and an entry, but no cell in the hash table.
  EntryId insert_replica() {
    const EntryId id = new_entry();
    (*this)[id].state = EntryState::kReplica;
    return id;
  }

  void erase_replica(EntryId id) { free_entry(id); }

 private:
  using Hash = KeyTable::Hash;

  static constexpr size_t kChunkEntries = 1 << 11;

  bool has_key(EntryId id, NamespaceNumber ns, const Key& key) const {
    return (*this)[id].ns == ns && (*this)[id].key == key;
  }

  EntryId find(Hash hash, NamespaceNumber ns, const Key& key) const {
    return table_.find(hash, [&](EntryId id) { return has_key(id, ns, key); });
  }

  // Returns the id of a zeroed entry.
  EntryId new_entry() {
    if (unused_ids_.empty()) {
      if (end_id_ % kChunkEntries == 0) chunks_.push_back(arena_.allocate<Entry, kChunkEntries>());
      return end_id_++;
    }
    const EntryId id = unused_ids_.back();
    unused_ids_.pop_back();
    (*this)[id] = Entry{};
    return id;
  }

  void free_entry(EntryId id) {
    (*this)[id].state = EntryState::kUnused;
    unused_ids_.push_back(id);
  }

  KeyHasher hasher_;
  Arena arena_;
  KeyTable table_{arena_};
  std::vector<Entry*> chunks_;
  std::vector<EntryId> unused_ids_;
  std::vector<uint32_t> key_counts_;  // By namespace number.
  EntryId end_id_ = 0;
};

}  // namespace kvpool
