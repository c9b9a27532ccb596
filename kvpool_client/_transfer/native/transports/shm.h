// The transport to a node on this host. Its segment is mapped into this process, and bytes move in
// one copy.
#pragma once

#include "transport.h"
#include "wire.h"

namespace kvpool {

// A transport to a segment that is already in this process's memory.
class MemoryTransport : public Transport {
 public:
  // For device memory in `checksum_only`, a put stores the checksums and not the bytes. The
  // self-test uses that to try the pass that a NIC's zero-copy puts depend on.
  MemoryTransport(Resources& resources, std::shared_ptr<HostMemory> segment,
                  Regions checksum_only = {})
      : resources_(resources),
        segment_(std::move(segment)),
        checksum_only_(std::move(checksum_only)) {}

  ~MemoryTransport() override {
    if (segment_) segment_->is_retired = true;
  }

  uint64_t task_bytes(const Transfer& transfer) const override {
    return transfer.device ? transfer.device->chunk_bytes(true) : Transfer::kSliceBytes;
  }

  int concurrent_tasks(const Transfer& transfer) const override {
    return transfer.device ? Device::kConcurrentTasks : resources_.thread_count;
  }

  Async<> move_task(Task task, const WaitLimits&) override {
    if (!task.transfer.lies_within(task.slices, segment_->size)) throw GivenUp();
    if (task.transfer.device)
      co_await move_on_device(task);
    else
      move_on_host(task);
  }

  std::shared_ptr<HostMemory> segment() const override { return segment_; }

 protected:
  Resources& resources_;
  std::shared_ptr<HostMemory> segment_;

 private:
  // The device moves the parts by DMA, and the CPU their checksums.
  Async<> move_on_device(Task task) {
    std::vector<Extent> ranges = task.transfer.payload_ranges(task.slices);
    const DeviceCopy copy =
        co_await task.transfer.device->copy(task, segment_, std::move(ranges), checksum_only_);
    task.transfer.count_staged(task.slices, copy.staged_bytes);
    store_or_verify(task, copy.checksums);
  }

  void move_on_host(Task task) const {
    const Transfer& transfer = task.transfer;
    std::vector<uint64_t> checksums;
    for_each_part(task.slices, [&](size_t row, size_t part) {
      Checksum checksum = transfer.new_checksum(row, part);
      uint64_t offset = transfer.layout(row).parts()[part].offset;
      transfer.for_each_piece(row, part, [&](uint8_t* piece, uint64_t size) {
        transfer.for_each_range(row, offset, size, [&](uint64_t at, uint64_t count) {
          uint8_t* const stored = segment_->address + at;
          if (transfer.is_put)
            checksum.copy(stored, piece, count);
          else
            checksum.copy(piece, stored, count);
          piece += count;
        });
        offset += size;
      });
      checksums.push_back(checksum.value());
    });
    store_or_verify(task, checksums);
    publish_copies();
  }

  // A put writes its checksums to the segment. A get compares its own with those there.
  void store_or_verify(Task task, const std::vector<uint64_t>& checksums) const {
    const std::vector<Extent> ranges = task.transfer.checksum_ranges(task.slices);
    if (task.transfer.is_put) return copy_to_ranges(*segment_, ranges, checksums.data());
    std::vector<uint64_t> stored(checksums.size());
    copy_from_ranges(stored.data(), *segment_, ranges);
    task.transfer.verify(task.slices, checksums, stored.data());
  }

  const Regions checksum_only_;
};

// A MemoryTransport that gets its segment from the node's Unix socket.
class ShmTransport : public MemoryTransport {
 public:
  ShmTransport(Resources& resources, std::string socket_path)
      : MemoryTransport(resources, nullptr), socket_path_(std::move(socket_path)) {}

  Async<> open(const WaitLimits& limits) override {
    ConnectionPool::Checkout connection(resources_.connections, limits,
                                        ConnectionPurpose::kLiveness);
    co_await connection.acquire();
    connection->connect_unix(socket_path_);
    segment_ = co_await receive_handshake(*connection, limits.peer.segment_id);
    connection.keep();
    resources_.workers.spawn(populate(resources_.workers, segment_));
  }

 private:
  // Fills this process's page tables for the segment. Without that, first copies run at a fifth of
  // the speed.
  static Async<> populate(WorkerPool& workers, std::shared_ptr<HostMemory> segment) {
    constexpr uint64_t kStepBytes = 2 << 20;
    constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
    for (uint64_t at = 0; at < segment->size && !segment->is_retired; at += kStepBytes) {
      madvise(segment->address + at, std::min(kStepBytes, segment->size - at), kPopulateWrite);
      co_await workers.yield();
    }
  }

  const std::string socket_path_;
};

}  // namespace kvpool
