// Turns a caller's key, of any length, into the 32 bytes that the master holds.
#pragma once

#include <algorithm>

#include "ticket.h"

namespace kvpool {

// BLAKE2s's mixing function G. It mixes the message words `x` and `y` into four words of the state.
[[gnu::always_inline]] inline void blake2s_mix(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d,
                                               uint32_t x, uint32_t y) {
  a += b + x;
  d = std::rotr(d ^ a, 16);
  c += d;
  b = std::rotr(b ^ c, 12);
  a += b + y;
  d = std::rotr(d ^ a, 8);
  c += d;
  b = std::rotr(b ^ c, 7);
}

// BLAKE2s-256 (RFC 7693), personalised with "kvpool/k" so that no digest which a user computed
// for another purpose equals the digest of one of their other keys. It is here, not taken from
// hashlib, because a Python call for each key would double the time of a lookup.
inline Key digest_key(const char* data, size_t size) {
  static constexpr uint32_t kIv[8] = {0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A,
                                      0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19};
  // One round's message schedule each, a hex digit per word.
  static constexpr uint64_t kSchedule[10] = {
      0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194, 0x7931dcbe265a40f8,
      0x905724afe1bc683d, 0x2c6a0b834d75fe19, 0xc51fed4a0763928b, 0xdb7ec13950f4862a,
      0x6fe9b308c2d714a5, 0xa2847615fb9e3cd0};
  // The names h, m and v are the RFC's: the hash state, the message block and the work vector.
  uint32_t h[8] = {0x01010020};  // The parameters: sequential mode, no key, 32 bytes of digest.
  std::memcpy(h + 6, "kvpool/k", 8);
  for (int i = 0; i < 8; ++i) h[i] ^= kIv[i];

  size_t done = 0;
  do {
    uint32_t m[16] = {};
    uint32_t v[16];
    size_t count = std::min<size_t>(64, size - done);
    std::memcpy(m, data + done, count);
    done += count;
    std::copy_n(h, 8, v);
    std::copy_n(kIv, 8, v + 8);
    v[12] ^= uint32_t(done);
    if (done == size) v[14] = ~v[14];
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const int shift = i / 4;  // 0 mixes the columns of v, and 1 its diagonals.
        const uint32_t x = m[kSchedule[round] >> (60 - 8 * i) & 15];
        const uint32_t y = m[kSchedule[round] >> (56 - 8 * i) & 15];
        blake2s_mix(v[i % 4], v[4 + (i + shift) % 4], v[8 + (i + 2 * shift) % 4],
                    v[12 + (i + 3 * shift) % 4], x, y);
      }
    }
    for (int i = 0; i < 8; ++i) h[i] ^= v[i] ^ v[i + 8];
  } while (done < size);
  return std::bit_cast<Key>(h);
}

// A key of exactly 32 bytes is used as it is. Any other is hashed.
inline Key to_key(const char* data, size_t size) {
  if (size != sizeof(Key)) return digest_key(data, size);
  Key key;
  std::memcpy(key.bytes, data, size);
  return key;
}

}  // namespace kvpool
