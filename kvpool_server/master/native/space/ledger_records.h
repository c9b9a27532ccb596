// Turns a block into the records that its segment's ledger keeps, and back.
#pragma once

#include <cstring>
#include <optional>
#include <span>
#include <string>

#include "kvpool_server/master/native/index/label_table.h"
#include "kvpool_server/master/native/index/namespace_registry.h"
#include "kvpool_server/master/native/space/allocator.h"

namespace kvpool {

// One extent of one block, or one piece of its label, in a log or an inventory. kvpool.proto
// defines the layout, and nodes keep these records on disk.
//
// Every node keeps a label's records, since they look like any others. A master from before labels
// finds a labelled block's count of extents impossible, and so drops the block.
struct LedgerRecord {
  static constexpr uint32_t kHasParent = 1;
  static constexpr uint32_t kIsSearchable = 2;
  static constexpr uint16_t kHasLabel = 1 << 15;  // In extent_count.

  NamespaceId namespace_id;
  Key key;  // In a label's record, these two hold its piece of the label.
  Key parent;
  uint64_t write_id;  // 0: the extent at this offset is free.
  uint64_t offset;
  uint32_t extent_bytes;
  uint32_t size;  // Of the whole block.
  uint16_t extent_index;
  uint16_t extent_count;
  uint32_t flags;
};
static_assert(sizeof(LedgerRecord) == 112);

constexpr size_t kLabelPieceBytes = 2 * sizeof(Key);
// A label's records take the offsets after the block's first, at which no extent can start.
static_assert(Label::kMaxEncodedBytes / kLabelPieceBytes < Allocator::kAlignmentBytes);

inline size_t label_record_count(const LabelTable& labels, LabelId id) {
  return has_policy(id) ? (labels.encoded(id).size() + kLabelPieceBytes - 1) / kLabelPieceBytes : 0;
}

// Appends a label's records after those of its block's extents, of which `first` is the first.
void append_label_records(auto& log, LedgerRecord first, std::string bytes) {
  const uint16_t extent_count = first.extent_count & ~LedgerRecord::kHasLabel;
  for (size_t i = 0; i * kLabelPieceBytes < bytes.size(); ++i) {
    bytes.resize(std::max(bytes.size(), (i + 1) * kLabelPieceBytes));
    LedgerRecord record = first;
    std::memcpy(&record.key, &bytes[i * kLabelPieceBytes], sizeof(Key));
    std::memcpy(&record.parent, &bytes[i * kLabelPieceBytes + sizeof(Key)], sizeof(Key));
    record.offset = first.offset + 1 + i;
    record.extent_bytes = 0;
    record.extent_index = extent_count + i;
    log.push_back(record);
  }
}

// The records of the first block of an inventory, which must not be empty. They are consecutive,
// and only the first has an extent_index of 0.
inline std::span<const LedgerRecord> first_block(std::span<const LedgerRecord> records) {
  size_t count = 1;
  while (count < records.size() && records[count].extent_index > 0 &&
         records[count].write_id == records[0].write_id) {
    ++count;
  }
  return records.first(count);
}

// Fills `extents` and `label` from a block's records. Returns false if those are malformed.
inline bool read_block(std::span<const LedgerRecord> records, std::vector<Extent>& extents,
                       Label& label) {
  const LedgerRecord& first = records[0];
  const size_t extent_count = first.extent_count & ~LedgerRecord::kHasLabel;
  const bool has_label = first.extent_count & LedgerRecord::kHasLabel;
  const bool is_whole =
      first.write_id != 0 && first.extent_index == 0 && extent_count > 0 &&
      extent_count <= Allocator::kMaxExtents &&
      (has_label ? extent_count < records.size() : extent_count == records.size());
  if (!is_whole) return false;
  extents.clear();
  for (const LedgerRecord& each : records.first(extent_count)) {
    extents.push_back({each.offset, each.extent_bytes});
  }
  if (!has_label) return true;
  std::string bytes;
  for (const LedgerRecord& each : records.subspan(extent_count)) {
    if (each.offset != first.offset + 1 + bytes.size() / kLabelPieceBytes) return false;
    for (const Key& half : {each.key, each.parent}) {
      bytes.append(reinterpret_cast<const char*>(&half), sizeof(Key));
    }
  }
  std::optional<Label> decoded = Label::decode(bytes);
  if (decoded) label = std::move(*decoded);
  return decoded.has_value();
}

}  // namespace kvpool
