// The allocator keeps track of the free space in one segment.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "kvpool_client/_common/protocol/native/ticket.h"

namespace kvpool {

// A best-fit allocator that merges neighbouring gaps. A block that fits in no single gap is spread
// over up to kMaxExtents of the largest, so that space freed at one size serves another.
class Allocator {
 public:
  static constexpr uint64_t kAlignmentBytes = 64;  // A cache line: two writers never share one.
  static constexpr size_t kMaxExtents = 1024;

  // The bytes that a block of this size takes up.
  static uint64_t footprint(uint64_t size) {
    return (size + kAlignmentBytes - 1) & ~(kAlignmentBytes - 1);
  }

  explicit Allocator(uint64_t capacity_bytes = 0)
      : capacity_bytes_(capacity_bytes & ~(kAlignmentBytes - 1)) {
    if (capacity_bytes_) free({0, capacity_bytes_});
  }

  uint64_t capacity_bytes() const { return capacity_bytes_; }
  uint64_t free_bytes() const { return free_bytes_; }

  // The size of each free range, by its offset.
  const std::map<uint64_t, uint64_t>& gaps() const { return by_offset_; }

  // The first free range that lies at or after an offset, cut to start there.
  std::optional<Extent> first_gap_from(uint64_t offset) const {
    auto gap = by_offset_.upper_bound(offset);
    if (gap != by_offset_.begin() && std::prev(gap)->first + std::prev(gap)->second > offset) --gap;
    if (gap == by_offset_.end()) return std::nullopt;
    const uint64_t start = std::max(offset, gap->first);
    return Extent{start, gap->first + gap->second - start};
  }

  // Fills `extents` and returns true, or changes nothing.
  bool allocate(uint64_t size, size_t max_extents, std::vector<Extent>& extents) {
    uint64_t remaining = footprint(size);
    if (!can_allocate(remaining, max_extents)) return false;
    extents.clear();
    while (remaining) {
      auto gap = by_size_.lower_bound({remaining, 0});
      if (gap == by_size_.end()) --gap;  // None is large enough, so it takes the largest.
      const auto [gap_size, offset] = *gap;
      const uint64_t taken = std::min(remaining, gap_size);
      if (taken < gap_size) {
        shorten_gap(by_offset_.find(offset), gap, taken);
      } else {
        remove_gap(by_offset_.find(offset));
      }
      extents.push_back({offset, taken});
      remaining -= taken;
    }
    return true;
  }

  // Allocates exactly this extent. Returns false, and changes nothing, unless all of it is free.
  bool allocate_at(Extent extent) {
    const auto next = by_offset_.upper_bound(extent.offset);
    if (!extent.size || next == by_offset_.begin()) return false;
    const auto gap = std::prev(next);
    const auto [gap_offset, gap_size] = *gap;
    const uint64_t bytes_before = extent.offset - gap_offset;
    if (bytes_before >= gap_size || extent.size > gap_size - bytes_before) return false;
    const uint64_t bytes_after = gap_size - bytes_before - extent.size;
    remove_gap(gap);
    if (bytes_before) add_gap(gap_offset, bytes_before);
    if (bytes_after) add_gap(extent.offset + extent.size, bytes_after);
    return true;
  }

  void free(Extent extent) {
    const auto after = by_offset_.lower_bound(extent.offset);
    if (after != by_offset_.begin()) {
      const auto before = std::prev(after);
      if (before->first + before->second == extent.offset) {
        extent = {before->first, before->second + extent.size};
        remove_gap(before);
      }
    }
    if (after != by_offset_.end() && after->first == extent.offset + extent.size) {
      extent.size += after->second;
      remove_gap(after);
    }
    add_gap(extent.offset, extent.size);
  }

 private:
  using GapsByOffset = std::map<uint64_t, uint64_t>;           // Offset to size.
  using GapsBySize = std::set<std::pair<uint64_t, uint64_t>>;  // Size, then offset.

  // Whether the `max_extents` largest gaps hold this many bytes.
  bool can_allocate(uint64_t size, size_t max_extents) const {
    if (size > free_bytes_) return false;
    uint64_t found_bytes = 0;
    auto gap = by_size_.rbegin();
    for (size_t count = 0; count < max_extents && found_bytes < size; ++count) {
      found_bytes += gap->first;
      ++gap;
    }
    return found_bytes >= size;
  }

  // Takes bytes from the start of a gap, given its position in each tree. It reuses the gap's two
  // tree nodes, which costs half as much as making new ones.
  void shorten_gap(GapsByOffset::iterator at_offset, GapsBySize::iterator at_size, uint64_t bytes) {
    const auto offset_hint = std::next(at_offset);
    const auto size_hint = std::next(at_size);
    auto offset_handle = by_offset_.extract(at_offset);
    auto size_handle = by_size_.extract(at_size);
    offset_handle.key() += bytes;
    offset_handle.mapped() -= bytes;
    size_handle.value() = {offset_handle.mapped(), offset_handle.key()};
    by_offset_.insert(offset_hint, std::move(offset_handle));
    by_size_.insert(size_hint, std::move(size_handle));
    free_bytes_ -= bytes;
  }

  void add_gap(uint64_t offset, uint64_t size) {
    free_bytes_ += size;
    if (!spare_offset_node_) {
      by_offset_.emplace(offset, size);
      by_size_.emplace(size, offset);
      return;
    }
    spare_offset_node_.key() = offset;
    spare_offset_node_.mapped() = size;
    spare_size_node_.value() = {size, offset};
    by_offset_.insert(std::move(spare_offset_node_));
    by_size_.insert(std::move(spare_size_node_));
  }

  void remove_gap(GapsByOffset::iterator gap) {
    free_bytes_ -= gap->second;
    spare_size_node_ = by_size_.extract({gap->second, gap->first});
    spare_offset_node_ = by_offset_.extract(gap);
  }

  uint64_t capacity_bytes_;
  uint64_t free_bytes_ = 0;
  GapsByOffset by_offset_;
  GapsBySize by_size_;
  // The tree nodes of the last gap to go, for the next. In a full pool, each put has one of each.
  GapsByOffset::node_type spare_offset_node_;
  GapsBySize::node_type spare_size_node_;
};

}  // namespace kvpool
