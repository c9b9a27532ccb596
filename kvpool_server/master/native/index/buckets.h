// The bucket array of a lossy hash table. It grows a few buckets at a time and never moves one.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "kvpool_server/master/native/index/arena.h"

namespace kvpool {

// An array of buckets that is addressed by hash, and grows by linear hashing.
template <class Bucket>
class Buckets {
 public:
  static constexpr size_t kBucketsPerChunk = 1 << 12;

  explicit Buckets(size_t count) { grow(count); }

  size_t size() const { return count_; }

  Bucket& of(uint64_t hash) {
    const size_t i = hash & mask_;
    const bool is_split = i < count_;
    return at(is_split ? i : i & (mask_ >> 1));
  }

  // Splits buckets until there are `count`. A record does not say which half of a split it belongs
  // to, so both halves get a copy, and the copy that is never found again ages out.
  void grow(size_t count) {
    for (; count_ < count; ++count_) {
      if (count_ % kBucketsPerChunk == 0) {
        chunks_.push_back(arena_.allocate<Bucket, kBucketsPerChunk>());
      }
      at(count_) = at(count_ - std::bit_floor(count_));
    }
    mask_ = std::bit_ceil(count_) - 1;
  }

 private:
  Bucket& at(size_t i) { return chunks_[i / kBucketsPerChunk][i % kBucketsPerChunk]; }

  Arena arena_;
  std::vector<Bucket*> chunks_;
  size_t count_ = 0;
  size_t mask_ = 0;
};

}  // namespace kvpool
