// An accelerator whose memory holds a cache. The transports reach that memory only through this.
#pragma once

#include "../blocks/host_memory.h"
#include "../blocks/regions.h"
#include "../runtime/worker_pool.h"
#include "tile.h"

namespace kvpool {

// A chunk is the tiles that a device moves together, through one of its buffers.
struct Chunk {
  Mode mode = Mode::kZero;
  const Transfer* transfer = nullptr;
  std::span<const Tile> tiles;
  std::span<TileSums> sums;  // For the device to fill, one for each tile.
  // The host's side of the tiles that are copied: `bytes` bytes, in these ranges of `host`.
  HostMemory* host = nullptr;
  std::vector<Extent> ranges;
  uint64_t bytes = 0;
  // Whether the device can reach those ranges by DMA. If not, the CPU copies them.
  bool is_pinned = false;
};

// The result of a device's copy of one task.
struct DeviceCopy {
  std::vector<uint64_t> checksums;  // One for each part.
  uint64_t staged_bytes = 0;        // Those that the CPU had to copy as well.
};

// The base class of the native and portable paths. It cuts tasks into tiles and chunks, and joins
// the tiles' sums into checksums. A subclass moves the chunks, and reports its own failures. After
// one, the coroutines here throw GivenUp.
class Device {
 public:
  static constexpr size_t kMaxTiles = 8192;   // In one chunk.
  static constexpr int kConcurrentTasks = 4;  // Enough to keep it busy in one direction.

  explicit Device(WorkerPool& workers) : workers_(workers) {}
  virtual ~Device() = default;

  // The most bytes that one chunk copies.
  virtual uint64_t chunk_bytes(bool is_pinned) const = 0;

  // Starts to pin host memory in the background, if this device has any use for that.
  virtual void pin(const std::shared_ptr<HostMemory>&) {}

  // Copies a task between the cache and `ranges` of host memory, in its transfer's direction. A put
  // leaves out what a NIC will read from `registered`, and only takes its checksums.
  Async<DeviceCopy> copy(Task task, std::shared_ptr<HostMemory> host, std::vector<Extent> ranges,
                         const Regions& registered) {
    pin(host);
    const Mode mode = task.transfer.is_put ? Mode::kGather : Mode::kScatter;
    std::vector<Tile> tiles = cut_into_tiles(task, registered);
    std::vector<TileSums> sums(tiles.size());
    Chunk chunk;
    chunk.mode = mode;
    chunk.transfer = &task.transfer;
    chunk.host = host.get();
    chunk.is_pinned = std::ranges::all_of(
        ranges, [&](Extent range) { return range.offset + range.size <= host->pinned_bytes; });
    DeviceCopy result;
    co_await move_tiles(chunk, tiles, sums, ranges, result.staged_bytes);
    result.checksums = join_sums(task, tiles, sums);
    co_return result;
  }

  // Fills a task's memory on the device with zeros.
  Async<> zero(Task task) {
    std::vector<Tile> tiles = cut_into_tiles(task, kNoRegions);
    for (Tile& tile : tiles) tile.buffer_offset = kNotCopied;
    std::vector<TileSums> sums(tiles.size());
    Chunk chunk;
    chunk.transfer = &task.transfer;
    uint64_t staged_bytes = 0;
    co_await move_tiles(chunk, tiles, sums, std::span<Extent>(), staged_bytes);
  }

 protected:
  // Moves one chunk, and returns whether that succeeded. When it returns, the device no longer
  // touches the chunk's memory, even after a failure. It adds the bytes that the CPU copied to
  // `staged_bytes`.
  virtual Async<bool> move_chunk(const Chunk& chunk, uint64_t& staged_bytes) = 0;

  // A get may fetch its bytes early, but must await this before it writes to the cache.
  Async<bool> wait_for_queued_work(const Transfer& transfer) {
    return poll_until_done(workers_, [&transfer] { return transfer.queued_work.load(); });
  }

  WorkerPool& workers_;

 private:
  // Groups tiles into chunks that fit a buffer, and moves one chunk after another.
  Async<> move_tiles(Chunk& chunk, std::span<Tile> tiles, std::span<TileSums> sums,
                     std::span<Extent> ranges, uint64_t& staged_bytes) {
    const uint64_t max_bytes = chunk_bytes(chunk.is_pinned);
    while (!tiles.empty()) {
      size_t count = 0;
      for (chunk.bytes = 0; count < std::min(tiles.size(), kMaxTiles); ++count) {
        Tile& tile = tiles[count];
        if (tile.buffer_offset == kNotCopied) continue;
        if (chunk.bytes + tile.bytes > max_bytes) break;
        tile.buffer_offset = chunk.bytes;
        chunk.bytes += tile.bytes;
      }
      if (chunk.mode != Mode::kZero && chunk.transfer->cancelled()) throw GivenUp();
      chunk.tiles = tiles.first(count);
      chunk.sums = sums.first(count);
      chunk.ranges = take(ranges, chunk.bytes);
      const bool succeeded = co_await move_chunk(chunk, staged_bytes);
      if (!succeeded) throw GivenUp();
      tiles = tiles.subspan(count);
      sums = sums.subspan(count);
    }
  }

  // Lists a task's tiles, in order. The tiles that are to be copied get their buffer offsets later,
  // chunk by chunk.
  static std::vector<Tile> cut_into_tiles(Task task, const Regions& registered) {
    std::vector<Tile> tiles;
    for_each_part(task.slices, [&](size_t row, size_t part) {
      const Checksum checksum = task.transfer.new_checksum(row, part);
      uint64_t offset = 0;
      task.transfer.for_each_stripe(row, part, [&](const Stripe& stripe) {
        const u32 buffer_offset = registered.find(stripe) ? kNotCopied : 0;
        auto add = [&](uint64_t address, uint64_t piece_bytes, uint64_t piece_count) {
          const auto [mask, step] = checksum.mask_at(offset);
          tiles.push_back({address, piece_count > 1 ? stripe.piece_stride : 0, mask, step,
                           u32(piece_bytes * piece_count), u32(piece_bytes), buffer_offset,
                           u32(offset % 8)});
          offset += piece_bytes * piece_count;
        };
        if (stripe.piece_count == 1) {
          for (uint64_t at = 0; at < stripe.piece_bytes; at += kLargestTileBytes)
            add(stripe.address + at, std::min<uint64_t>(kLargestTileBytes, stripe.piece_bytes - at),
                1);
          return;
        }
        static_assert(Layout::kSmallestNicPiece <= kLargestTileBytes);
        const uint64_t per_tile = kLargestTileBytes / stripe.piece_bytes;
        for (uint64_t piece = 0; piece < stripe.piece_count; piece += per_tile)
          add(stripe.address + piece * stripe.piece_stride, stripe.piece_bytes,
              std::min(per_tile, stripe.piece_count - piece));
      });
    });
    return tiles;
  }

  // Returns the checksum of each part, from the sums of its tiles.
  static std::vector<uint64_t> join_sums(Task task, std::span<const Tile> tiles,
                                         std::span<const TileSums> sums) {
    std::vector<uint64_t> checksums;
    size_t next = 0;
    for_each_part(task.slices, [&](size_t row, size_t part) {
      Checksum checksum = task.transfer.new_checksum(row, part);
      for (uint64_t left = task.transfer.layout(row).parts()[part].size; left; ++next) {
        const TileSums& tile = sums[next];
        checksum.add_sums(tiles[next].bytes, tile.products, tile.words, tile.head, tile.tail);
        left -= tiles[next].bytes;
      }
      checksums.push_back(checksum.value());
    });
    return checksums;
  }
};

}  // namespace kvpool
