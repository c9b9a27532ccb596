// What the table tells others: each node its commits and frees, and watchers what came and went.
#pragma once

#include <deque>
#include <unordered_map>

#include "kvpool_server/master/native/index/index.h"
#include "kvpool_server/master/native/index/names.h"

namespace kvpool {

// One extent of one block. kvpool.proto defines it, and nodes keep it on disk.
struct Record {
  NamespaceId namespace_id;
  Key key, parent;
  uint64_t write_id;  // 0: the extent at this offset is free.
  uint64_t offset;
  uint32_t extent_bytes, size;
  uint16_t extent, extent_count;
  uint32_t has_parent;
};
static_assert(sizeof(Record) == 112);

struct Change {
  NamespaceId namespace_id;
  Key key;
  uint8_t is_stored;
};
static_assert(sizeof(Change) == 49);

// A block, apart from where it is.
struct Block {
  uint32_t space;
  Key key;
  std::optional<Key> parent;
  uint64_t write_id;
  uint32_t size;
};

class Logs {
 public:
  explicit Logs(const Names& names) : names_(names) {}

  void open(uint16_t node) { logs_[node]; }
  void close(uint16_t node) { logs_.erase(node); }
  size_t size(uint16_t node) const { return logs_.at(node).size(); }

  void add(uint16_t node, const Block& block, std::span<const Extent> extents) {
    auto log = logs_.find(node);
    for (uint16_t i = 0; log != logs_.end() && i < extents.size(); ++i)
      log->second.push_back({names_.id(block.space), block.key, block.parent.value_or(Key{}),
                             block.write_id, extents[i].offset, uint32_t(extents[i].size),
                             block.size, i, uint16_t(extents.size()), block.parent.has_value()});
  }

  void free(uint16_t node, uint64_t offset) {
    if (auto log = logs_.find(node); log != logs_.end()) log->second.emplace_back().offset = offset;
  }

  std::vector<Record> take(uint16_t node, size_t most) {
    std::deque<Record>& log = logs_.at(node);
    const auto end = log.begin() + std::min(most, log.size());
    std::vector<Record> records(log.begin(), end);
    log.erase(log.begin(), end);
    return records;
  }

 private:
  const Names& names_;
  std::unordered_map<uint16_t, std::deque<Record>> logs_;
};

}  // namespace kvpool
