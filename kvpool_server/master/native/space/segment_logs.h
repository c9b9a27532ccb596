// Queues the commits and frees that the master sends to each segment, for its ledger.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <unordered_set>
#include <vector>

#include "kvpool_server/master/native/space/record_queue.h"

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

  void open(SegmentSlot slot) {
    if (slot >= logs_.size()) logs_.resize(slot + 1);
    if (!logs_[slot]) logs_[slot] = std::make_unique<RecordQueue>();
  }
  void close(SegmentSlot slot) {
    if (find(slot)) logs_[slot].reset();
    long_.erase(slot);
  }

  // Whether some segment is far behind. Labels can make records faster than a node takes them.
  bool has_long_log() const { return !long_.empty(); }
  size_t size(SegmentSlot slot) const { return at(slot).size(); }

  // The segments that have at least so many records to be sent.
  std::vector<SegmentSlot> slots_with(size_t min_records) const {
    std::vector<SegmentSlot> slots;
    for (size_t slot = 0; slot < logs_.size(); ++slot) {
      if (logs_[slot] && logs_[slot]->size() >= min_records) slots.push_back(slot);
    }
    return slots;
  }

  // `earlier` is the label with which this place was logged before, if it was.
  void log_commit(SegmentSlot slot, const BlockDescription& block, std::span<const Extent> extents,
                  LabelId earlier = kPlainLabel) {
    if (!find(slot)) return;
    RecordQueue& log = *logs_[slot];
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
    if (!find(slot)) return;
    RecordQueue& log = *logs_[slot];
    for (Extent extent : extents) add_free(log, extent.offset);
    free_label_records(log, extents[0].offset, 0, label);
  }

  // Has the ledger drop these records of its inventory.
  void log_refused(SegmentSlot slot, std::span<const LedgerRecord> records) {
    if (!find(slot)) return;
    RecordQueue& log = *logs_[slot];
    for (const LedgerRecord& record : records) add_free(log, record.offset);
  }

  // Removes the oldest records, and copies them to the buffer that `allocate(bytes)` returns. It
  // exceeds the limit rather than split a block.
  void take(SegmentSlot slot, size_t max_records, auto allocate) {
    RecordQueue& log = at(slot);
    size_t count = std::min(max_records, log.size());
    while (count < log.size() && log[count].extent_index > 0) ++count;
    log.pop_front(count, allocate(count * sizeof(LedgerRecord)));
    if (log.size() <= kLongRecords) long_.erase(slot);
  }

 private:
  static constexpr size_t kLongRecords = 1 << 20;

  RecordQueue* find(SegmentSlot slot) const {
    return slot < logs_.size() ? logs_[slot].get() : nullptr;
  }

  RecordQueue& at(SegmentSlot slot) const {
    if (!find(slot)) throw std::out_of_range("that segment's log is not open");
    return *logs_[slot];
  }

  static void add_free(RecordQueue& log, uint64_t offset) {
    LedgerRecord record{};
    record.offset = offset;
    log.push_back(record);
  }

  // Frees the records of a label, but for the first `kept`.
  void free_label_records(RecordQueue& log, uint64_t block_offset, size_t kept,
                          LabelId label) const {
    for (size_t i = kept; i < label_record_count(labels_, label); ++i) {
      add_free(log, block_offset + 1 + i);
    }
  }

  const NamespaceRegistry& namespaces_;
  const LabelTable& labels_;
  std::vector<std::unique_ptr<RecordQueue>> logs_;  // By slot. Null unless it is open.
  std::unordered_set<SegmentSlot> long_;
};

}  // namespace kvpool
