// Calls that the native workers hand to Python threads, because only Python can make them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "pending.h"

namespace kvpool {

// One call that another thread makes for a worker: its name, its arguments and its state.
class Call : public Pending {
 public:
  std::string name;
  std::vector<std::vector<uint64_t>> arguments;

  // Takes the right to make the call. It returns true only once, and never after withdraw().
  bool claim() { return !is_claimed_.exchange(true); }
  void finish(bool succeeded) { state_ = succeeded ? WorkState::kDone : WorkState::kFailed; }

  WorkState poll() override { return state_; }

  void withdraw() override {
    const bool was_waiting = claim();
    if (was_waiting) finish(false);
  }

 private:
  std::atomic<WorkState> state_ = WorkState::kRunning;
  std::atomic<bool> is_claimed_ = false;
};

// A thread-safe queue of calls, which the workers add and Python threads take.
class CallQueue {
 public:
  std::shared_ptr<Call> add(std::string name, std::vector<std::vector<uint64_t>> arguments) {
    auto call = std::make_shared<Call>();
    call->name = std::move(name);
    call->arguments = std::move(arguments);
    std::lock_guard lock(mutex_);
    if (is_closed_)
      call->finish(false);
    else
      calls_.push_back(call);
    changed_.notify_one();
    return call;
  }

  // The next call, or null after the timeout or once the queue is closed.
  std::shared_ptr<Call> take(Clock::duration timeout) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, timeout, [&] { return is_closed_ || !calls_.empty(); });
    while (!calls_.empty()) {
      std::shared_ptr<Call> call = std::move(calls_.front());
      calls_.pop_front();
      const bool is_wanted = call->claim();
      if (is_wanted) return call;
    }
    return nullptr;
  }

  // Fails the calls that are waiting, and all later ones.
  void close() {
    std::lock_guard lock(mutex_);
    is_closed_ = true;
    for (const auto& call : calls_) call->finish(false);
    calls_.clear();
    changed_.notify_all();
  }

  bool is_closed() const { return is_closed_; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Call>> calls_;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace kvpool
