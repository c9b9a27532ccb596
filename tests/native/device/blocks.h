// A cache on the stand-in GPU, and the places that a master would grant its blocks.
#pragma once

#include "kvpool_client/_transfer/native/blocks/transfer.h"
#include "shape.h"
#include "tests/support/cuda_stand_in/controls.h"

namespace kvpool::test {

// A cache in the stand-in's device memory, which starts as random bytes. The test reads them at
// their host address, where kvpool cannot.
class Cache {
 public:
  Cache(const Shape& shape, Random& random)
      : bytes(random.bytes(shape.cache_bytes)),
        device_address(stand_in_adopt(bytes.data(), bytes.size())) {}
  Cache(const Cache&) = delete;
  ~Cache() { stand_in_disown(bytes.data()); }

  Bytes bytes;
  const uint64_t device_address;
};

// A ticket for each block of a cache. They lie in a range of the segment, with gaps between them.
class Tickets {
 public:
  // Each block lies in up to `max_extents` places, which are in no order.
  Tickets(const Shape& shape, Random& random, uint64_t offset, uint64_t max_extents = 1)
      : shape(shape), range{offset, 0}, places_(shape.block_count) {
    const uint64_t size = shape.layout_at(0)->stored_bytes();
    for (std::vector<Extent>& places : places_) {
      const uint64_t count = random.between(1, max_extents);
      for (uint64_t left = size; left; left -= places.back().size) {
        const bool is_last = places.size() + 1 == count;
        const uint64_t wanted = is_last ? left : random.between(1, 2 * size / count + 1);
        range.size += random.below(3) * random.below(40);
        places.push_back({range.offset + range.size, std::min(left, wanted)});
        range.size += places.back().size;
      }
      std::swap(places[0], places[random.below(places.size())]);
      write_ids_.push_back(random.between(1, 1 << 30));
    }
    range.size += 64;
  }

  const Shape& shape;
  Extent range;

  uint64_t end() const { return range.offset + range.size; }

  // As if the master did not have the block.
  void withhold(uint64_t block) { write_ids_[block] = 0; }

  // Where a byte of a stored block lies in the segment.
  uint64_t place_of(uint64_t block, uint64_t offset) const {
    const Extent* place = places_[block].data();
    for (; offset >= place->size; ++place) offset -= place->size;
    return place->offset + offset;
  }

  // For the cache at an address, which may be the host's or the device's.
  std::shared_ptr<Transfer> transfer(bool is_put, uint64_t address) const {
    const std::shared_ptr<const Layout> layout = shape.layout_at(address);
    std::vector<Ticket> tickets;
    std::vector<Extent> extents;
    std::vector<Value> values;
    for (uint64_t block = 0; block < shape.block_count; ++block) {
      const std::vector<Extent>& places = places_[block];
      tickets.push_back({write_ids_[block], places.size() == 1 ? places[0].offset : extents.size(),
                         uint32_t(layout->stored_bytes()), 0, uint16_t(places.size())});
      extents.insert(extents.end(), places.begin(), places.end());
      values.push_back({layout, block});
    }
    const std::vector<Key> keys(shape.block_count);
    return std::make_shared<Transfer>(is_put, 1, keys, tickets, extents, values);
  }

 private:
  std::vector<std::vector<Extent>> places_;
  std::vector<uint64_t> write_ids_;
};

inline bool all_are(const Transfer& transfer, Result wanted) {
  return std::ranges::all_of(transfer.results(), [&](Result result) { return result == wanted; });
}

}  // namespace kvpool::test
