// The checksum of a block's parts, which is computed in the same pass that copies them.
//
// A part is read as 64-bit words w[j], the last padded with zeros. With x = w[j] ^ (start +
// j * step), the checksum mixes sum(low32(x) * high32(x)), sum(w[j]) and the length. Both sums
// wrap, so words may be added in any order: by any vector width, or by a GPU.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include "kvpool_client/_common/protocol/native/ticket.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace kvpool {

// The checksum reads words of this size, and multiplies the two halves of each.
constexpr size_t kChecksumWordBytes = sizeof(uint64_t);
constexpr int kChecksumHalfBits = 32;

// The running state of a checksum's two sums.
struct Sums {
  uint64_t mask;  // What the next word is XORed with.
  uint64_t step;  // What each word adds to the mask.
  uint64_t products = 0;
  uint64_t words = 0;

  void add(uint64_t word) {
    uint64_t x = word ^ mask;
    products += uint64_t(uint32_t(x)) * uint32_t(x >> kChecksumHalfBits);
    words += word;
    mask += step;
  }
};

// A CPU routine that copies whole words and adds them to the sums. Every kernel sums the very words
// that it stores, and stores nothing if `to` is null. Reading the source twice would let a late
// writer change it between the check and the copy.
using Kernel = void (*)(Sums&, uint8_t* to, const uint8_t* from, size_t words);

inline void sum_portable(Sums& result, uint8_t* to, const uint8_t* from, size_t words) {
  Sums sums = result;
  for (size_t at = 0; at < 8 * words; at += 8) {
    uint64_t word;
    std::memcpy(&word, from + at, 8);
    sums.add(word);
    if (to) std::memcpy(to + at, &word, 8);
  }
  result = sums;
}

#if defined(__x86_64__)
// Whole cache lines go out by non-temporal stores, which spare the read of the destination. With
// `kReadsOnce`, a copy's source is prefetched as non-temporal too, so that it does not push the
// caller's code and data out of the CPU's caches.
template <bool kReadsOnce>
__attribute__((target("avx2"))) inline void sum_avx2(Sums& sums, uint8_t* to, const uint8_t* from,
                                                     size_t words) {
  const bool can_stream = uintptr_t(to) % 8 == 0;
  // The words before the first cache line of `to`.
  const size_t head = can_stream ? -uintptr_t(to) % 64 / 8 : 0;
  if (words < head + 8) return sum_portable(sums, to, from, words);
  sum_portable(sums, to, from, head);

  using Lanes = uint64_t __attribute__((vector_size(32)));
  Lanes mask = sums.mask + Lanes{0, 1, 2, 3} * sums.step;
  Lanes products = {};
  Lanes total = {};
  const size_t body = (words - head) / 8 * 8;  // The words in whole cache lines.
  size_t at = 8 * head;
  const size_t end = at + 8 * body;
  const uint64_t stride = 4 * sums.step;
  for (; at < end; at += 64) {
    const void* const ahead = reinterpret_cast<const void*>(uintptr_t(from) + at + 1024);
    if (kReadsOnce && to)
      __builtin_prefetch(ahead, /*rw=*/0, /*locality=*/0);
    else
      __builtin_prefetch(ahead);
#pragma GCC unroll 2
    for (size_t half = at; half < at + 64; half += 32) {
      __m256i data = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + half));
      asm("" : "+x"(data));  // Keeps the compiler from loading it a second time.
      Lanes x = Lanes(data) ^ mask;
      products += Lanes(_mm256_mul_epu32(__m256i(x), __m256i(x >> kChecksumHalfBits)));
      total += Lanes(data);
      mask += stride;
      if (!to) continue;
      auto* target = reinterpret_cast<__m256i*>(to + half);
      if (can_stream)
        _mm256_stream_si256(target, data);
      else
        _mm256_storeu_si256(target, data);
    }
  }
  for (int lane = 0; lane < 4; ++lane) {
    sums.products += products[lane];
    sums.words += total[lane];
  }
  sums.mask = mask[0];
  sum_portable(sums, to ? to + at : nullptr, from + at, words - head - body);
}
#endif

// The fastest kernel that this CPU can run.
inline Kernel best_kernel() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2")) {
    // Non-temporal prefetches were measured to help on AMD's CPUs. Intel's treat them differently.
    return __builtin_cpu_is("amd") ? sum_avx2<true> : sum_avx2<false>;
  }
#endif
  return sum_portable;
}

inline const Kernel kBestKernel = best_kernel();

// Makes non-temporal stores visible. Call it before telling another thread or process that copied
// bytes are there.
inline void publish_copies() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// The checksum of one part, fed in pieces of any size.
class Checksum {
 public:
  explicit Checksum(uint64_t seed, Kernel kernel = kBestKernel)
      : seed_(seed), sums_{mix(seed + 1), mix(seed + 2) | 1}, kernel_(kernel) {}

  // Adds the next bytes of the part.
  void add(const uint8_t* from, size_t size) { copy(nullptr, from, size); }

  // Adds the next bytes of the part, and copies them unless `to` is null.
  void copy(uint8_t* to, const uint8_t* from, size_t size) {
    size_t at = 0;
    auto copy_byte = [&] {
      uint8_t byte = from[at];
      if (to) to[at] = byte;
      ++at;
      partial_ |= uint64_t(byte) << size_ % 8 * 8;
      ++size_;
      if (size_ % 8) return;
      sums_.add(partial_);
      partial_ = 0;
    };
    while (at < size && size_ % 8) copy_byte();
    size_t words = (size - at) / 8;
    kernel_(sums_, to ? to + at : nullptr, from + at, words);
    at += 8 * words;
    size_ += 8 * words;
    while (at < size) copy_byte();
  }

  // The mask of the word that holds the part's byte `offset`, and what each later word adds to it.
  std::pair<uint64_t, uint64_t> mask_at(uint64_t offset) const {
    return {mix(seed_ + 1) + offset / 8 * sums_.step, sums_.step};
  }

  // Adds the next `size` bytes, whose whole words were summed elsewhere. The words that they share
  // with their neighbours are given as they are: `head` is the bytes before the first whole word,
  // and `tail` those after the last, each at its place in its word.
  void add_sums(uint64_t size, uint64_t products, uint64_t words, uint64_t head, uint64_t tail) {
    const uint64_t head_bytes = std::min(size, -size_ % 8);
    partial_ |= head;
    size_ += head_bytes;
    if (head_bytes && size_ % 8 == 0) {
      sums_.add(partial_);
      partial_ = 0;
    }
    sums_.products += products;
    sums_.words += words;
    sums_.mask += (size - head_bytes) / 8 * sums_.step;
    partial_ |= tail;
    size_ += size - head_bytes;
  }

  uint64_t value() const {
    Sums sums = sums_;
    if (size_ % 8) sums.add(partial_);
    return mix(mix(mix(seed_ ^ size_) ^ sums.products) ^ sums.words);
  }

 private:
  uint64_t seed_;
  uint64_t size_ = 0;     // The bytes added so far.
  uint64_t partial_ = 0;  // The last word, until all of its bytes have been added.
  Sums sums_;
  Kernel kernel_;
};

}  // namespace kvpool
