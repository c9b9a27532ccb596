// A socket to a node, for coroutines.
#pragma once

#include <fcntl.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <climits>
#include <filesystem>
#include <optional>

#include "../blocks/host_memory.h"
#include "../runtime/wait_list.h"
#include "kvpool_client/_common/protocol/native/wire_format.h"
#include "peer.h"

namespace kvpool {

// The exception for a failure of a node, or of the network path to it. The message says how it
// failed.
struct NodeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The exception for a node that did not answer within the timeout.
struct NodeTimeout : NodeError {
  NodeTimeout() : NodeError("it did not answer in time") {}
};

// A non-blocking TCP or Unix socket to a node. Its calls throw NodeError or GivenUp. Unlike the
// work of a NIC, its transfer really stops when it is closed.
class Connection {
 public:
  explicit Connection(WorkerPool& workers) : workers_(workers) {}

  // Resets the connection, so that bytes still queued here never reach the node.
  ~Connection() {
    const linger reset{1, 0};
    if (socket_) setsockopt(socket_->fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  }

  // The read buffer that the node sent on this connection, if it is to a disk's Unix socket.
  std::shared_ptr<HostMemory> read_buffer;

  bool is_open() const { return socket_.has_value(); }

  // Starts an exchange, which fails once a timeout passes in which it moves under kProgressBytes.
  // `limits` must outlive it.
  void begin(const WaitLimits& limits) {
    limits_ = &limits;
    deadline_ = limits.deadline();
    next_progress_check_ = Clock::now() + kRecheckInterval;
    bytes_since_progress_ = 0;
  }

  // Whether the node has closed it. Only for a connection on which the node has nothing to send.
  bool has_ended() const {
    pollfd polled{socket_->fd, POLLIN | POLLRDHUP, 0};
    const int ready_count = poll(&polled, 1, 0);
    return ready_count > 0;
  }

  // Starts to connect. `host` is a numeric address, since resolving a name can block. A refusal
  // shows in the first send.
  void connect_tcp(const std::string& host, uint16_t port) {
    addrinfo hints{};
    addrinfo* found = nullptr;
    hints.ai_flags = AI_NUMERICHOST;
    hints.ai_socktype = SOCK_STREAM;
    const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
    if (error) throw NodeError(gai_strerror(error));
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> address(found, freeaddrinfo);
    connect_to(address->ai_addr, address->ai_addrlen);
    set_option(IPPROTO_TCP, TCP_NODELAY, 1);
    // Keep-alive probes find a host that has vanished.
    set_option(SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(IPPROTO_TCP, TCP_KEEPIDLE, wire::kKeepAliveIntervalS);
    set_option(IPPROTO_TCP, TCP_KEEPINTVL, wire::kKeepAliveIntervalS);
    set_option(IPPROTO_TCP, TCP_KEEPCNT, wire::kKeepAliveProbes);
  }

  // Connects by way of the folder's descriptor, since a socket's name has room for only 108 bytes.
  void connect_unix(const std::filesystem::path& path) {
    const int fd = open(path.parent_path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 && errno == ENOENT) throw_errno();
    const Descriptor folder(fd, "open");
    sockaddr_un address{AF_UNIX, {}};
    const std::string name = "/proc/self/fd/" + std::to_string(fd) + "/" + path.filename().string();
    name.copy(address.sun_path, sizeof address.sun_path - 1);
    connect_to(reinterpret_cast<sockaddr*>(&address), sizeof address);
  }

  Async<> send(std::vector<iovec> pieces) {
    for (std::span<iovec> rest = pieces; !rest.empty();) {
      msghdr message{};
      message.msg_iov = rest.data();
      message.msg_iovlen = std::min<size_t>(rest.size(), IOV_MAX);
      const ssize_t sent = sendmsg(socket_->fd, &message, MSG_NOSIGNAL);
      if (sent < 0) {
        co_await wait_after_error(EPOLLOUT);
        continue;
      }
      bytes_since_progress_ += sent;
      skip(rest, sent);
    }
  }

  Async<> send(const void* from, size_t size) { return send({{const_cast<void*>(from), size}}); }

  Async<> receive(void* to, size_t size) {
    for (size_t done = 0; done < size;) {
      const ssize_t count = receive_some(static_cast<uint8_t*>(to) + done, size - done);
      if (count < 0)
        co_await wait_after_error(EPOLLIN);
      else
        done += count;
    }
  }

  // Receives `size` bytes, and calls use(bytes, count) for each run of them while it is still in
  // the CPU's cache. The kernel's own copy into cold memory runs at half the speed whenever the
  // stream and the destination are not equally aligned.
  template <class Use>
  Async<> receive_through_cache(size_t size, Use& use) {
    for (size_t done = 0; done < size;) {
      uint8_t* to = receive_buffer() + done % wire::kAlignmentBytes;
      const ssize_t count = receive_some(to, std::min<size_t>(size - done, Transfer::kSliceBytes));
      if (count < 0) {
        co_await wait_after_error(EPOLLIN);
        continue;
      }
      use(to, count);
      done += count;
    }
  }

  // Receives a short message that has a descriptor attached.
  Async<std::unique_ptr<Descriptor>> receive_with_descriptor(void* to, size_t size) {
    for (;;) {
      int fd = -1;
      const ssize_t count = try_receive_with_descriptor(to, size, fd);
      if (count < 0) {
        co_await wait_after_error(EPOLLIN);
        continue;
      }
      if (fd < 0) throw NodeError("its socket sent no memory");
      auto descriptor = std::make_unique<Descriptor>(fd, "recvmsg");
      if (size_t(count) != size) throw NodeError("its socket's handshake was cut short");
      co_return descriptor;
    }
  }

 private:
  static constexpr int64_t kProgressBytes = 256 << 10;

  [[noreturn]] static void throw_errno() {
    throw NodeError(std::generic_category().message(errno));
  }

  void connect_to(const sockaddr* address, socklen_t size) {
    socket_.emplace(socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                    "socket");
    const int error = connect(socket_->fd, address, size);
    if (error && errno != EINPROGRESS) throw_errno();
  }

  void set_option(int level, int name, int value) {
    setsockopt(socket_->fd, level, name, &value, sizeof value);
  }

  ssize_t receive_some(uint8_t* to, size_t size) {
    const ssize_t count = recv(socket_->fd, to, size, 0);
    if (!count) throw NodeError("it closed the connection");
    if (count < 0) return count;
    bytes_since_progress_ += count;
    limits_->note_received();
    return count;
  }

  ssize_t try_receive_with_descriptor(void* to, size_t size, int& fd) {
    iovec piece{to, size};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof fd)];
    msghdr message{};
    message.msg_iov = &piece;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = CMSG_LEN(sizeof fd);
    const ssize_t count = recvmsg(socket_->fd, &message, MSG_CMSG_CLOEXEC);
    const cmsghdr* header = count > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof fd))
      std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    return count;
  }

  // A small receive buffer. It is this thread's own, so its bytes must be used before the next
  // co_await.
  [[gnu::noinline]] static uint8_t* receive_buffer() {
    static thread_local std::vector<uint8_t> buffer(Transfer::kSliceBytes + 128);
    return buffer.data() + -uintptr_t(buffer.data()) % 64;
  }

  // Awaited after a call has failed: it waits if the socket was merely not ready, and else throws.
  [[gnu::noinline]] auto wait_after_error(uint32_t events)
      -> decltype(std::declval<WorkerPool>().wait(0, 0, {})) {
    if (errno != EAGAIN && errno != EINTR) throw_errno();
    if (limits_->is_unwanted()) throw GivenUp();
    const Clock::time_point now = Clock::now();
    if (now >= next_progress_check_) extend_deadline_on_progress(now);
    if (now >= deadline_) throw NodeTimeout();
    return workers_.wait(socket_->fd, events, std::min(deadline_, now + kRecheckInterval));
  }

  // Bytes that are still in this host's send queue are no progress.
  void extend_deadline_on_progress(Clock::time_point now) {
    next_progress_check_ = now + kRecheckInterval;
    int queued_bytes = 0;
    ioctl(socket_->fd, SIOCOUTQ, &queued_bytes);
    if (bytes_since_progress_ - queued_bytes < kProgressBytes) return;
    bytes_since_progress_ = queued_bytes;
    deadline_ = limits_->deadline();
  }

  // Removes the first `bytes` bytes from a list of pieces.
  static void skip(std::span<iovec>& pieces, size_t bytes) {
    while (!pieces.empty() && bytes >= pieces[0].iov_len) {
      bytes -= pieces[0].iov_len;
      pieces = pieces.subspan(1);
    }
    if (!bytes) return;
    pieces[0].iov_base = static_cast<uint8_t*>(pieces[0].iov_base) + bytes;
    pieces[0].iov_len -= bytes;
  }

  WorkerPool& workers_;
  std::optional<Descriptor> socket_;
  const WaitLimits* limits_ = nullptr;
  Clock::time_point deadline_;
  Clock::time_point next_progress_check_;
  int64_t bytes_since_progress_ = 0;  // Sent or received.
};

}  // namespace kvpool
