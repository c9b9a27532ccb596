// Tombstones record why and when keys left the pool, so that a miss can be explained.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <utility>

#include "kvpool_client/_common/protocol/native/ticket.h"
#include "kvpool_server/master/native/index/buckets.h"
#include "kvpool_server/master/native/index/key_hasher.h"
#include "kvpool_server/master/native/index/namespace_registry.h"

namespace kvpool {

enum class MissReason : uint8_t {
  kNeverStored,  // Or its tombstone is forgotten.
  kEvicted,
  kAbandoned,
  kNodeDown,
  kPurged,
  kCorrupt,
  kRefused,
  kExpired,
  // The rest are read from the index, and are never in a tombstone.
  kUnfinished,
  kOtherNamespace,
  kPresent,
};

struct Tombstone {
  uint32_t tag : 29;    // The top bits of the key's hash.
  uint32_t reason : 3;  // A MissReason.
  uint32_t left_at_s;
};
static_assert(sizeof(Tombstone) == 8);

// A lossy hash table of tombstones, in which a full bucket forgets its oldest. As keys leave, it
// grows to one tombstone for each block that the pool has held at once, or to kMinTombstones if
// that is more. About one unknown key in 70 million is taken for another.
class Tombstones {
 public:
  explicit Tombstones(uint64_t seed) : hasher_(seed) {}

  // `peak_blocks` is the most that the pool has held at once.
  void advance(uint64_t now_ms, size_t peak_blocks) {
    now_s_ = now_ms / 1000;
    peak_blocks_ = peak_blocks;
  }

  // It takes the namespace's id, since a purge retires its number.
  uint64_t hash_of(const NamespaceId& id, const Key& key) const {
    const auto [low, high] = std::bit_cast<std::array<uint64_t, 2>>(id);
    return hasher_(low ^ std::rotl(high, 1), key);
  }

  void prefetch(uint64_t hash) { __builtin_prefetch(&buckets_.of(hash)); }

  // Tombstones are buffered, so that the CPU cache misses of their buckets overlap.
  void add(const NamespaceId& id, const Key& key, MissReason reason) {
    const uint64_t hash = hash_of(id, key);
    prefetch(hash);
    buffer_[buffered_count_] = {hash, {tag_of(hash), uint32_t(reason), now_s_}};
    ++buffered_count_;
    if (buffered_count_ == buffer_.size()) flush();
  }

  // Returns the key's latest tombstone. If it has none, the reason is kNeverStored.
  Tombstone find(uint64_t hash) {
    if (buffered_count_) flush();
    for (const Tombstone& tombstone : buckets_.of(hash).tombstones) {
      if (tombstone.tag == tag_of(hash)) return tombstone;
    }
    return {};
  }

  uint32_t age_s(Tombstone tombstone) const { return now_s_ - tombstone.left_at_s; }

 private:
  static constexpr size_t kMinTombstones = 1 << 18;
  static constexpr size_t kWays = 8;

  struct alignas(64) TombstoneBucket {
    Tombstone tombstones[kWays];  // The newest first.
  };

  static uint32_t tag_of(uint64_t hash) { return hash >> 35; }

  void flush() {
    for (const auto& [hash, tombstone] : std::span(buffer_).first(buffered_count_)) {
      Tombstone* bucket = buckets_.of(hash).tombstones;
      // It replaces the same key's earlier tombstone, or else the oldest.
      Tombstone moving = tombstone;
      for (size_t way = 0; way < kWays; ++way) {
        std::swap(moving, bucket[way]);
        if (moving.tag == tombstone.tag) break;
      }
    }
    // The table grows well ahead of its tombstones, since each split copies those that are there.
    const size_t wanted_buckets = std::max(peak_blocks_, kMinTombstones) / kWays;
    buckets_.grow(std::min(wanted_buckets, buckets_.size() + 4 * buffered_count_));
    buffered_count_ = 0;
  }

  KeyHasher hasher_;
  Buckets<TombstoneBucket> buckets_{Buckets<TombstoneBucket>::kBucketsPerChunk};
  std::array<std::pair<uint64_t, Tombstone>, 32> buffer_;  // Each with its key's hash.
  size_t buffered_count_ = 0;
  size_t peak_blocks_ = 0;
  uint32_t now_s_ = 0;
};

}  // namespace kvpool
