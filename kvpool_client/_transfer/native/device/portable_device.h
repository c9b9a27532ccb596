// The native half of the portable path, for any device that torch can drive. The Python half is
// ../../device/portable.py.
//
// It cuts tiles into equal cells, so that Python can see all device memory as one table and move
// any number of layers with one indexing call. Bytes pass through a pinned host buffer, and the CPU
// sums them as it copies them. Tiles that a NIC will read are summed on the device instead.
#pragma once

#include "../runtime/call_queue.h"
#include "buffer_pool.h"
#include "device.h"

namespace kvpool {

// A device whose chunks a Python thread moves, by torch operations.
class PortableDevice : public Device {
 public:
  static constexpr uint64_t kDataBytes = 32 << 20;
  static constexpr uint64_t kMaxCells = 1 << 18;
  // The CPU works on one buffer while the device works on the other.
  static constexpr size_t kBufferCount = 2;

  // A pinned host buffer: the cells' bytes, then columns with a number for each cell. Python reads
  // and writes the same memory.
  struct HostBuffer {
    uint8_t data[kDataBytes];
    uint64_t rows[kMaxCells];  // Each cell's row in the table.
    // The arguments of the call "sum".
    uint64_t masks[kMaxCells];
    uint64_t steps[kMaxCells];
    // Its results.
    uint64_t products[kMaxCells];
    uint64_t words[kMaxCells];
  };

  // The caller keeps `buffers` until the data plane is closed.
  PortableDevice(WorkerPool& workers, HostBuffer* buffers, std::shared_ptr<CallQueue> calls)
      : Device(workers), buffers_(buffers), calls_(std::move(calls)) {}

  uint64_t chunk_bytes(bool) const override { return kDataBytes; }

 private:
  using Numbers = std::vector<size_t>;  // Of tiles in a chunk.

  Async<bool> move_chunk(const Chunk& chunk, uint64_t& staged_bytes) override {
    // One Python thread makes every call, so there is nothing to gain by fetching a get early.
    bool succeeded = co_await wait_for_queued_work(*chunk.transfer);
    if (!succeeded) co_return false;
    BufferPool::Checkout checkout(free_buffers_);
    co_await checkout.acquire(*chunk.transfer);

    Numbers copied;
    Numbers summed;  // On the device, with no copy.
    for (size_t number = 0; number < chunk.tiles.size(); ++number) {
      const Tile& tile = chunk.tiles[number];
      const bool is_whole_words = !tile.phase && alignment_of(tile) >= 8;
      const bool stays_on_device = chunk.mode == Mode::kGather && tile.buffer_offset == kNotCopied;
      if (stays_on_device && is_whole_words)
        summed.push_back(number);
      else
        copied.push_back(number);
    }
    std::vector<Extent> all_ranges = chunk.ranges;
    std::span<Extent> ranges = all_ranges;
    for (std::span<const size_t> rest = copied; succeeded && !rest.empty();) {
      const CellBatch batch = take_batch(chunk, rest, checkout.number());
      succeeded = co_await copy_batch(chunk, batch, ranges);
      if (chunk.mode != Mode::kZero) staged_bytes += batch.cell_count * batch.cell_bytes;
    }
    for (std::span<const size_t> rest = summed; succeeded && !rest.empty();) {
      const CellBatch batch = take_batch(chunk, rest, checkout.number());
      succeeded = co_await sum_batch(chunk, batch);
    }
    co_return succeeded;
  }

  // Tiles that one call moves. The table starts at `address`, and has a cell in each row.
  struct CellBatch {
    std::span<const size_t> numbers;
    size_t buffer;
    uint64_t address, row_count;
    uint64_t cell_bytes, cell_count;
  };

  // The largest power of two that divides the address and size of each piece.
  static uint64_t alignment_of(const Tile& tile) {
    const uint64_t bits = tile.address | tile.piece_stride | tile.piece_bytes;
    return bits & -bits;
  }

  // Removes as many tiles as fit in a buffer, and writes their cells' rows there.
  CellBatch take_batch(const Chunk& chunk, std::span<const size_t>& numbers, size_t buffer) const {
    uint64_t bytes = 0;
    uint64_t cell_bytes = kLargestTileBytes;
    size_t count = 0;
    for (; count < numbers.size(); ++count) {
      const Tile& tile = chunk.tiles[numbers[count]];
      const uint64_t smaller = std::min(cell_bytes, alignment_of(tile));
      if (bytes + tile.bytes > std::min(kDataBytes, kMaxCells * smaller)) break;
      bytes += tile.bytes;
      cell_bytes = smaller;
    }
    CellBatch batch{numbers.first(count), buffer, 0, 0, cell_bytes, bytes / cell_bytes};
    numbers = numbers.subspan(count);

    const std::span<uint64_t> rows(buffers_[buffer].rows, batch.cell_count);
    auto next = rows.begin();
    for (size_t number : batch.numbers) {
      const Tile& tile = chunk.tiles[number];
      for (uint64_t piece = 0; piece < tile.bytes / tile.piece_bytes; ++piece)
        for (uint64_t at = 0; at < tile.piece_bytes; at += cell_bytes) {
          *next = (tile.address + piece * tile.piece_stride + at) / cell_bytes;
          ++next;
        }
    }
    const auto [lowest, highest] = std::ranges::minmax(rows);
    for (uint64_t& row : rows) row -= lowest;
    batch.address = lowest * cell_bytes;
    batch.row_count = highest - lowest + 1;
    return batch;
  }

