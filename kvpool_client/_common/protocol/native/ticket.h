// The packed records that the master and agents exchange. kvpool.proto defines them.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace kvpool {

static_assert(std::endian::native == std::endian::little, "the wire formats are little-endian");

// A block's name within its namespace. It is byte-aligned, so that a packed field can be read in
// place.
struct Key {
  uint8_t bytes[32];

  uint64_t word(int i) const {
    uint64_t value;
    std::memcpy(&value, bytes + 8 * i, 8);
    return value;
  }
  bool operator==(const Key& other) const { return std::memcmp(bytes, other.bytes, 32) == 0; }
};

// A contiguous range of bytes, in a segment or in an address space.
struct Extent {
  uint64_t offset, size;
};

// The write id and place of one block: all that an agent needs to read or write it.
struct Ticket {
  uint64_t write_id;  // 0: no ticket.
  uint64_t offset;    // In the segment; with several extents, the index of the first.
  uint32_t size;      // Of the stored block, with its checksums.
  uint16_t node;      // The segment's slot.
  uint16_t extent_count;
};
static_assert(sizeof(Ticket) == 24);

// A bijection in which every input bit affects every output bit (SplitMix64's finaliser).
inline uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Hashes a key with a seed.
inline uint64_t mix(uint64_t seed, const Key& key) {
  for (int i = 0; i < 4; ++i) seed = mix(seed ^ key.word(i));
  return seed;
}

}  // namespace kvpool
