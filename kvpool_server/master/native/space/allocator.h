// The free space of one segment.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "kvpool_client/_common/protocol/native/ticket.h"

namespace kvpool {

// Best fit, with neighbours merged when freed. A block that fits in no single gap is spread over
// up to kMaxExtents of the largest, so space freed at one size serves another.
class Allocator {
 public:
  static constexpr uint64_t kAlignment = 64;  // A cache line: two writers never share one.
  static constexpr size_t kMaxExtents = 1024;

  static uint64_t footprint(uint64_t size) { return (size + kAlignment - 1) & ~(kAlignment - 1); }

  explicit Allocator(uint64_t capacity = 0) : capacity_(capacity & ~(kAlignment - 1)) {
    if (capacity_) free({0, capacity_});
  }

  uint64_t capacity() const { return capacity_; }
  uint64_t free_bytes() const { return free_bytes_; }
  const std::map<uint64_t, uint64_t>& gaps() const { return by_offset_; }

  // Fills `extents` and returns true, or changes nothing.
  bool allocate(uint64_t size, std::vector<Extent>& extents) {
    size = footprint(size);
    if (!can_allocate(size)) return false;
    extents.clear();
    while (size) {
      auto gap = by_size_.lower_bound({size, 0});
      if (gap == by_size_.end()) --gap;
      auto [gap_size, offset] = *gap;
      uint64_t taken = std::min(size, gap_size);
      auto place = by_offset_.find(offset);
      taken < gap_size ? shorten(place, gap, taken) : remove(place);
      extents.push_back({offset, taken});
      size -= taken;
    }
    return true;
  }

  // Takes these very bytes, if they are all free.
  bool take(Extent extent) {
    auto gap = by_offset_.upper_bound(extent.offset);
    if (!extent.size || gap == by_offset_.begin()) return false;
    const auto [offset, size] = *--gap;
    const uint64_t before = extent.offset - offset;
    if (before >= size || extent.size > size - before) return false;
    remove(gap);
    if (before) insert(offset, before);
    if (uint64_t after = size - before - extent.size) insert(extent.offset + extent.size, after);
    return true;
  }

  void free(Extent extent) {
    auto after = by_offset_.lower_bound(extent.offset);
    if (after != by_offset_.begin()) {
      auto before = std::prev(after);
      if (before->first + before->second == extent.offset) {
        extent = {before->first, before->second + extent.size};
        remove(before);
      }
    }
    if (after != by_offset_.end() && after->first == extent.offset + extent.size) {
      extent.size += after->second;
      remove(after);
    }
    insert(extent.offset, extent.size);
  }

 private:
  using ByOffset = std::map<uint64_t, uint64_t>;
  using BySize = std::set<std::pair<uint64_t, uint64_t>>;

  bool can_allocate(uint64_t size) const {
    if (size > free_bytes_) return false;
    uint64_t found = 0;
    auto gap = by_size_.rbegin();
    for (size_t count = 0; count < kMaxExtents && found < size; ++count) found += (gap++)->first;
    return found >= size;
  }

  // Takes bytes from the start of a gap. Moving its two nodes costs half of making new ones.
  void shorten(ByOffset::iterator place, BySize::iterator gap, uint64_t bytes) {
    auto next_place = std::next(place);
    auto next_gap = std::next(gap);
    auto by_offset = by_offset_.extract(place);
    auto by_size = by_size_.extract(gap);
    by_size.value() = {by_offset.mapped() -= bytes, by_offset.key() += bytes};
    by_offset_.insert(next_place, std::move(by_offset));
    by_size_.insert(next_gap, std::move(by_size));
    free_bytes_ -= bytes;
  }

  void insert(uint64_t offset, uint64_t size) {
    by_offset_.emplace(offset, size);
    by_size_.emplace(size, offset);
    free_bytes_ += size;
  }

  void remove(ByOffset::iterator gap) {
    free_bytes_ -= gap->second;
    by_size_.erase({gap->second, gap->first});
    by_offset_.erase(gap);
  }

  uint64_t capacity_, free_bytes_ = 0;
  ByOffset by_offset_;
  BySize by_size_;
};

}  // namespace kvpool