  Async<bool> copy_batch(const Chunk& chunk, CellBatch batch, std::span<Extent>& ranges) {
    if (chunk.mode == Mode::kScatter) copy_on_host(chunk, batch, ranges);
    const char* names[] = {"gather", "scatter", "zero"};  // In the order of Mode.
    const bool succeeded = co_await call(names[size_t(chunk.mode)], batch);
    if (succeeded && chunk.mode == Mode::kGather) copy_on_host(chunk, batch, ranges);
    co_return succeeded;
  }

  // Copies between the buffer and the chunk's host memory. It sums the buffer's bytes, which
  // nothing else can change.
  void copy_on_host(const Chunk& chunk, CellBatch batch, std::span<Extent>& ranges) const {
    uint8_t* bytes = buffers_[batch.buffer].data;
    for (size_t number : batch.numbers) {
      const Tile& tile = chunk.tiles[number];
      if (chunk.mode == Mode::kScatter)
        copy_from_ranges(bytes, *chunk.host, take(ranges, tile.bytes));
      else if (tile.buffer_offset != kNotCopied)
        copy_to_ranges(*chunk.host, take(ranges, tile.bytes), bytes);
      chunk.sums[number] = sum_tile(tile, bytes);
      bytes += tile.bytes;
    }
  }

  // Computes on the CPU the sums that the GPU's kernel would give for a tile.
  static TileSums sum_tile(const Tile& tile, const uint8_t* bytes) {
    const uint32_t head_bytes = std::min(tile.bytes, -tile.phase % 8);
    const uint32_t word_count = (tile.bytes - head_bytes) / 8;
    const uint32_t tail_start = head_bytes + 8 * word_count;
    Sums sums{tile.mask + (tile.phase ? tile.mask_step : 0), tile.mask_step};
    kBestKernel(sums, nullptr, bytes + head_bytes, word_count);
    TileSums result{sums.products, sums.words, 0, 0};
    std::memcpy(reinterpret_cast<uint8_t*>(&result.head) + tile.phase, bytes, head_bytes);
    std::memcpy(&result.tail, bytes + tail_start, tile.bytes - tail_start);
    return result;
  }

  // Has the device compute the sums of tiles that stay in its memory.
  Async<bool> sum_batch(const Chunk& chunk, CellBatch batch) {
    HostBuffer& buffer = buffers_[batch.buffer];
    for_each_cell(chunk, batch, [&](size_t cell, size_t number, uint64_t offset) {
      const Tile& tile = chunk.tiles[number];
      buffer.masks[cell] = tile.mask + offset / 8 * tile.mask_step;
      buffer.steps[cell] = tile.mask_step;
    });
    const bool succeeded = co_await call("sum", batch);
    if (!succeeded) co_return false;
    for_each_cell(chunk, batch, [&](size_t cell, size_t number, uint64_t) {
      chunk.sums[number].products += buffer.products[cell];
      chunk.sums[number].words += buffer.words[cell];
    });
    co_return true;
  }

  // Calls visit(cell, tile's number, offset in the tile).
  template <class Visit>
  static void for_each_cell(const Chunk& chunk, CellBatch batch, Visit visit) {
    size_t cell = 0;
    for (size_t number : batch.numbers)
      for (uint64_t offset = 0; offset < chunk.tiles[number].bytes; offset += batch.cell_bytes) {
        visit(cell, number, offset);
        ++cell;
      }
  }

  // Asks the Python half for an operation on a batch, and waits for it.
  Async<bool> call(const char* name, CellBatch batch) {
    std::shared_ptr<Call> call = calls_->add(
        name, {{batch.buffer, batch.address, batch.row_count, batch.cell_bytes, batch.cell_count}});
    return poll_until_done(workers_, [call] { return call->poll(); });
  }

  HostBuffer* const buffers_;
  const std::shared_ptr<CallQueue> calls_;
  BufferPool free_buffers_{workers_, kBufferCount};
};

}  // namespace kvpool
