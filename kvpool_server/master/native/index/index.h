// Entries, and the hash table that finds them by namespace and whole key.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kvpool_client/_common/protocol/native/ticket.h"

namespace kvpool {

using EntryId = uint32_t;
constexpr EntryId kNone = 0;

enum class State : uint8_t {
  kUnused,
  kHole,  // No bytes. It stays to link its children to their ancestors.
  kCopy,  // A further place of its parent. No key finds it.
  kWriting,
  kStored,
};

struct Entry {
  Key key;
  uint32_t space;  // The namespace.
  uint16_t node;
  State state;
  uint8_t queue : 1;         // Lru's.
  uint8_t has_copies : 1;
  uint8_t is_recovered : 1;  // From a node's inventory.
  uint8_t is_queued : 1;     // For a copy to the other tier.
  uint8_t heat : 2;          // Recent reads from other hosts.
  uint64_t write_id;
  uint64_t offset;  // kScattered when the block has several extents.
  uint32_t size;
  EntryId parent;  // Set once, and never so that a chain forms a cycle.
  uint32_t holds;  // Children, and the running call if it names this entry.
  union {
    EntryId colder;  // Lru's.
    uint32_t leaf;   // Adaptive's.
  };
  EntryId hotter;  // Lru's.
  union {
    uint32_t reservation;  // While writing.
    uint32_t lease_end;    // While stored.
  };
};
static_assert(sizeof(Entry) == 80);

// Open addressing in many small shards, so that growth moves a sliver of the table at a time.
class Index {
 public:
  explicit Index(uint64_t seed) : seed_(seed) { (*this)[new_id()] = Entry{}; }  // Takes id 0, which is kNone.

  Entry& operator[](EntryId id) { return chunks_[id / kChunk][id % kChunk]; }
  EntryId end_id() const { return end_id_; }

  EntryId find(uint32_t space, const Key& key) { return find(hash(space, key), space, key); }

  // In groups, so that the cache misses of a group's slots and entries overlap.
  std::vector<EntryId> find_all(uint32_t space, std::span<const Key> keys) {
    constexpr size_t kGroup = 32;
    std::vector<EntryId> ids(keys.size());
    for (size_t first = 0; first < keys.size(); first += kGroup) {
      size_t count = std::min(kGroup, keys.size() - first);
      uint64_t hashes[kGroup];
      for (size_t i = 0; i < count; ++i)
        __builtin_prefetch(&home(hashes[i] = hash(space, keys[first + i])));
      for (size_t i = 0; i < count; ++i) __builtin_prefetch(&(*this)[home(hashes[i]).id]);
      for (size_t i = 0; i < count; ++i) ids[first + i] = find(hashes[i], space, keys[first + i]);
    }
    return ids;
  }

  // Adds a hole. The key must be absent.
  EntryId insert(uint32_t space, const Key& key) {
    uint64_t h = hash(space, key);
    Shard& shard = shard_of(h);
    if (++shard.count * 10 > shard.slots.size() * 7) {
      std::vector<Slot> old(shard.slots.size() * 2);
      old.swap(shard.slots);
      for (Slot slot : old)
        if (slot.id) shard.place(slot);
    }
    EntryId id = new_id();
    Entry& entry = (*this)[id] = Entry{};
    entry.key = key, entry.space = space, entry.state = State::kHole;
    shard.place({uint32_t(h), id});
    if (space >= counts_.size()) counts_.resize(space + 1);
    ++counts_[space];
    return id;
  }

  EntryId insert_copy() {
    EntryId id = new_id();
    ((*this)[id] = Entry{}).state = State::kCopy;
    return id;
  }

  void erase(EntryId id) {
    Entry& entry = (*this)[id];
    uint64_t h = hash(entry.space, entry.key);
    Shard& shard = shard_of(h);
    size_t mask = shard.slots.size() - 1, gap = h & mask;
    while (shard.slots[gap].id != id) gap = (gap + 1) & mask;
    // Pulls later slots back over the gap, unless that would put one before its home.
    for (size_t at = (gap + 1) & mask; shard.slots[at].id; at = (at + 1) & mask)
      if (((at - shard.slots[at].tag) & mask) >= ((at - gap) & mask))
        shard.slots[gap] = shard.slots[at], gap = at;
    shard.slots[gap] = {};
    --shard.count, --counts_[entry.space];
    erase_copy(id);
  }

  void erase_copy(EntryId id) {
    (*this)[id].state = State::kUnused;
    unused_.push_back(id);
  }

  size_t count(uint32_t space) const { return space < counts_.size() ? counts_[space] : 0; }

  size_t size() const { return end_id_ - 1 - unused_.size(); }

 private:
  static constexpr size_t kChunk = 1 << 14;
  static constexpr int kShardBits = 10;

  struct Slot {
    uint32_t tag;  // The hash's low half.
    EntryId id;
  };

  struct Shard {
    std::vector<Slot> slots = std::vector<Slot>(8);
    size_t count = 0;

    void place(Slot slot) {
      size_t mask = slots.size() - 1, at = slot.tag & mask;
      while (slots[at].id) at = (at + 1) & mask;
      slots[at] = slot;
    }
  };

  // Users' keys need not look random, so all 32 bytes are mixed under a secret seed.
  uint64_t hash(uint32_t space, const Key& key) const { return mix(mix(seed_ + space), key); }
  Shard& shard_of(uint64_t h) { return shards_[h >> (64 - kShardBits)]; }
  Slot& home(uint64_t h) { return shard_of(h).slots[h & (shard_of(h).slots.size() - 1)]; }

  EntryId find(uint64_t h, uint32_t space, const Key& key) {
    const std::vector<Slot>& slots = shard_of(h).slots;
    size_t mask = slots.size() - 1;
    for (size_t at = h & mask; slots[at].id; at = (at + 1) & mask) {
      if (slots[at].tag != uint32_t(h)) continue;
      const Entry& entry = (*this)[slots[at].id];
      if (entry.space == space && entry.key == key) return slots[at].id;
    }
    return kNone;
  }

  EntryId new_id() {
    if (unused_.empty()) {
      // Not cleared, so that its page faults are spread over the calls that fill it.
      if (end_id_ % kChunk == 0) chunks_.emplace_back(new Entry[kChunk]);
      return end_id_++;
    }
    EntryId id = unused_.back();
    unused_.pop_back();
    return id;
  }

  uint64_t seed_;
  std::array<Shard, 1 << kShardBits> shards_;
  std::vector<std::unique_ptr<Entry[]>> chunks_;  // Entries never move.
  std::vector<EntryId> unused_;
  std::vector<uint32_t> counts_;  // By namespace.
  EntryId end_id_ = 0;
};

}  // namespace kvpool
