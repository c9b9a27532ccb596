// How recently and how often keys were used, whether or not the pool still holds them.
#pragma once

#include <algorithm>

#include "kvpool_server/master/native/index/buckets.h"
#include "kvpool_server/master/native/eviction/eviction.h"

namespace kvpool {

// A lossy hash table of 8-byte records: a full bucket forgets its oldest. Anchors age more slowly.
class History {
 public:
  struct Record {
    Mark mark;
    uint16_t tag : 15;  // 0: empty.
    uint16_t is_anchor : 1;
    uint8_t pace;
    uint8_t uses : 4;         // 0: never seen.
    uint8_t cohort_bits : 4;  // Log 2 of how many blocks got this mark together.

    bool is_like(const Record& other) const {
      return mark == other.mark && uses == other.uses && cohort_bits == other.cohort_bits;
    }
  };
  static_assert(sizeof(Record) == 8);
  static constexpr int kMostUses = 8;

  // Grows a little towards the size that suits so many blocks.
  void fit(size_t blocks, size_t most_steps) {
    buckets_.grow(std::min(blocks * kRecordsPerBlock / kWays, buckets_.size() + most_steps));
  }

  void prefetch(Print print) { __builtin_prefetch(&buckets_.of(print)); }

  Record* find(Print print) {
    for (Record& record : buckets_.of(print).records)
      if (record.tag == tag(print)) return &record;
    return nullptr;
  }

  // Records never move, but a later call may give this one to another key.
  Record& find_or_add(Print print, uint32_t now) {
    if (Record* record = find(print)) return *record;
    Record& oldest = *std::ranges::max_element(buckets_.of(print).records, {}, [&](const Record& old) {
      return old.tag ? old.mark.age(now) * (old.is_anchor ? 1 : kAnchorLife) : UINT32_MAX;
    });
    return oldest = {Mark::at(now, 0), tag(print), 0, 0, 0, 0};
  }

 private:
  static constexpr size_t kWays = 8, kRecordsPerBlock = 3;
  static constexpr size_t kLeastBuckets = 1 << 16;
  static constexpr uint32_t kAnchorLife = 8;

  struct alignas(64) Bucket {
    Record records[kWays];
  };

  static uint16_t tag(Print print) { return std::max<uint16_t>(1, print >> 32 & 0x7fff); }

  Buckets<Bucket> buckets_{kLeastBuckets};
};

}  // namespace kvpool
