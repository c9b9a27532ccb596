// The buckets of a lossy hash table, which grows a few of them at a time and never moves one.
#pragma once

#include <bit>
#include <cstdint>
#include <memory>
#include <vector>

namespace kvpool {

template <class Bucket>
class Buckets {
 public:
  static constexpr size_t kChunk = 1 << 12;

  explicit Buckets(size_t count) { grow(count); }

  size_t size() const { return count_; }

  Bucket& of(uint64_t hash) {
    size_t i = hash & mask_;
    return at(i < count_ ? i : i & mask_ >> 1);
  }

  // Linear hashing. A record does not say which half of a split it belongs to, so both get a
  // copy, and the one that is never found again ages out.
  void grow(size_t count) {
    for (; count_ < count; ++count_) {
      if (count_ % kChunk == 0) chunks_.push_back(std::make_unique<Bucket[]>(kChunk));
      at(count_) = at(count_ - std::bit_floor(count_));
    }
    mask_ = std::bit_ceil(count_) - 1;
  }

 private:
  Bucket& at(size_t i) { return chunks_[i / kChunk][i % kChunk]; }

  std::vector<std::unique_ptr<Bucket[]>> chunks_;
  size_t count_ = 0, mask_ = 0;
};

}  // namespace kvpool
