// Queues the commits and frees that the master sends to each segment, for its ledger.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "kvpool_server/master/native/index/entry.h"
#include "kvpool_server/master/native/index/namespace_registry.h"

namespace kvpool {

// One extent of one block, in a log or an inventory. kvpool.proto defines the layout, and nodes
// keep these records on disk.
struct LedgerRecord {
  NamespaceId namespace_id;
  Key key;
  Key parent;
  uint64_t write_id;  // 0: the extent at this offset is free.
  uint64_t offset;
  uint32_t extent_bytes;
  uint32_t size;  // Of the whole block.
  uint16_t extent_index;
  uint16_t extent_count;
  uint32_t has_parent;
};
static_assert(sizeof(LedgerRecord) == 112);

// Everything about a block except its place.
struct BlockDescription {
  NamespaceNumber ns;
  Key key;
  std::optional<Key> parent;
  uint64_t write_id;
  uint32_t size;
};

// The records that each segment has yet to be sent. Nothing is kept for a log that is not open.
class SegmentLogs {
 public:
  explicit SegmentLogs(const NamespaceRegistry& namespaces) : namespaces_(namespaces) {}

  void open(SegmentSlot slot) { logs_.try_emplace(slot); }
  void close(SegmentSlot slot) { logs_.erase(slot); }
  size_t size(SegmentSlot slot) const { return logs_.at(slot).size(); }

  void log_commit(SegmentSlot slot, const BlockDescription& block,
                  std::span<const Extent> extents) {
    const auto log = logs_.find(slot);
    if (log == logs_.end()) return;
    for (uint16_t i = 0; i < extents.size(); ++i) {
      log->second.push_back({
          .namespace_id = namespaces_.id(block.ns),
          .key = block.key,
          .parent = block.parent.value_or(Key{}),
          .write_id = block.write_id,
          .offset = extents[i].offset,
          .extent_bytes = uint32_t(extents[i].size),
          .size = block.size,
          .extent_index = i,
          .extent_count = uint16_t(extents.size()),
          .has_parent = block.parent.has_value(),
      });
    }
  }

  void log_free(SegmentSlot slot, std::span<const Extent> extents) {
    const auto log = logs_.find(slot);
    if (log == logs_.end()) return;
    for (Extent extent : extents) {
      LedgerRecord& record = log->second.emplace_back();
      record.offset = extent.offset;
    }
  }

  // Removes and returns the oldest records.
  std::vector<LedgerRecord> take(SegmentSlot slot, size_t max_records) {
    std::deque<LedgerRecord>& log = logs_.at(slot);
    const auto end = log.begin() + std::min(max_records, log.size());
    std::vector<LedgerRecord> records(log.begin(), end);
    log.erase(log.begin(), end);
    return records;
  }

 private:
  const NamespaceRegistry& namespaces_;
  std::unordered_map<SegmentSlot, std::deque<LedgerRecord>> logs_;
};

}  // namespace kvpool
