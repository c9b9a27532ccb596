// Carries blocks to and from a node's TCP port. kvpool_client/_wire.py defines the protocol.
#pragma once

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <string>
#include <system_error>

#include "transfer.h"

namespace kvpool {

// Whether the connections to one node can still be used, the idle ones included.
class Health {
 public:
  Health() {
    if (hangups_ < 0) throw std::system_error(errno, std::generic_category(), "epoll_create1");
  }
  Health(const Health&) = delete;
  ~Health() { close(hangups_); }

  std::atomic<bool> failed = false;

  // Until the socket is closed. The probes, which match _wire.py's, find a host that vanished.
  void watch(int fd) {
    int on = 1, probe_s = 5, probes = 4;
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &probe_s, sizeof probe_s);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &probe_s, sizeof probe_s);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &probes, sizeof probes);
    epoll_event event{.events = EPOLLRDHUP, .data = {}};
    epoll_ctl(hangups_, EPOLL_CTL_ADD, fd, &event);
  }

  bool broken() const {
    epoll_event event;
    return failed || epoll_wait(hangups_, &event, 1, 0) > 0;
  }

 private:
  int hangups_ = epoll_create1(EPOLL_CLOEXEC);
};

// A socket on which every wait ends at `deadline`. Closing it really cancels a transfer.
class Connection {
 public:
  Connection() = default;
  Connection(const Connection&) {}  // A copy starts unconnected.
  ~Connection() { close(); }

  Clock::time_point deadline;

  // `host` is a numeric address: resolving a name here could outlast the deadline.
  bool open(const std::string& host, uint16_t port, Health& health) {
    if (fd_ >= 0) return true;
    addrinfo hints{}, *address = nullptr;
    hints.ai_flags = AI_NUMERICHOST, hints.ai_socktype = SOCK_STREAM;
    if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &address)) return false;
    fd_ = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int on = 1;
    setsockopt(fd_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    // A refusal shows in the first send.
    bool opening = !connect(fd_, address->ai_addr, address->ai_addrlen) || errno == EINPROGRESS;
    freeaddrinfo(address);
    health.watch(fd_);
    return opening;
  }

  // A socket that is connected already, and does not block.
  void adopt(int fd) { fd_ = fd; }

  // Resets the connection, so that bytes still queued here never reach the node.
  void close() {
    if (fd_ < 0) return;
    linger reset{1, 0};
    setsockopt(fd_, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    ::close(fd_);
    fd_ = -1;
  }

  // Sends or receives every byte of `pieces`.
  bool move(bool sending, std::vector<iovec> pieces) {
    for (size_t next = 0; next < pieces.size();) {
      msghdr message{};
      message.msg_iov = &pieces[next];
      message.msg_iovlen = std::min<size_t>(pieces.size() - next, IOV_MAX);
      ssize_t moved = sending ? sendmsg(fd_, &message, MSG_NOSIGNAL) : recvmsg(fd_, &message, 0);
      if (moved < 0 && (errno == EAGAIN || errno == EINTR) && wait(sending ? POLLOUT : POLLIN))
        continue;
      if (moved <= 0) return false;
      while (next < pieces.size() && size_t(moved) >= pieces[next].iov_len)
        moved -= pieces[next++].iov_len;
      if (moved) {
        pieces[next].iov_base = static_cast<uint8_t*>(pieces[next].iov_base) + moved;
        pieces[next].iov_len -= moved;
      }
    }
    return true;
  }

 private:
  bool wait(short events) {
    auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    pollfd waited{fd_, events, 0};
    return left > 0 && poll(&waited, 1, int(std::min<int64_t>(left, INT_MAX))) != 0;
  }

  int fd_ = -1;
};

inline size_t padding(uint64_t size) { return -size % 64; }

struct RequestHeader {
  char magic[3] = {'K', 'V', '1'};
  char operation;
  uint32_t range_count;
  uint64_t segment_id;
};

// The ranges are every part's bytes, then every part's checksum.
inline bool send_request(Connection& connection, uint64_t segment_id, const Transfer& transfer,
                         Slices slices) {
  std::vector<Extent> ranges;
  auto add = [&](uint64_t at, uint64_t size) {
    if (!ranges.empty() && ranges.back().offset + ranges.back().size == at)
      ranges.back().size += size;
    else
      ranges.push_back({at, size});
  };
  for_each_part(slices, [&](size_t row, size_t part) {
    const Part& place = transfer.layout(row).parts()[part];
    transfer.for_each_range(row, place.offset, place.size, add);
  });
  for_each_part(slices, [&](size_t row, size_t part) {
    transfer.for_each_range(row, transfer.layout(row).checksum_offset(part), 8, add);
  });
  RequestHeader header{.operation = transfer.is_put ? 'W' : 'R',
                       .range_count = uint32_t(ranges.size()),
                       .segment_id = segment_id};
  ranges.resize(ranges.size() + padding(sizeof header + 16 * ranges.size()) / 16);
  return connection.move(true, {{&header, sizeof header}, {ranges.data(), 16 * ranges.size()}});
}

