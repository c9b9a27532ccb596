// One batch of blocks on its way to or from the pool, whatever carries it.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>

#include "checksum.h"
#include "layout.h"

namespace kvpool {

using Clock = std::chrono::steady_clock;

enum class Result : uint8_t { kNoTicket, kMoved, kCorrupt, kFailed };

// A block in the caller's memory. The caller keeps that memory alive until the transfer is done.
struct Value {
  std::shared_ptr<const Layout> layout;
  uint64_t block;
};

// Some consecutive parts of one block: the smallest unit of work.
struct Slice {
  size_t row, first_part, end_part;
  uint64_t bytes;  // Checksums included.
};
using Slices = std::span<const Slice>;

// Removes and returns the leading slices that fit in `bytes`, and at least one.
inline Slices take(Slices& slices, uint64_t bytes) {
  size_t count = 1;
  for (uint64_t total = slices[0].bytes; count < slices.size(); ++count)
    if ((total += slices[count].bytes) > bytes) break;
  Slices taken = slices.first(count);
  slices = slices.subspan(count);
  return taken;
}

// With their checksums.
inline uint64_t total_bytes(Slices slices) {
  uint64_t total = 0;
  for (const Slice& slice : slices) total += slice.bytes;
  return total;
}

// Calls visit(row, part) for each part of the slices, in order.
template <class Visit>
void for_each_part(Slices slices, Visit visit) {
  for (const Slice& slice : slices)
    for (size_t part = slice.first_part; part < slice.end_part; ++part) visit(slice.row, part);
}

class Transfer {
 public:
  static constexpr uint64_t kSliceBytes = 257 << 10;

  // A row whose ticket does not match its value's size fails without moving.
  Transfer(bool is_put, uint64_t namespace_seed, std::span<const Key> keys,
           std::vector<Ticket> tickets, std::vector<Extent> extents, std::vector<Value> values)
      : is_put(is_put),
        tickets_(std::move(tickets)),
        extents_(std::move(extents)),
        values_(std::move(values)),
        seeds_(keys.size()),
        results_(keys.size()) {
    if (tickets_.size() != keys.size() || values_.size() != keys.size())
      throw std::invalid_argument("keys, tickets and values differ in number");
    for (size_t row = 0; row < keys.size(); ++row) {
      if (!tickets_[row].write_id) continue;
      results_[row] = is_sound(row) ? Result::kMoved : Result::kFailed;
      seeds_[row] = mix(mix(namespace_seed, keys[row]) ^ tickets_[row].write_id);
      if (results_[row] == Result::kMoved) add_slices(row);
    }
  }

  const bool is_put;

  const std::map<uint16_t, std::vector<Slice>>& slices_by_node() const { return slices_; }
  const Layout& layout(size_t row) const { return *values_[row].layout; }
  Checksum new_checksum(size_t row, size_t part) const {
    return Checksum(mix(seeds_[row] + layout(row).parts()[part].index));
  }

  // Calls visit(memory, size) for each piece of a part.
  template <class Visit>
  void for_each_piece(size_t row, size_t part, Visit visit) const {
    layout(row).for_each_piece(values_[row].block, part, visit);
  }

  // Calls visit(segment_offset, size) for each place that holds bytes of this block's range.
  template <class Visit>
  void for_each_range(size_t row, uint64_t offset, uint64_t size, Visit visit) const {
    const Ticket& ticket = tickets_[row];
    if (ticket.extent_count == 1) return size ? void(visit(ticket.offset + offset, size)) : void();
    for (const Extent* extent = &extents_[ticket.offset]; size; ++extent) {
      uint64_t skipped = std::min(offset, extent->size);
      uint64_t count = std::min(size, extent->size - skipped);
      if (count) visit(extent->offset + skipped, count);
      offset -= skipped, size -= count;
    }
  }

  // Calls visit(memory, segment_offset, size) for the bytes of a part, in order.
  template <class Visit>
  void for_each_pair(size_t row, size_t part, Visit visit) const {
    uint64_t offset = layout(row).parts()[part].offset;
    for_each_piece(row, part, [&](uint8_t* memory, uint64_t size) {
      for_each_range(row, offset, size, [&](uint64_t at, uint64_t count) {
        visit(memory, at, count);
        memory += count;
      });
      offset += size;
    });
  }

  // The same for a part's checksum, held at `memory`.
  template <class Visit>
  void for_each_checksum_pair(size_t row, size_t part, void* memory, Visit visit) const {
    auto* next = static_cast<uint8_t*>(memory);
    for_each_range(row, layout(row).checksum_offset(part), 8, [&](uint64_t at, uint64_t count) {
      visit(next, at, count);
      next += count;
    });
  }

  bool lies_within(Slices slices, uint64_t segment_bytes) const {
    bool within = true;
    for (const Slice& slice : slices)
      for_each_range(slice.row, 0, tickets_[slice.row].size, [&](uint64_t at, uint64_t size) {
        within &= size <= segment_bytes && at <= segment_bytes - size;
      });
    return within;
  }

  void mark_corrupt(size_t row) { results_[row] = Result::kCorrupt; }

