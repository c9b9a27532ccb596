// Queues the commits and frees that the master sends to each segment, for its ledger.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "kvpool_server/master/native/space/ledger_records.h"

namespace kvpool {

// Everything about a block except its place.
struct BlockDescription {
  NamespaceNumber ns;
  Key key;
  std::optional<Key> parent;
  uint64_t write_id;
  uint32_t size;
  LabelId label;
  uint8_t supplier_count;
};

// The records that each segment has yet to be sent. Nothing is kept for a log that is not open.
class SegmentLogs {
 public:
  SegmentLogs(const NamespaceRegistry& namespaces, const LabelTable& labels)
      : namespaces_(namespaces), labels_(labels) {}

  void open(SegmentSlot slot) { logs_.try_emplace(slot); }
  void close(SegmentSlot slot) {
    logs_.erase(slot);
    long_.erase(slot);
  }

  // Whether some segment is far behind. Labels can make records faster than a node takes them.
  bool has_long_log() const { return !long_.empty(); }
  size_t size(SegmentSlot slot) const { return logs_.at(slot).size(); }

  // `earlier` is the label with which this place was logged before, if it was.
  void log_commit(SegmentSlot slot, const BlockDescription& block, std::span<const Extent> extents,
                  LabelId earlier = kPlainLabel) {
    const auto found = logs_.find(slot);
    if (found == logs_.end()) return;
    std::deque<LedgerRecord>& log = found->second;
    const bool has_label = has_policy(block.label);
    for (uint16_t i = 0; i < extents.size(); ++i) {
      log.push_back({
          .namespace_id = namespaces_.id(block.ns),
          .key = block.key,
          .parent = block.parent.value_or(Key{}),
          .write_id = block.write_id,
          .offset = extents[i].offset,
          .extent_bytes = uint32_t(extents[i].size),
          .size = block.size,
          .extent_index = i,
          .extent_count = uint16_t(extents.size() | (has_label ? LedgerRecord::kHasLabel : 0)),
          .flags = (block.parent ? LedgerRecord::kHasParent : 0) |
                   (block.label == kPlainLabel ? LedgerRecord::kIsSearchable : 0),
      });
    }
    if (has_label) {
      append_label_records(log, log[log.size() - extents.size()], labels_.encoded(block.label));
    }
    free_label_records(log, extents[0].offset, label_record_count(labels_, block.label), earlier);
    if (log.size() > kLongRecords) long_.insert(slot);
  }

  void log_free(SegmentSlot slot, std::span<const Extent> extents, LabelId label) {
    const auto found = logs_.find(slot);
    if (found == logs_.end()) return;
    for (Extent extent : extents) found->second.emplace_back().offset = extent.offset;
    free_label_records(found->second, extents[0].offset, 0, label);
  }

  // Has the ledger drop these records of its inventory.
  void log_refused(SegmentSlot slot, std::span<const LedgerRecord> records) {
    const auto found = logs_.find(slot);
    if (found == logs_.end()) return;
    for (const LedgerRecord& record : records) found->second.emplace_back().offset = record.offset;
  }

  // Removes and returns the oldest records. It exceeds the limit rather than split a block.
  std::vector<LedgerRecord> take(SegmentSlot slot, size_t max_records) {
    std::deque<LedgerRecord>& log = logs_.at(slot);
    auto end = log.begin() + std::min(max_records, log.size());
    while (end != log.end() && end->extent_index > 0) ++end;
    std::vector<LedgerRecord> records(log.begin(), end);
    log.erase(log.begin(), end);
    if (log.size() <= kLongRecords) long_.erase(slot);
    return records;
  }

 private:
  static constexpr size_t kLongRecords = 1 << 20;

  // Frees the records of a label, but for the first `kept`.
  void free_label_records(std::deque<LedgerRecord>& log, uint64_t block_offset, size_t kept,
                          LabelId label) const {
    for (size_t i = kept; i < label_record_count(labels_, label); ++i) {
      log.emplace_back().offset = block_offset + 1 + i;
    }
  }

  const NamespaceRegistry& namespaces_;
  const LabelTable& labels_;
  std::unordered_map<SegmentSlot, std::deque<LedgerRecord>> logs_;
  std::unordered_set<SegmentSlot> long_;
};

}  // namespace kvpool