class TcpCarrier {
 public:
  // The first failure is noted in `health`, so that the tasks behind it fail without waiting too.
  TcpCarrier(std::string host, uint16_t port, uint64_t segment_id, Clock::duration timeout,
             std::shared_ptr<Health> health)
      : host_(host), port_(port), segment_id_(segment_id), timeout_(timeout), health_(health) {}

  bool operator()(Transfer& transfer, Slices slices) {
    if (health_->failed) return false;
    connection_ = &connections_[transfer.is_put];
    connection_->deadline = Clock::now() + timeout_;
    bool delivered = connection_->open(host_, port_, *health_) &&
                     send_request(*connection_, segment_id_, transfer, slices) &&
                     (transfer.is_put ? put(transfer, slices) : get(transfer, slices));
    if (!delivered) health_->failed = true, connection_->close();
    return delivered;
  }

 private:
  // Bytes go in bursts that stay in the CPU's cache between the checksum and the socket.
  static constexpr uint64_t kBurstBytes = 2 * Transfer::kSliceBytes;

  bool put(const Transfer& transfer, Slices slices) {
    std::vector<uint64_t> checksums;
    for (Slices rest = slices; !rest.empty();) {
      Slices burst = take(rest, kBurstBytes);
      add_checksums(transfer, burst, checksums);
      if (!connection_->move(true, pieces(transfer, burst))) return false;
    }
    return move_tail(true, slices, checksums) && accepted();
  }

  bool get(Transfer& transfer, Slices slices) {
    if (!accepted()) return false;
    std::vector<uint64_t> checksums;
    for (Slices rest = slices; !rest.empty();)
      if (!receive(transfer, take(rest, Transfer::kSliceBytes), checksums)) return false;
    std::vector<uint64_t> stored(checksums.size());
    if (!move_tail(false, slices, stored)) return false;
    verify(transfer, slices, checksums.data(), stored.data());
    return true;
  }

  // By way of a buffer that stays in the CPU's cache. The kernel's own copy into cold memory ran
  // at half the speed whenever the stream and the destination were not equally aligned.
  bool receive(const Transfer& transfer, Slices slices, std::vector<uint64_t>& checksums) {
    size_t size = 0;
    for (const Slice& slice : slices) size += slice.bytes - 8 * (slice.end_part - slice.first_part);
    landing_.resize(std::max(landing_.size(), size));
    if (size && !connection_->move(false, {{landing_.data(), size}})) return false;
    copy_parts(transfer, slices, checksums, reader(landing_.data()));
    return true;
  }

  bool move_tail(bool sending, Slices slices, std::vector<uint64_t>& checksums) {
    char zeros[64] = {};
    iovec sums{checksums.data(), 8 * checksums.size()};
    return connection_->move(sending, {sums, {zeros, padding(total_bytes(slices))}});
  }

  bool accepted() {
    char answer[64] = {};
    return connection_->move(false, {{answer, sizeof answer}}) && answer[0] == 'Y';
  }

  static std::vector<iovec> pieces(const Transfer& transfer, Slices slices) {
    std::vector<iovec> all;
    for_each_part(slices, [&](size_t row, size_t part) {
      transfer.for_each_piece(row, part, [&](uint8_t* at, uint64_t n) { all.push_back({at, n}); });
    });
    return all;
  }

  static void add_checksums(const Transfer& transfer, Slices slices, std::vector<uint64_t>& all) {
    for_each_part(slices, [&](size_t row, size_t part) {
      Checksum checksum = transfer.new_checksum(row, part);
      transfer.for_each_piece(row, part, [&](uint8_t* at, uint64_t n) { checksum.add(at, n); });
      all.push_back(checksum.value());
    });
  }

  std::vector<uint8_t> landing_;
  std::string host_;
  uint16_t port_;
  uint64_t segment_id_;
  Clock::duration timeout_;
  std::shared_ptr<Health> health_;
  // One for each direction: congestion control that has seen only requests throttles a transfer.
  Connection connections_[2], *connection_ = nullptr;
};

}  // namespace kvpool
