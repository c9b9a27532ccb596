// The threads that run every transfer of one agent, as coroutines.
//
// A coroutine that waits for a socket, a device or a NIC is suspended and holds no thread. So a few
// threads serve any number of nodes, and a frozen node delays no other. They never take the GIL.
#pragma once

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "async.h"
#include "descriptor.h"
#include "pending.h"
#include "problems.h"

namespace kvpool {

// A fixed number of threads that run coroutines, with an epoll loop for those that wait.
class WorkerPool {
 public:
  // Urgent coroutines run first. A get is urgent, since a request is waiting for it.
  enum Priority { kNormal, kUrgent };

  WorkerPool(int thread_count, ProblemLog& problems) : problems_(problems) {
    for (int fd : {wake_.fd, timer_.fd}) {
      epoll_event event{EPOLLIN | EPOLLET, {.u64 = 0}};
      epoll_ctl(epoll_.fd, EPOLL_CTL_ADD, fd, &event);
    }
    try {
      for (int i = 0; i < thread_count; ++i) threads_.emplace_back([this] { work(); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~WorkerPool() { stop(); }

  // Starts a coroutine that nobody awaits. False if the pool has stopped.
  bool spawn(Async<> coroutine, Priority priority = kNormal) {
    std::unique_lock lock(mutex_);
    if (is_stopping_ && !spawned_count_) return false;
    const std::coroutine_handle<> handle = run(std::move(coroutine)).handle;
    ++spawned_count_;
    ready_[priority].push_back({handle, priority});
    unlock_and_wake(lock);
    return true;
  }

  // Waits for every spawned coroutine to return, then ends the threads.
  void stop() {
    std::unique_lock lock(mutex_);
    is_stopping_ = true;
    std::vector<std::thread> threads = std::move(threads_);
    lock.unlock();
    eventfd_write(wake_.fd, 1);
    for (std::thread& thread : threads) thread.join();
  }

  // A suspended coroutine. It keeps the priority with which it was spawned.
  struct Suspended {
    std::coroutine_handle<> handle;
    Priority priority;
  };

  // For a coroutine that is running on this thread.
  static Suspended suspend(std::coroutine_handle<> handle) { return {handle, running_priority_}; }

  void resume(Suspended coroutine) {
    std::unique_lock lock(mutex_);
    ready_[coroutine.priority].push_back(coroutine);
    unlock_and_wake(lock);
  }

  // Awaited between steps of CPU work, it lets other coroutines run if every thread is busy.
  auto yield() {
    struct Awaiter {
      WorkerPool& pool;
      bool await_ready() const { return pool.idle_count_ > 0; }
      void await_suspend(std::coroutine_handle<> handle) { pool.resume(suspend(handle)); }
      void await_resume() const {}
    };
    return Awaiter{*this};
  }

  // Suspends until a descriptor has one of the epoll `events`, or until the deadline.
  auto wait(int fd, uint32_t events, Clock::time_point deadline) {
    struct Awaiter {
      WorkerPool& pool;
      int fd;
      uint32_t events;
      Clock::time_point deadline;
      bool await_ready() const { return false; }
      void await_suspend(std::coroutine_handle<> handle) {
        pool.add_waiter(suspend(handle), fd, events, deadline);
      }
      void await_resume() const {}
    };
    return Awaiter{*this, fd, events, deadline};
  }

  auto sleep(Clock::duration duration) { return wait(-1, 0, Clock::now() + duration); }

  // The pause between two polls of work that began at `since`. It grows with the work's age. All
  // such pauses end on the same ticks, so that one wake-up serves many.
  auto pause_polling(Clock::time_point since) {
    constexpr Clock::duration kTick = std::chrono::microseconds(50);
    const Clock::time_point now = Clock::now();
    const Clock::duration end = now.time_since_epoch() + std::min((now - since) / 8, 10 * kTick);
    return wait(-1, 0, Clock::time_point(end - end % kTick + kTick));
  }

 private:
  // A coroutine that frees itself when it returns.
  struct Detached {
    struct promise_type {
      Detached get_return_object() {
        return {std::coroutine_handle<promise_type>::from_promise(*this)};
      }
      std::suspend_always initial_suspend() { return {}; }
      std::suspend_never final_suspend() noexcept { return {}; }
      void return_void() {}
      void unhandled_exception() { std::terminate(); }
    };
    std::coroutine_handle<> handle;
  };

  using Deadlines = std::multimap<Clock::time_point, uint64_t>;  // To the waiter's number.

  // A coroutine that waits for a descriptor or a deadline.
  struct Waiter {
    Suspended coroutine;
    Deadlines::iterator deadline;
  };

  Detached run(Async<> spawned) {
    try {
      Async<> coroutine =
          std::move(spawned);  // So that its arguments end before it stops counting.
      co_await coroutine;
    } catch (const std::exception& error) {
      problems_.add(std::string("kvpool failed in the background: ") + error.what());
    }
    std::lock_guard lock(mutex_);
    --spawned_count_;
  }

  // The body of each thread.
  void work() {
    pthread_setname_np(pthread_self(), "kvpool-worker");
    std::unique_lock lock(mutex_);
    while (!is_stopping_ || spawned_count_) {
      if (!has_ready() || (!waiters_.empty() && !idle_count_)) poll_events(lock);
      if (!has_ready()) continue;
      const Suspended next = take_ready();
      unlock_and_wake(lock);
      running_priority_ = next.priority;
      next.handle.resume();
      lock.lock();
    }
    eventfd_write(wake_.fd, 1);  // For the next thread to end.
  }

  bool has_ready() const { return !ready_[kNormal].empty() || !ready_[kUrgent].empty(); }

  // One turn in eight goes to normal work, or steady gets would make every put time out.
  Suspended take_ready() {
    ++turn_;
    const bool is_normals_turn = turn_ % 8 == 0 && !ready_[kNormal].empty();
    std::deque<Suspended>& queue =
        ready_[is_normals_turn || ready_[kUrgent].empty() ? kNormal : kUrgent];
    const Suspended next = queue.front();
    queue.pop_front();
    return next;
  }

  // Wakes one idle thread if there is work for it. That one wakes the next.
  void unlock_and_wake(std::unique_lock<std::mutex>& lock) {
    const bool is_needed = idle_count_ && has_ready();
    lock.unlock();
    if (is_needed) eventfd_write(wake_.fd, 1);
  }

  // Makes ready the waiters whose events or deadlines have come. It blocks if nothing is ready.
  void poll_events(std::unique_lock<std::mutex>& lock) {
    const bool is_idle = !has_ready();
    epoll_event events[64];
    if (is_idle) ++idle_count_;
    lock.unlock();
    const int count = epoll_wait(epoll_.fd, events, std::size(events), is_idle ? -1 : 0);
    lock.lock();
    if (is_idle) --idle_count_;
    for (int i = 0; i < count; ++i) make_ready(events[i].data.u64);
    const Clock::time_point now = Clock::now();
    while (!deadlines_.empty() && deadlines_.begin()->first <= now)
      make_ready(deadlines_.begin()->second);
    if (timer_set_for_ <= now) timer_set_for_ = Clock::time_point::max();
    set_timer();
  }

  void make_ready(uint64_t number) {
    const auto found = waiters_.find(number);
    if (found == waiters_.end()) return;  // An event that came after its waiter's deadline.
    const Waiter& waiter = found->second;
    ready_[waiter.coroutine.priority].push_back(waiter.coroutine);
    deadlines_.erase(waiter.deadline);
    waiters_.erase(found);
  }

  // It holds the lock throughout, or the coroutine could resume and close `fd` before its use here.
  void add_waiter(Suspended coroutine, int fd, uint32_t events, Clock::time_point deadline) {
    std::lock_guard lock(mutex_);
    ++last_waiter_;
    const uint64_t number = last_waiter_;
    waiters_[number] = {coroutine, deadlines_.emplace(deadline, number)};
    set_timer();
    if (fd < 0) return;
    epoll_event event{events | EPOLLONESHOT, {.u64 = number}};
    const int error = epoll_ctl(epoll_.fd, EPOLL_CTL_MOD, fd, &event);
    if (error) epoll_ctl(epoll_.fd, EPOLL_CTL_ADD, fd, &event);
  }

  // Sets the timer for the earliest deadline, unless it already fires by then.
  void set_timer() {
    if (deadlines_.empty() || deadlines_.begin()->first >= timer_set_for_) return;
    timer_set_for_ = deadlines_.begin()->first;
    const int64_t ns = std::chrono::nanoseconds(timer_set_for_.time_since_epoch()).count();
    const itimerspec once{{}, {ns / 1'000'000'000, ns % 1'000'000'000}};
    timerfd_settime(timer_.fd, TFD_TIMER_ABSTIME, &once, nullptr);
  }

  static inline thread_local Priority running_priority_ = kNormal;

  ProblemLog& problems_;
  const Descriptor epoll_{epoll_create1(EPOLL_CLOEXEC), "epoll_create1"};
  const Descriptor wake_{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"};
  const Descriptor timer_{timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "timerfd_create"};

  std::mutex mutex_;
  std::deque<Suspended> ready_[2];  // By priority.
  std::map<uint64_t, Waiter> waiters_;
  Deadlines deadlines_;
  Clock::time_point timer_set_for_ = Clock::time_point::max();
  uint64_t last_waiter_ =
      0;  // Waiters are numbered from 1, since 0 marks the wake-up and timer events.
  uint64_t turn_ = 0;
  uint64_t spawned_count_ = 0;  // The spawned coroutines that have not returned.
  std::atomic<int> idle_count_ = 0;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

// Polls until `poll` gives something other than kRunning, and returns whether that was kDone.
template <class Poll>
Async<bool> poll_until_done(WorkerPool& workers, Poll poll) {
  const Clock::time_point since = Clock::now();
  for (;;) {
    const WorkState state = poll();
    if (state != WorkState::kRunning) co_return state == WorkState::kDone;
    co_await workers.pause_polling(since);
  }
}

}  // namespace kvpool
