// The transport to a node's disk. The node does the reading, so a disk that hangs holds up no
// thread here.
#pragma once

#include "tcp.h"

namespace kvpool {

// A read-only transport to a disk segment. A node on this host reads into a read buffer, which is
// memory that the two share, and says on its Unix socket where the bytes lie. Any other node sends
// them over TCP.
class DiskTransport : public TcpTransport {
 public:
  // `socket_path` is empty for a node on another host.
  DiskTransport(Resources& resources, std::string host, uint16_t port, std::string socket_path)
      : TcpTransport(resources, std::move(host), port),
        socket_path_(std::move(socket_path)),
        uses_read_buffer_(!socket_path_.empty()) {}

  // Over TCP, what the node has just read should still be in its CPU's cache when it sends it. The
  // extra 32 KiB are for the checksums of 2 MiB.
  uint64_t task_bytes(const Transfer&) const override {
    return uses_read_buffer_ ? 4 << 20 : 2080 << 10;
  }

  // It does not depend on the number of threads, since some tasks are always waiting for the disk.
  int concurrent_tasks(const Transfer&) const override { return 4; }

 private:
  Async<> exchange(Task task, uint8_t* staged, const WaitLimits& limits) override {
    if (task.transfer.is_put) throw GivenUp();
    if (uses_read_buffer_) {
      ConnectionPool::Checkout connection(resources_.connections, limits,
                                          ConnectionPurpose::kReadBuffer);
      co_await connection.acquire();
      if (!connection->read_buffer) co_await open_read_buffer(*connection, limits);
      if (connection->read_buffer) {
        co_await send_request(*connection, limits.peer.segment_id, task);
        co_await copy_from_read_buffer(*connection, task, staged);
        connection.keep();
        co_return;
      }
    }
    co_await TcpTransport::exchange(task, staged, limits);
  }

  // A node that has no memory for a read buffer hangs up, and is read over TCP from then on.
  Async<> open_read_buffer(Connection& connection, const WaitLimits& limits) {
    try {
      connection.connect_unix(socket_path_);
      connection.read_buffer = co_await receive_handshake(connection, limits.peer.segment_id);
    } catch (const NodeTimeout&) {
      throw;
    } catch (const NodeError&) {
      uses_read_buffer_ = false;
    }
  }

  // Copies a task's bytes out of the read buffer, which the node may have to fill several times.
  static Async<> copy_from_read_buffer(Connection& connection, Task task, uint8_t* staged) {
    const HostMemory& read_buffer = *connection.read_buffer;
    std::optional<Receiver> receiver;
    if (!staged) receiver.emplace(task);
    const uint64_t size = total_bytes(task.slices);
    for (uint64_t done = 0; done < size;) {
      if (done)
        co_await connection.send(&wire::kAccepted, 1);  // The read buffer may be filled again.
      const std::vector<Extent> ranges = co_await receive_ranges(connection);
      for (Extent range : ranges) {
        const bool fits =
            range.size <= read_buffer.size && range.offset <= read_buffer.size - range.size;
        if (!fits || !range.size || range.size > size - done) throw NodeError(kBadAnswer);
        if (staged)
          std::memcpy(staged + done, read_buffer.address + range.offset, range.size);
        else
          receiver->receive(read_buffer.address + range.offset, range.size);
        done += range.size;
      }
    }
    if (receiver) receiver->verify();
  }

  static Async<std::vector<Extent>> receive_ranges(Connection& connection) {
    uint64_t count = 0;
    co_await connection.receive(&count, sizeof count);
    if (!count || count > wire::kMaxRanges) throw NodeError(kBadAnswer);
    std::vector<Extent> ranges(count);
    co_await connection.receive(ranges.data(), count * sizeof(Extent));
    co_return ranges;
  }

  static constexpr const char* kBadAnswer =
      "its answer does not fit its read buffer or the request";

  const std::string socket_path_;
  std::atomic<bool> uses_read_buffer_;
};

}  // namespace kvpool
