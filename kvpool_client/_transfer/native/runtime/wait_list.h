// The coroutines' counterpart of a mutex and condition variable. It guards a pool of resources.
#pragma once

#include <functional>
#include <list>

#include "worker_pool.h"

namespace kvpool {

// How soon a waiting coroutine notices that its transfer was cancelled or its node has failed.
constexpr auto kRecheckInterval = std::chrono::milliseconds(20);

// A lock, and the coroutines that wait for the state under it to change. Its owner must outlive the
// worker pool's threads.
class WaitList {
 public:
  explicit WaitList(WorkerPool& workers) : workers_(workers) {}

  // Suspends until `attempt` returns true. That runs under the lock, so it may take what it waited
  // for. It runs at once, after each update, and every kRecheckInterval. Waiters go in turn.
  auto until(const std::function<bool()>& attempt) {
    struct Awaiter {
      WaitList& list;
      const std::function<bool()>& attempt;
      bool await_ready() const { return false; }
      bool await_suspend(std::coroutine_handle<> handle) { return list.add(handle, attempt); }
      void await_resume() const {}
    };
    return Awaiter{*this, attempt};
  }

  // Runs `change` under the lock, then resumes the waiters that can now go on.
  template <class Change>
  void update(Change change) {
    std::lock_guard lock(mutex_);
    change();
    for (auto waiter = waiters_.begin(); waiter != waiters_.end();) {
      const bool succeeded = (*waiter->attempt)();
      if (succeeded) {
        workers_.resume(waiter->coroutine);
        waiter = waiters_.erase(waiter);
      } else {
        ++waiter;
      }
    }
  }

 private:
  // A suspended coroutine, and the condition that it waits for.
  struct Waiter {
    WorkerPool::Suspended coroutine;
    const std::function<bool()>* attempt;
  };

  // Returns whether the coroutine has to wait.
  bool add(std::coroutine_handle<> handle, const std::function<bool()>& attempt) {
    std::lock_guard lock(mutex_);
    const bool succeeded = attempt();
    if (succeeded) return false;
    if (!is_rechecking_) is_rechecking_ = workers_.spawn(recheck());
    waiters_.push_back({WorkerPool::suspend(handle), &attempt});
    return true;
  }

  // Retries all waiters every kRecheckInterval, for as long as there are any.
  Async<> recheck() {
    for (bool has_waiters = true; has_waiters;) {
      co_await workers_.sleep(kRecheckInterval);
      update([&] {
        has_waiters = !waiters_.empty();
        is_rechecking_ = has_waiters;
      });
    }
  }

  WorkerPool& workers_;
  std::mutex mutex_;
  std::list<Waiter> waiters_;
  bool is_rechecking_ = false;
};

}  // namespace kvpool
