// All of an agent's connections to nodes. Their number is bounded, and idle ones are closed.
#pragma once

#include <sys/resource.h>

#include "connection.h"

namespace kvpool {

// What a connection is used for. Puts and gets use separate ones, because congestion control that
// has seen only requests throttles a transfer.
enum class ConnectionPurpose {
  kGet,
  kPut,
  kReadBuffer,  // Gets from a disk on this host.
  kLiveness,    // It carries nothing, and ends when the node does.
};

// A thread-safe pool of connections, which tasks take in turn and give back for reuse.
class ConnectionPool {
  // What a connection is for. It is reused only for the same node and purpose.
  struct Use {
    Peer* peer;
    ConnectionPurpose purpose;
    auto operator<=>(const Use&) const = default;
  };

 public:
  static constexpr size_t kMaxConnections = 256;

  explicit ConnectionPool(WorkerPool& workers) : workers_(workers), waiters_(workers) {}

  // The max_count connections to keep open: no more than a quarter of the process's descriptors, so
  // that the engine keeps the rest.
  static size_t limit() {
    rlimit descriptors{};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    return std::clamp<size_t>(descriptors.rlim_cur / 4, 4, kMaxConnections);
  }

  // The use of one connection. It is closed when this object ends, unless keep() was called.
  class Checkout {
   public:
    Checkout(ConnectionPool& pool, const WaitLimits& limits, ConnectionPurpose purpose)
        : pool_(pool), limits_(limits), use_{&limits.peer, purpose} {}
    Checkout(const Checkout&) = delete;
    ~Checkout() {
      if (connection_) pool_.give_back(use_, std::move(connection_), is_kept_);
    }

    // Waits for an idle connection or for room for a new one, which is not yet open.
    Async<> acquire() {
      const Clock::time_point since = Clock::now();
      const size_t max_count = limit();
      const std::function<bool()> attempt = [&] {
        connection_ = pool_.try_take(use_, max_count);
        return connection_ || limits_.has_queued_too_long(since);
      };
      co_await pool_.waiters_.until(attempt);
      if (!connection_) throw GivenUp();
      connection_->begin(limits_);
    }

    // The exchange is complete, so the connection can serve another.
    void keep() { is_kept_ = true; }

    Connection& operator*() const { return *connection_; }
    Connection* operator->() const { return connection_.get(); }

   private:
    ConnectionPool& pool_;
    const WaitLimits& limits_;
    const Use use_;
    std::unique_ptr<Connection> connection_;
    bool is_kept_ = false;
  };

  // Closes the connections that have been idle since `cutoff`, and the peers that have hung up.
  void prune(Clock::time_point cutoff) {
    waiters_.update([&] {
      for (const Idle& idle : idle_)
        if (idle.connection->has_ended()) idle.use.peer->close();
      std::erase_if(idle_, [&](const Idle& idle) {
        const auto [peer, purpose] = idle.use;
        return peer->is_closed() ||
               (purpose != ConnectionPurpose::kLiveness && idle.since < cutoff);
      });
    });
  }

  // Whether the pool holds a connection that will end when this node does.
  bool has_liveness_connection(Peer& peer) {
    bool found = false;
    waiters_.update([&] {
      found = std::ranges::count(idle_, Use{&peer, ConnectionPurpose::kLiveness}, &Idle::use) > 0;
    });
    return found;
  }

  // Closes a peer's idle connections. Call it before a peer's object ends.
  void forget(const Peer& peer) {
    waiters_.update(
        [&] { std::erase_if(idle_, [&](const Idle& idle) { return idle.use.peer == &peer; }); });
  }

 private:
  // An open connection that no task is using.
  struct Idle {
    Use use;
    std::unique_ptr<Connection> connection;
    Clock::time_point since;
  };

  // Returns an idle or new connection, or null if the task must wait. Half of the limit is kept for
  // nodes that have no connection in use. So frozen nodes, which hold theirs until the timeout,
  // leave some for the others.
  std::unique_ptr<Connection> try_take(Use use, size_t max_count) {
    if (busy_count_ >= (busy_.contains(use) ? max_count / 2 : max_count)) return nullptr;
    ++busy_[use];
    ++busy_count_;
    const auto found = std::ranges::find(idle_, use, &Idle::use);
    if (found != idle_.end()) {
      std::unique_ptr<Connection> connection = std::move(found->connection);
      idle_.erase(found);
      return connection;
    }
    while (busy_count_ + idle_.size() > max_count) close_least_useful();
    return std::make_unique<Connection>(workers_);
  }

  // Closes the connection that has been idle the longest. Liveness connections go last.
  void close_least_useful() {
    const auto carries_bytes = [](const Idle& idle) {
      return idle.use.purpose != ConnectionPurpose::kLiveness;
    };
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), carries_bytes);
    idle_.erase(std::prev(found == idle_.rend() ? idle_.end() : found.base()));
  }

  void give_back(Use use, std::unique_ptr<Connection> connection, bool is_kept) {
    if (!is_kept || use.peer->is_closed()) connection.reset();
    waiters_.update([&] {
      --busy_count_;
      --busy_[use];
      if (busy_.at(use) == 0) busy_.erase(use);
      if (connection) idle_.push_front({use, std::move(connection), Clock::now()});
    });
  }

  WorkerPool& workers_;
  WaitList waiters_;
  std::list<Idle> idle_;  // The max_count recently used first.
  std::map<Use, size_t> busy_;
  size_t busy_count_ = 0;
};

}  // namespace kvpool
