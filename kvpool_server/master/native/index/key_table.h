// The hash table under an Index. It maps the hashes of keys to the ids of their entries.
#pragma once

#include <algorithm>
#include <vector>

#include "kvpool_server/master/native/index/arena.h"
#include "kvpool_server/master/native/index/entry.h"

namespace kvpool {

// A table of shards that all have one size, each with linear probing. A shard that fills splits in
// two (extendible hashing). So growth moves only a few cells at a time, and frees no memory.
//
// A hash's low bits give its first cell in a shard, and the bits above them choose the shard.
class KeyTable {
 public:
  using Hash = uint32_t;

  explicit KeyTable(Arena& arena) : arena_(arena) { directory_.push_back(new_shard(0)); }

  // Starts to fetch the cell at which a search for this hash begins.
  void prefetch(Hash hash) const { __builtin_prefetch(&cells_of(hash)[hash % kShardCells]); }

  // Returns the first id with this hash that `matches` accepts, or kNoEntry.
  EntryId find(Hash hash, auto matches) const {
    const Cell* cells = cells_of(hash);
    for (size_t at = hash % kShardCells; cells[at].id; at = next(at)) {
      if (cells[at].hash == hash && matches(cells[at].id)) return cells[at].id;
    }
    return kNoEntry;
  }

  void insert(Hash hash, EntryId id) {
    while (is_full(directory_[position_of(hash)].number)) split(hash);
    add({hash, id});
  }

  void erase(Hash hash, EntryId id) {
    const ShardRef shard = directory_[position_of(hash)];
    Cell* const cells = shard.cells;
    size_t gap = hash % kShardCells;
    while (cells[gap].id != id) gap = next(gap);
    // Moves later cells back over the gap, unless that would put one before where its probe starts.
    for (size_t at = next(gap); cells[at].id; at = next(at)) {
      if ((at - cells[at].hash) % kShardCells >= (at - gap) % kShardCells) {
        cells[gap] = cells[at];
        gap = at;
      }
    }
    cells[gap] = {};
    --shards_[shard.number].count;
  }

 private:
  static constexpr size_t kShardCells = 1 << 13;

  struct Cell {
    Hash hash;
    EntryId id;  // kNoEntry if the cell is empty.
  };

  struct Shard {
    uint16_t count;
    uint8_t depth;  // Its hashes agree in so many of the bits that choose a shard.
  };

  struct ShardRef {
    Cell* cells;
    size_t number;
  };

  static size_t next(size_t at) { return (at + 1) % kShardCells; }
  size_t position_of(Hash hash) const { return (hash / kShardCells) & position_mask_; }
  const Cell* cells_of(Hash hash) const { return directory_[position_of(hash)].cells; }

  // Shards fill at one rate. So their limits differ, from 58% to 73%, or they would split together.
  bool is_full(size_t number) const {
    return shards_[number].count >= kShardCells * (58 + number % 16) / 100;
  }

  ShardRef new_shard(uint8_t depth) {
    shards_.push_back({0, depth});
    return {arena_.allocate<Cell, kShardCells>(), shards_.size() - 1};
  }

  void add(Cell cell) {
    const ShardRef shard = directory_[position_of(cell.hash)];
    size_t at = cell.hash % kShardCells;
    while (shard.cells[at].id) at = next(at);
    shard.cells[at] = cell;
    ++shards_[shard.number].count;
  }

  // Splits this hash's shard by one more bit.
  void split(Hash hash) {
    const ShardRef old = directory_[position_of(hash)];
    const uint8_t depth = shards_[old.number].depth;
    const size_t new_bit = size_t(1) << depth;
    if (new_bit == directory_.size()) {
      directory_.resize(2 * new_bit);
      std::copy_n(directory_.begin(), new_bit, directory_.begin() + new_bit);
      position_mask_ = directory_.size() - 1;
    }
    const ShardRef added = new_shard(depth + 1);
    const size_t first_position = position_of(hash) % new_bit + new_bit;
    for (size_t at = first_position; at < directory_.size(); at += 2 * new_bit) {
      directory_[at] = added;
    }
    std::vector<Cell> moved(kShardCells);
    std::swap_ranges(moved.begin(), moved.end(), old.cells);
    shards_[old.number] = {0, uint8_t(depth + 1)};
    for (Cell cell : moved) {
      if (cell.id) add(cell);
    }
  }

  Arena& arena_;
  std::vector<Shard> shards_;
  std::vector<ShardRef> directory_;  // Its size is a power of two. A shard can appear many times.
  size_t position_mask_ = 0;
};

}  // namespace kvpool
