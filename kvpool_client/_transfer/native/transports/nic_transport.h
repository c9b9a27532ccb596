// The transport to a node on another host, over RDMA, EFA or HCCS.
//
// A put is zero-copy: the NIC reads the caller's registered memory, after a read-only pass has
// taken the checksums. A get always lands in the staging buffer, since a NIC cannot be stopped, and
// late bytes must never reach the caller's memory.
#pragma once

#include "nic.h"
#include "staged.h"
#include "wire.h"

namespace kvpool {

// The pieces that move a task whose staged bytes and checksums are at `staging`.
inline std::vector<NicPiece> plan_pieces(Task task, uint8_t* staging, uint64_t remote_base,
                                         const Regions& registered) {
  const Transfer& transfer = task.transfer;
  std::vector<NicPiece> pieces;
  const Extent* last_region = nullptr;
  // One piece cannot span two registrations. A null region is the staging buffer.
  auto add = [&](const Extent* region, uint64_t& local, uint64_t at, uint64_t size) {
    NicPiece* last = pieces.empty() || region != last_region ? nullptr : &pieces.back();
    if (last && last->local + last->size == local && last->remote + last->size == remote_base + at)
      last->size += size;
    else
      pieces.push_back({local, remote_base + at, size});
    last_region = region;
    local += size;
  };
  uint64_t staged = uintptr_t(staging);
  for_each_part(task.slices, [&](size_t row, size_t part) {
    uint64_t offset = transfer.layout(row).parts()[part].offset;
    transfer.for_each_stripe(row, part, [&](Stripe stripe) {
      const Extent* region = registered.find(stripe);
      transfer.for_each_range(row, offset, stripe.bytes(), [&](uint64_t at, uint64_t size) {
        add(region, region ? stripe.address : staged, at, size);
      });
      offset += stripe.bytes();
    });
  });
  staged = uintptr_t(staging) + payload_bytes(task.slices);
  for (Extent range : transfer.checksum_ranges(task.slices))
    add(nullptr, staged, range.offset, range.size);
  return pieces;
}

// Where a node listens, and where its segment lies in its own address space.
struct NicAddress {
  std::string host;  // Numeric.
  uint16_t tcp_port;
  std::string transfer_engine;  // As HOST:PORT.
  uint64_t segment_base;
};

// A transport whose bytes a NIC moves. It uses the node's TCP port only to check that it is alive.
class NicTransport : public StagingTransport {
 public:
  NicTransport(Resources& resources, Nic& nic, NicAddress address)
      : resources_(resources), nic_(nic), address_(std::move(address)) {}

  // The Transfer Engine's first contact with a frozen node would stall its other transfers too. So
  // the node must first answer an empty read on its TCP port.
  Async<> open(const WaitLimits& limits) override {
    {
      ConnectionPool::Checkout connection(resources_.connections, limits, ConnectionPurpose::kGet);
      co_await connection.acquire();
      connection->connect_tcp(address_.host, address_.tcp_port);
      co_await send_request(*connection, limits.peer.segment_id, false, std::vector<Extent>());
      co_await receive_acceptance(*connection);
      connection.keep();  // It ends if the node does.
    }
    const std::shared_ptr<Pending> handshake = nic_.connect(address_.transfer_engine);
    co_await wait_for(handshake, limits);
  }

  uint64_t task_bytes(const Transfer&) const override { return 8 << 20; }
  int concurrent_tasks(const Transfer&) const override { return nic_.concurrent_tasks(); }

  Async<> move_task(Task task, const WaitLimits& limits) override {
    const std::shared_ptr<const Regions> registered = nic_.registered();
    const Regions& sent_in_place = task.transfer.is_put ? *registered : kNoRegions;
    co_await move_staged(task, nic_.staging, sent_in_place, limits);
  }

 private:
  Async<> send_or_receive(Task task, uint8_t* staging, StagingBuffer::Checkout& checkout,
                          const Regions& registered, const WaitLimits& limits) override {
    if (limits.is_unwanted()) throw GivenUp();
    const std::vector<NicPiece> pieces =
        plan_pieces(task, staging, address_.segment_base, registered);
    checkout.may_still_be_written = !task.transfer.is_put;
    const std::shared_ptr<Pending> batch =
        nic_.submit(address_.transfer_engine, task.transfer.is_put, pieces);
    co_await wait_for(batch, limits);
    checkout.may_still_be_written = false;
  }

  // Polls a NIC's work until it is done. Otherwise it abandons the work, and throws.
  Async<> wait_for(const std::shared_ptr<Pending>& work, const WaitLimits& limits) {
    const Clock::time_point since = Clock::now();
    const Clock::time_point deadline = limits.deadline();
    for (;;) {
      const WorkState state = work->poll();
      if (state == WorkState::kDone) co_return;
      // Work that a healthy node is about to finish is not worth abandoning.
      const Clock::time_point now = Clock::now();
      const bool is_unwanted = limits.is_unwanted() && now > since + kRecheckInterval;
      if (state == WorkState::kFailed || is_unwanted || now > deadline) {
        nic_.abandon(work);
        if (is_unwanted) throw GivenUp();
        if (state == WorkState::kRunning) throw NodeTimeout();
        throw NodeError("the Transfer Engine failed, and its log says why");
      }
      co_await resources_.workers.pause_polling(since);
    }
  }

  std::shared_ptr<HostMemory> memory_for_large_part(const StagingBuffer& buffer,
                                                    uint64_t bytes) override {
    throw std::runtime_error("local_buffer_size=" + std::to_string(buffer.memory->size) +
                             " is too small for a part of " + std::to_string(bytes) +
                             " bytes; raise it to 8 parts");
  }

  Resources& resources_;
  Nic& nic_;
  const NicAddress address_;
};

}  // namespace kvpool