  // Every slice is finished exactly once, by a thread that will not touch its memory again.
  void finish(Slices slices, bool delivered) {
    if (!delivered)
      for (const Slice& slice : slices) results_[slice.row] = Result::kFailed;
    release(slices.size());
  }

  // Called once by whoever hands out the slices, so that a transfer with none ends too.
  void seal() { release(1); }

  // Slices that have not started will fail. Memory is still in use until done().
  void cancel() { cancelled_ = true; }
  bool cancelled() const { return cancelled_; }
  bool done() const { return done_; }
  double seconds() const { return std::chrono::duration<double>(ended_ - started_).count(); }

  void wait() {
    std::unique_lock lock(mutex_);
    ending_.wait(lock, [&] { return done(); });
  }

  std::vector<Result> results() const { return {results_.begin(), results_.end()}; }

  // Payload bytes moved to or from a node, and blocks that it failed to deliver.
  std::pair<uint64_t, uint64_t> tally(uint16_t node) const {
    uint64_t moved = 0, failed = 0;
    for (const Slice& slice : slices_.at(node)) {
      Result result = results_[slice.row];
      if (result == Result::kMoved) moved += slice.bytes - 8 * (slice.end_part - slice.first_part);
      failed += result == Result::kFailed && slice.first_part == 0;
    }
    return {moved, failed};
  }

 private:
  bool is_sound(size_t row) const {
    const Ticket& ticket = tickets_[row];
    if (ticket.size != layout(row).stored_bytes()) return false;
    if (ticket.extent_count == 1) return true;
    if (ticket.offset > extents_.size() || ticket.extent_count > extents_.size() - ticket.offset)
      return false;
    uint64_t total = 0;
    for (size_t i = 0; i < ticket.extent_count; ++i)
      total += std::min<uint64_t>(extents_[ticket.offset + i].size, ticket.size);
    return total >= ticket.size;
  }

  void add_slices(size_t row) {
    const std::vector<Part>& parts = layout(row).parts();
    for (size_t part = 0; part < parts.size(); ++unfinished_) {
      Slice slice{row, part, part, 0};
      do slice.bytes += parts[slice.end_part++].size + 8;
      while (slice.end_part < parts.size() &&
             slice.bytes + parts[slice.end_part].size + 8 <= kSliceBytes);
      slices_[tickets_[row].node].push_back(slice);
      part = slice.end_part;
    }
  }

  void release(size_t count) {
    if (unfinished_.fetch_sub(count) != count) return;
    // What a failed get copied may be another prompt's KV.
    for (size_t row = 0; !is_put && row < results_.size(); ++row)
      if (results_[row] != Result::kMoved)
        for (size_t part = 0; part < layout(row).parts().size(); ++part)
          for_each_piece(row, part, [](uint8_t* to, uint64_t size) { std::memset(to, 0, size); });
    std::lock_guard lock(mutex_);
    ended_ = Clock::now();
    done_ = true;
    ending_.notify_all();
  }

  std::vector<Ticket> tickets_;
  std::vector<Extent> extents_;
  std::vector<Value> values_;
  std::vector<uint64_t> seeds_;
  std::vector<std::atomic<Result>> results_;
  std::map<uint16_t, std::vector<Slice>> slices_;
  std::atomic<size_t> unfinished_ = 1;
  std::atomic<bool> cancelled_ = false, done_ = false;
  Clock::time_point started_ = Clock::now(), ended_ = started_;
  std::mutex mutex_;
  std::condition_variable ending_;
};

// Copies arriving parts to the caller's memory, and adds their checksums to `checksums`.
// read(size, visit) calls visit(bytes, count) for the next `size` bytes.
inline void copy_parts(const Transfer& transfer, Slices slices, std::vector<uint64_t>& checksums,
                       auto read) {
  for_each_part(slices, [&](size_t row, size_t part) {
    Checksum checksum = transfer.new_checksum(row, part);
    transfer.for_each_piece(row, part, [&](uint8_t* to, uint64_t size) {
      read(size, [&](const uint8_t* from, uint64_t n) { checksum.copy(to, from, n), to += n; });
    });
    checksums.push_back(checksum.value());
  });
}

// A `read` for bytes that lie end to end.
inline auto reader(const uint8_t* from) {
  return [from](uint64_t size, auto visit) mutable { visit(from, size), from += size; };
}

// Ends a get. `stored` holds the checksums that came with the parts.
inline void verify(Transfer& transfer, Slices slices, const uint64_t* checksums, const void* stored) {
  publish_copies();
  auto* next = static_cast<const uint8_t*>(stored);
  for_each_part(slices, [&](size_t row, size_t) {
    if (std::memcmp(checksums++, next, 8)) transfer.mark_corrupt(row);
    next += 8;
  });
}

// Slices of one transfer, all on one node, that are moved in one go.
struct Task {
  std::shared_ptr<Transfer> transfer;
  Slices slices;
};

inline std::vector<Task> split(const std::shared_ptr<Transfer>& transfer, uint16_t node,
                               uint64_t task_bytes) {
  std::vector<Task> tasks;
  for (Slices rest = transfer->slices_by_node().at(node); !rest.empty();)
    tasks.push_back({transfer, take(rest, task_bytes)});
  return tasks;
}

}  // namespace kvpool
