// The transport to a node's memory or disk over plain sockets.
#pragma once

#include "staged.h"
#include "wire.h"

namespace kvpool {

// A transport that sends each task as one request on a pooled TCP connection. Host memory goes
// straight to and from the socket. A device's bytes are staged.
class TcpTransport : public StagingTransport {
 public:
  // `host` is a numeric address.
  TcpTransport(Resources& resources, std::string host, uint16_t port)
      : resources_(resources), host_(std::move(host)), port_(port) {}

  uint64_t task_bytes(const Transfer&) const override { return 4 << 20; }

  int concurrent_tasks(const Transfer& transfer) const override {
    return transfer.device ? Device::kConcurrentTasks : resources_.thread_count;
  }

  bool runs_small_gets_at_once() const override { return true; }

  Async<> move_task(Task task, const WaitLimits& limits) override {
    if (task.transfer.device) return move_staged(task, resources_.staging, kNoRegions, limits);
    return exchange(task, nullptr, limits);
  }

 protected:
  Async<> send_or_receive(Task task, uint8_t* place, StagingBuffer::Checkout&, const Regions&,
                          const WaitLimits& limits) override {
    return exchange(task, place, limits);
  }

  // One request and its answer. The task's bytes are at `staged`, or else in the caller's memory.
  virtual Async<> exchange(Task task, uint8_t* staged, const WaitLimits& limits) {
    const bool is_put = task.transfer.is_put;
    ConnectionPool::Checkout connection(resources_.connections, limits,
                                        is_put ? ConnectionPurpose::kPut : ConnectionPurpose::kGet);
    co_await connection.acquire();
    if (!connection->is_open()) connection->connect_tcp(host_, port_);
    co_await send_request(*connection, limits.peer.segment_id, task);
    if (is_put)
      co_await put(*connection, task, staged);
    else
      co_await get(*connection, task, staged);
    connection.keep();
  }

  Resources& resources_;

 private:
  // Bytes go in bursts that stay in the CPU's cache between the checksum and the socket.
  static constexpr uint64_t kBurstBytes = 2 * Transfer::kSliceBytes;

  static Async<> put(Connection& connection, Task task, uint8_t* staged) {
    const uint64_t size = total_bytes(task.slices);
    std::vector<uint64_t> checksums;
    for (Slices rest = staged ? Slices() : task.slices; !rest.empty();) {
      std::vector<iovec> pieces = sum_pieces({task.transfer, take(rest, kBurstBytes)}, checksums);
      co_await connection.send(std::move(pieces));
    }
    char zeros[wire::kAlignmentBytes] = {};
    std::vector<iovec> last;
    last.push_back(staged ? iovec{staged, size}
                          : iovec{checksums.data(), kChecksumBytes * checksums.size()});
    last.push_back({zeros, padding(size)});
    co_await connection.send(std::move(last));
    co_await receive_acceptance(connection);
  }

  static Async<> get(Connection& connection, Task task, uint8_t* staged) {
    const uint64_t size = total_bytes(task.slices);
    co_await receive_acceptance(connection);
    if (staged) {
      char zeros[wire::kAlignmentBytes];
      co_await connection.receive(staged, size);
      co_await connection.receive(zeros, padding(size));
      co_return;
    }
    Receiver receiver(task);
    auto use = [&](const uint8_t* bytes, uint64_t count) { receiver.receive(bytes, count); };
    co_await connection.receive_through_cache(size + padding(size), use);
    receiver.verify();
  }

  // Returns a task's pieces of host memory, and adds the checksums of its parts to a list.
  static std::vector<iovec> sum_pieces(Task task, std::vector<uint64_t>& checksums) {
    std::vector<iovec> pieces;
    for_each_part(task.slices, [&](size_t row, size_t part) {
      Checksum checksum = task.transfer.new_checksum(row, part);
      task.transfer.for_each_piece(row, part, [&](uint8_t* piece, uint64_t size) {
        checksum.add(piece, size);
        pieces.push_back({piece, size});
      });
      checksums.push_back(checksum.value());
    });
    return pieces;
  }

  const std::string host_;
  const uint16_t port_;
};

}  // namespace kvpool
