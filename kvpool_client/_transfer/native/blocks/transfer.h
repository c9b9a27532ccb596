// A transfer: the blocks of one put or get, and their progress, whichever transport moves them.
//
// A transfer has a row for each key. Each row's block is cut into slices, and a link takes several
// slices at a time as a task.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "../runtime/pending.h"
#include "checksum.h"
#include "layout.h"

namespace kvpool {

class Device;

// How one block of a transfer ended. Python has it as Result, in ../../handle.py.
enum class Result : uint8_t { kNoTicket, kMoved, kCorrupt, kFailed };

// A block in the caller's memory. The caller keeps that memory alive until the transfer is done.
struct Value {
  std::shared_ptr<const Layout> layout;
  uint64_t block;
};

// Some consecutive parts of one block: the smallest unit of work.
struct Slice {
  size_t row;
  size_t first_part, end_part;
  uint64_t bytes;  // Checksums included.

  uint64_t payload_bytes() const { return bytes - kChecksumBytes * (end_part - first_part); }
};
using Slices = std::span<const Slice>;

// Removes and returns the leading slices that fit in `bytes`, and at least one.
inline Slices take(Slices& slices, uint64_t bytes) {
  size_t count = 1;
  for (uint64_t total = slices[0].bytes; count < slices.size(); ++count) {
    total += slices[count].bytes;
    if (total > bytes) break;
  }
  Slices taken = slices.first(count);
  slices = slices.subspan(count);
  return taken;
}

// The size of the slices, with their checksums.
inline uint64_t total_bytes(Slices slices) {
  uint64_t total = 0;
  for (const Slice& slice : slices) total += slice.bytes;
  return total;
}

inline uint64_t payload_bytes(Slices slices) {
  uint64_t total = 0;
  for (const Slice& slice : slices) total += slice.payload_bytes();
  return total;
}

// Calls visit(row, part) for each part of the slices, in order.
template <class Visit>
void for_each_part(Slices slices, Visit visit) {
  for (const Slice& slice : slices)
    for (size_t part = slice.first_part; part < slice.end_part; ++part) visit(slice.row, part);
}

inline uint8_t* pointer(uint64_t address) { return reinterpret_cast<uint8_t*>(address); }

// Adds a range to a list, as part of the last one if it continues that.
inline void append(std::vector<Extent>& ranges, uint64_t offset, uint64_t size) {
  if (!ranges.empty() && ranges.back().offset + ranges.back().size == offset)
    ranges.back().size += size;
  else
    ranges.push_back({offset, size});
}

// The totals of one transfer for one segment.
struct Tally {
  uint64_t moved_bytes = 0, staged_bytes = 0, failed_blocks = 0;
};

// The state of one put or get: each row's ticket, memory and result. Many threads may finish its
// slices at once.
class Transfer {
 public:
  // The largest slice of several parts. It has room for one even part and its checksum.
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
      results_[row] = has_valid_ticket(row) ? Result::kMoved : Result::kFailed;
      seeds_[row] = mix(mix(namespace_seed, keys[row]) ^ tickets_[row].write_id);
      if (results_[row] == Result::kMoved) add_slices(row);
    }
    for (const auto& [slot, slices] : slices_) by_slot_[slot].unfinished_slices = slices.size();
  }

  const bool is_put;

  // Where the values lie; null for host memory. It is set before any slice is handed out.
  Device* device = nullptr;
  // The work that the caller had queued on that device. The values are not touched until it ends.
  std::atomic<WorkState> queued_work = WorkState::kDone;
  // When that work ended, or else when the transfer was made.
  std::atomic<Clock::time_point> ready_at = Clock::now();

  // The slices to move, by their segment's slot.
  const std::map<uint16_t, std::vector<Slice>>& slices_by_node() const { return slices_; }
  const Layout& layout(size_t row) const { return *values_[row].layout; }
  Checksum new_checksum(size_t row, size_t part) const {
    return Checksum(mix(seeds_[row] + layout(row).parts()[part].index));
  }

  // Calls visit(stripe) for each stripe of a part, with the address that it has in this block.
  template <class Visit>
  void for_each_stripe(size_t row, size_t part, Visit visit) const {
    for (Stripe stripe : layout(row).stripes(part)) {
      stripe.address += values_[row].block * stripe.block_stride;
      visit(stripe);
    }
  }

  // Calls visit(memory, size) for each piece of a part. Only for host memory.
  template <class Visit>
  void for_each_piece(size_t row, size_t part, Visit visit) const {
    for_each_stripe(row, part, [&](const Stripe& stripe) {
      for (uint64_t i = 0; i < stripe.piece_count; ++i)
        visit(pointer(stripe.address + i * stripe.piece_stride), stripe.piece_bytes);
    });
  }

  // Calls visit(segment_offset, size) for each range of the segment that holds some of these bytes
  // of a block.
  template <class Visit>
  void for_each_range(size_t row, uint64_t offset, uint64_t size, Visit visit) const {
    const Ticket& ticket = tickets_[row];
    if (ticket.extent_count == 1) {
      if (size) visit(ticket.offset + offset, size);
      return;
    }
    for (const Extent* extent = &extents_[ticket.offset]; size; ++extent) {
      uint64_t skipped = std::min(offset, extent->size);
      uint64_t count = std::min(size, extent->size - skipped);
      if (count) visit(extent->offset + skipped, count);
      offset -= skipped;
      size -= count;
    }
  }

  // The ranges of the segment that hold the slices' parts, end to end.
  std::vector<Extent> payload_ranges(Slices slices) const {
    std::vector<Extent> ranges;
    for_each_part(slices, [&](size_t row, size_t part) {
      const Part& stored = layout(row).parts()[part];
      for_each_range(row, stored.offset, stored.size,
                     [&](uint64_t at, uint64_t size) { append(ranges, at, size); });
    });
    return ranges;
  }

  // The same for those parts' checksums.
  std::vector<Extent> checksum_ranges(Slices slices) const {
    std::vector<Extent> ranges;
    for_each_part(slices, [&](size_t row, size_t part) {
      for_each_range(row, layout(row).checksum_offset(part), kChecksumBytes,
                     [&](uint64_t at, uint64_t size) { append(ranges, at, size); });
    });
    return ranges;
  }

  // Whether the slices' blocks all fit in a segment of this size.
  bool lies_within(Slices slices, uint64_t segment_bytes) const {
    bool within = true;
    for (const Slice& slice : slices)
      for_each_range(slice.row, 0, tickets_[slice.row].size, [&](uint64_t at, uint64_t size) {
        within &= size <= segment_bytes && at <= segment_bytes - size;
      });
    return within;
  }

  // For a get: compares the checksums of what was copied with those that came with the parts.
  void verify(Slices slices, std::span<const uint64_t> checksums, const void* stored) {
    size_t next = 0;
    for_each_part(slices, [&](size_t row, size_t) {
      const uint8_t* expected = static_cast<const uint8_t*>(stored) + kChecksumBytes * next;
      if (std::memcmp(&checksums[next], expected, kChecksumBytes) != 0) mark_corrupt(row);
      ++next;
    });
  }

  void mark_corrupt(size_t row) { results_[row] = Result::kCorrupt; }

  // Notes that some of the slices' bytes passed through a buffer in host memory.
  void count_staged(Slices slices, uint64_t bytes) {
    progress_of(slices).staged_bytes += bytes;
  }

  // Records whether slices were moved. Every slice is finished exactly once, by a thread that will
  // not touch its memory again. After a cancel the blocks of a put may hold other bytes, so nothing
  // more counts as delivered.
  void finish(Slices slices, bool delivered) {
    if (!delivered || cancelled())
      for (const Slice& slice : slices) results_[slice.row] = Result::kFailed;
    progress_of(slices).unfinished_slices -= slices.size();
    release(slices.size());
  }

  bool has_unfinished_slices(uint16_t slot) const { return by_slot_.at(slot).unfinished_slices; }

  // Declares that all slices have been handed out. Call it once, so that a transfer with no slices
  // ends too. `then` runs when every slice is finished, and must see to it that end() is called.
  void seal(std::function<void()> then) {
    when_finished_ = std::move(then);
    release(1);
  }

  // The same, for values in host memory.
  void seal() {
    seal([this] {
      for_each_part(slices_to_zero(), [&](size_t row, size_t part) {
        for_each_piece(row, part, [](uint8_t* to, uint64_t size) { std::memset(to, 0, size); });
      });
      end();
    });
  }

  // The blocks that a get missed. What it copied there may be another prompt's KV.
  std::vector<Slice> slices_to_zero() const {
    std::vector<Slice> missed;
    if (is_put) return missed;
    for (size_t row = 0; row < results_.size(); ++row)
      if (results_[row] != Result::kMoved)
        missed.push_back({row, 0, layout(row).parts().size(), 0});
    return missed;
  }

  // Makes done() true, and wakes the threads in wait().
  void end() {
    std::lock_guard lock(mutex_);
    ended_ = Clock::now();
    done_ = true;
    ending_.notify_all();
  }

  // Slices that are not finished will fail. Memory is still in use until done().
  void cancel() { cancelled_ = true; }
  bool cancelled() const { return cancelled_; }
  bool done() const { return done_; }
  double seconds() const { return std::chrono::duration<double>(ended_ - started_).count(); }

  void wait() {
    std::unique_lock lock(mutex_);
    ending_.wait(lock, [&] { return done(); });
  }

  // Returns whether it is done.
  bool wait_for(Clock::duration timeout) {
    std::unique_lock lock(mutex_);
    return ending_.wait_for(lock, timeout, [&] { return done(); });
  }

  std::vector<Result> results() const { return {results_.begin(), results_.end()}; }

  Tally tally(uint16_t slot) const {
    Tally tally;
    for (const Slice& slice : slices_.at(slot)) {
      Result result = results_[slice.row];
      if (result == Result::kMoved) tally.moved_bytes += slice.payload_bytes();
      if (result == Result::kFailed && slice.first_part == 0) ++tally.failed_blocks;
    }
    tally.staged_bytes = std::min<uint64_t>(by_slot_.at(slot).staged_bytes, tally.moved_bytes);
    return tally;
  }

 private:
  // The counts for one segment, which many threads change.
  struct SlotProgress {
    std::atomic<uint64_t> staged_bytes = 0;
    std::atomic<size_t> unfinished_slices = 0;
  };

  SlotProgress& progress_of(Slices slices) { return by_slot_.at(tickets_[slices[0].row].node); }

  // Whether a row's ticket has its value's size, and enough extents to hold it.
  bool has_valid_ticket(size_t row) const {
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
    if (parts.empty())
      return;  // Its segment must not be listed, since a link needs a slice to take.
    std::vector<Slice>& slices = slices_[tickets_[row].node];
    for (size_t part = 0; part < parts.size();) {
      Slice slice{row, part, part + 1, parts[part].size + kChecksumBytes};
      for (; slice.end_part < parts.size(); ++slice.end_part) {
        const uint64_t grown_bytes = slice.bytes + parts[slice.end_part].size + kChecksumBytes;
        if (grown_bytes > kSliceBytes) break;
        slice.bytes = grown_bytes;
      }
      slices.push_back(slice);
      ++unfinished_;
      part = slice.end_part;
    }
  }

  // Lowers the count of unfinished slices. The call that brings it to zero runs seal()'s callback.
  void release(size_t count) {
    const size_t before = unfinished_.fetch_sub(count);
    if (before != count) return;
    const std::function<void()> then = std::move(when_finished_);
    then();
  }

  std::vector<Ticket> tickets_;
  std::vector<Extent> extents_;
  std::vector<Value> values_;
  std::vector<uint64_t> seeds_;
  std::vector<std::atomic<Result>> results_;
  std::map<uint16_t, std::vector<Slice>> slices_;
  std::map<uint16_t, SlotProgress> by_slot_;
  std::atomic<size_t> unfinished_ =
      1;  // The slices that are not finished, and one more until seal().
  std::function<void()> when_finished_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> done_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point ended_ = started_;
  std::mutex mutex_;
  std::condition_variable ending_;
};

// Slices of one transfer, all in one segment, that a transport moves together.
struct Task {
  Transfer& transfer;
  Slices slices;
};

// The exception for a task that fails through no fault of its node, with nothing more to report.
struct GivenUp : std::exception {};

}  // namespace kvpool
