// The state and the time limits that the coroutines which serve one segment share.
#pragma once

#include "../blocks/transfer.h"
#include "../runtime/problems.h"

namespace kvpool {

// The node at the far end of a link: its name, its segment's id, and whether the link is closed.
class Peer {
 public:
  Peer(std::string name, uint64_t segment_id, ProblemLog& problems)
      : name(std::move(name)), segment_id(segment_id), problems_(problems) {}

  const std::string name;
  const uint64_t segment_id;

  // Once it is closed, every task for it fails at once, until a new link takes this one's place.
  bool is_closed() const { return is_closed_; }
  void close() { is_closed_ = true; }

  // Closes it, and logs the cause unless it was closed already.
  void fail(const std::string& cause) {
    const bool was_closed = is_closed_.exchange(true);
    if (!was_closed) problems_.add("kvpool cannot reach node " + name + ": " + cause);
  }

  // When a get last began to wait for it, or received bytes from it.
  Clock::time_point last_get_progress() const { return last_get_progress_; }
  void note_get_progress() { last_get_progress_ = Clock::now(); }

 private:
  ProblemLog& problems_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<Clock::time_point> last_get_progress_ = Clock::now();
};

// The agent's timeout, and the last time that any of its tasks made progress.
struct Progress {
  const Clock::duration timeout;
  std::atomic<Clock::time_point> last = Clock::now();

  void note() { last = Clock::now(); }
};

// The conditions under which a task's coroutine stops waiting.
class WaitLimits {
 public:
  // `transfer` is null while a link is being opened.
  WaitLimits(Peer& peer, const Transfer* transfer, const Progress& progress)
      : peer(peer), transfer_(transfer), progress_(progress) {}

  Peer& peer;

  // Whether the link was closed or the transfer cancelled.
  bool is_unwanted() const { return peer.is_closed() || (transfer_ && transfer_->cancelled()); }

  // Call it when bytes have arrived from the node.
  void note_received() const {
    if (transfer_ && !transfer_->is_put) peer.note_get_progress();
  }

  // The end of a wait on the node itself that starts now.
  Clock::time_point deadline() const { return Clock::now() + progress_.timeout; }

  // Whether to give up a wait, begun at `since`, for a connection or a buffer that other tasks
  // hold. Those tasks fail if they stall for the timeout, so the wait goes on for as long as any
  // task in the agent succeeds.
  bool has_queued_too_long(Clock::time_point since) const {
    if (is_unwanted()) return true;
    if (transfer_ && transfer_->queued_work == WorkState::kRunning) return false;
    return Clock::now() > std::max(since, progress_.last.load()) + progress_.timeout * 3 / 2;
  }

 private:
  const Transfer* transfer_;
  const Progress& progress_;
};

}  // namespace kvpool
