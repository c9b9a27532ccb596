// Why and when keys left the pool, so that a miss can be explained.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "kvpool_server/master/native/index/buckets.h"
#include "kvpool_client/_common/protocol/native/ticket.h"
#include "kvpool_server/master/native/index/names.h"

namespace kvpool {

enum class Reason : uint8_t {
  kNeverStored,  // Or forgotten.
  kEvicted, kAbandoned, kNodeDown, kPurged, kCorrupt, kRefused,
  kUnfinished, kOtherNamespace, kPresent,  // Seen in the index, and never recorded here.
};

// A lossy hash table of 8-byte records, in which a full bucket forgets its oldest. As keys depart,
// it grows to one record for each block that the pool has held at once, or to kLeastRecords. About
// one unknown key in 70 million is taken for another.
class Tombstones {
 public:
  static constexpr size_t kLeastRecords = 1 << 18;

  struct Record {
    uint32_t tag : 29;
    uint32_t reason : 3;
    uint32_t at_s;
  };
  static_assert(sizeof(Record) == 8);

  explicit Tombstones(uint64_t seed) : seed_(seed) {}

  void advance(uint64_t now_ms, size_t blocks) { now_s_ = now_ms / 1000, blocks_ = blocks; }

  // By the namespace's id, since its number ends with a purge.
  uint64_t hash(const NamespaceId& id, const Key& key) const {
    const auto [low, high] = std::bit_cast<std::array<uint64_t, 2>>(id);
    return mix(mix(seed_ ^ low) ^ high, key);
  }

  void prefetch(uint64_t hash) { __builtin_prefetch(&buckets_.of(hash)); }

  // Records wait until a few have gathered, so that the cache misses of their buckets overlap.
  void add(const NamespaceId& id, const Key& key, Reason reason) {
    const uint64_t h = hash(id, key);
    prefetch(h);
    waiting_[waiting_count_++] = {h, {tag(h), uint32_t(reason), now_s_}};
    if (waiting_count_ == waiting_.size()) flush();
  }

  // The latest. All zero, which is kNeverStored, if there is none.
  Record find(uint64_t hash) {
    if (waiting_count_) flush();
    for (const Record& record : buckets_.of(hash).records)
      if (record.tag == tag(hash)) return record;
    return {};
  }

  uint32_t age_s(Record record) const { return now_s_ - record.at_s; }

 private:
  static constexpr size_t kWays = 8;

  struct alignas(64) Bucket {
    Record records[kWays];  // The newest first.
  };

  static uint32_t tag(uint64_t hash) { return hash >> 35; }

  void flush() {
    for (const auto& [hash, record] : std::span(waiting_).first(waiting_count_)) {
      Record* records = buckets_.of(hash).records;
      size_t old = 0;  // A key that departs again and again keeps to one record.
      while (old < kWays - 1 && records[old].tag != record.tag) ++old;
      std::shift_right(records, records + old + 1, 1);
      records[0] = record;
    }
    // It grows well ahead of its records, since each split copies those that are there.
    const size_t wanted = std::max(blocks_, kLeastRecords) / kWays;
    buckets_.grow(std::min(wanted, buckets_.size() + 4 * std::exchange(waiting_count_, 0)));
  }

  uint64_t seed_;
  Buckets<Bucket> buckets_{Buckets<Bucket>::kChunk};
  std::array<std::pair<uint64_t, Record>, 32> waiting_;
  size_t waiting_count_ = 0, blocks_ = 0;
  uint32_t now_s_ = 0;
};

}  // namespace kvpool
