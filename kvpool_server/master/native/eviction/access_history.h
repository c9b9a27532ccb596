// Remembers how recently and how often keys were accessed, whether or not the pool still has them.
#pragma once

#include <algorithm>

#include "kvpool_server/master/native/eviction/evictor.h"
#include "kvpool_server/master/native/index/buckets.h"

namespace kvpool {

// What is remembered of one key. For an evicted key, this is what caching papers call a ghost.
struct HistoryRecord {
  static constexpr int kMaxAccessCount = 8;

  AccessStamp stamp;
  uint16_t tag : 15;         // Some bits of the key's hash. 0: the record is empty.
  uint16_t is_anchor : 1;    // The key is one of a prompt's last two, and is remembered for longer.
  uint8_t log_gap;           // The conversation's turn gap, as 1 + 8 log2(1 + gap). 0: unknown.
  uint8_t access_count : 4;  // 0: never seen.
  uint8_t log_cohort_size : 4;  // Log 2 of how many keys got this stamp together.

  bool has_same_cohort(const HistoryRecord& other) const {
    return stamp == other.stamp && access_count == other.access_count &&
           log_cohort_size == other.log_cohort_size;
  }
};
static_assert(sizeof(HistoryRecord) == 8);

// A lossy hash table of HistoryRecords, in which a full bucket forgets its oldest.
class AccessHistory {
 public:
  // Grows a little towards the size that suits a pool of so many blocks.
  void grow_for(size_t blocks, size_t max_new_buckets) {
    buckets_.grow(std::min(blocks * kRecordsPerBlock / kWays, buckets_.size() + max_new_buckets));
  }

  void prefetch(KeyHash hash) { __builtin_prefetch(&buckets_.of(hash)); }

  // Returns null if the key is unknown.
  HistoryRecord* find(KeyHash hash) {
    for (HistoryRecord& record : buckets_.of(hash).records) {
      if (record.tag == tag_of(hash)) return &record;
    }
    return nullptr;
  }

  // Records never move, but a later call may give this one to another key.
  HistoryRecord& find_or_add(KeyHash hash, uint32_t now) {
    if (HistoryRecord* record = find(hash)) return *record;
    const auto weighted_age = [&](const HistoryRecord& record) {
      if (!record.tag) return UINT32_MAX;
      return record.stamp.age(now) * (record.is_anchor ? 1 : kAnchorLifetimeFactor);
    };
    HistoryRecord& oldest = *std::ranges::max_element(buckets_.of(hash).records, {}, weighted_age);
    oldest = {AccessStamp::at(now, 0), tag_of(hash), 0, 0, 0, 0};
    return oldest;
  }

 private:
  static constexpr size_t kWays = 8;
  static constexpr size_t kRecordsPerBlock = 3;
  static constexpr size_t kMinBuckets = 1 << 16;
  static constexpr uint32_t kAnchorLifetimeFactor = 8;

  struct alignas(64) HistoryBucket {
    HistoryRecord records[kWays];
  };

  static uint16_t tag_of(KeyHash hash) { return std::max<uint16_t>(1, (hash >> 32) & 0x7fff); }

  Buckets<HistoryBucket> buckets_{kMinBuckets};
};

}  // namespace kvpool
