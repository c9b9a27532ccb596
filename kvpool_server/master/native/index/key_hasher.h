// The hash function of the master's tables.
#pragma once

#include <array>

#include "kvpool_client/_common/protocol/native/ticket.h"

namespace kvpool {

// Hashes a key within a namespace. Users' keys need not look random, so all 32 bytes count, and
// each word is combined with a secret. The first two products do not wait for each other.
class KeyHasher {
 public:
  explicit KeyHasher(uint64_t seed) {
    for (uint64_t& secret : secrets_) secret = seed = mix(seed + 1);
  }

  uint64_t operator()(uint64_t space, const Key& key) const {
    const uint64_t low = fold(key.word(0) ^ secrets_[0], key.word(1) ^ secrets_[1]);
    const uint64_t high = fold(key.word(2) ^ secrets_[2], key.word(3) ^ secrets_[3]);
    return fold(fold(low ^ space, secrets_[4] | 1) ^ high, 0x9e3779b97f4a7c15);
  }

 private:
  // Combines the two halves of the 128-bit product.
  static uint64_t fold(uint64_t a, uint64_t b) {
    const __uint128_t product = __uint128_t(a) * b;
    return uint64_t(product) ^ uint64_t(product >> 64);
  }

  std::array<uint64_t, 5> secrets_;
};

}  // namespace kvpool
