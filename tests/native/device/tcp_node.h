// A node's data port on loopback, as kvpool_client/_common/protocol/wire.py defines it, inside this
// process.
#pragma once

#include <list>

#include "../check.h"
#include "kvpool_client/_transfer/native/transports/wire.h"
#include "tests/support/cuda_stand_in/gate.h"

namespace kvpool::test {

// A TCP server for one segment, with a thread for each connection. A request that breaks the
// protocol fails the test.
class TcpNode {
 public:
  TcpNode(HostMemory& segment, uint64_t segment_id) : segment_(segment), segment_id_(segment_id) {
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    socklen_t size = sizeof address;
    const int bind_error = bind(listener_.fd, reinterpret_cast<sockaddr*>(&address), size);
    const int listen_error = listen(listener_.fd, 64);
    CHECK(!bind_error && !listen_error);
    getsockname(listener_.fd, reinterpret_cast<sockaddr*>(&address), &size);
    port = ntohs(address.sin_port);
    acceptor_ = std::thread([this] { accept_all(); });
  }

  // Its threads end with their connections, so close the agent first.
  ~TcpNode() {
    thaw();
    shutdown(listener_.fd, SHUT_RDWR);
    acceptor_.join();
  }

  uint16_t port;
  std::atomic<int> request_count = 0;

  // A frozen node takes requests, and neither reads their bytes nor answers.
  void freeze() { gate_.set_open(false); }
  void thaw() { gate_.set_open(true); }

 private:
  // A request's header. It is declared again here so that a change to the wire format fails the
  // test.
  struct Request {
    char magic[3], operation;
    uint32_t range_count;
    uint64_t segment_id;
  };

  void accept_all() {
    std::list<std::jthread> threads;
    for (;;) {
      const int fd = accept(listener_.fd, nullptr, nullptr);
      if (fd < 0 && errno == ECONNABORTED) continue;
      if (fd < 0) return;
      threads.emplace_back([this, fd] { serve(Descriptor(fd, "accept")); });
    }
  }

  void serve(const Descriptor& socket) {
    try {
      for (;;) answer(socket.fd);
    } catch (const GivenUp&) {  // The agent has closed the connection.
    }
  }

  void answer(int fd) {
    Request request;
    receive(fd, &request, sizeof request);
    CHECK(!std::memcmp(request.magic, "KV1", 3) && request.segment_id == segment_id_);
    CHECK(request.operation == 'R' || request.operation == 'W');
    std::vector<Extent> ranges(request.range_count);
    receive(fd, ranges.data(), sizeof(Extent) * ranges.size());
    receive_padding(fd, sizeof request + sizeof(Extent) * ranges.size());
    uint64_t size = 0;
    for (Extent range : ranges) {
      CHECK(range.offset + range.size <= segment_.size);
      size += range.size;
    }
    ++request_count;
    gate_.pass();

    Bytes reply(64);
    reply[0] = 'Y';
    if (request.operation == 'W') {
      Bytes bytes(size);
      receive(fd, bytes.data(), size);
      receive_padding(fd, size);
      copy_to_ranges(segment_, ranges, bytes.data());
    } else {
      reply.resize(64 + size + padding(size));
      copy_from_ranges(reply.data() + 64, segment_, ranges);
    }
    const ssize_t sent = send(fd, reply.data(), reply.size(), MSG_NOSIGNAL);
    if (size_t(sent) != reply.size()) throw GivenUp();
  }

  static void receive(int fd, void* to, size_t size) {
    const ssize_t count = size ? recv(fd, to, size, MSG_WAITALL) : 0;
    if (size_t(count) != size) throw GivenUp();
  }

  static void receive_padding(int fd, uint64_t after_bytes) {
    Bytes bytes(padding(after_bytes));
    receive(fd, bytes.data(), bytes.size());
    CHECK(bytes == Bytes(bytes.size()));
  }

  HostMemory& segment_;
  const uint64_t segment_id_;
  const Descriptor listener_{socket(AF_INET, SOCK_STREAM, 0), "socket"};
  stand_in::Gate gate_;
  std::thread acceptor_;
};

}  // namespace kvpool::test
