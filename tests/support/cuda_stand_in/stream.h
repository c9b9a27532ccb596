// A stream of the stand-in: a thread that runs operations in order, after random delays.
#pragma once

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <thread>

namespace stand_in {

// One operation in four waits for up to this long, which exposes faults of ordering.
inline std::atomic<uint64_t> longest_delay_us = 2000;

// A thread-safe queue of operations, and the thread that runs them.
class Stream {
 public:
  Stream() : thread_([this] { run(); }) {}

  // As with CUDA's, what is queued still runs.
  ~Stream() {
    add(nullptr);
    thread_.join();
  }

  void add(std::function<void()> operation) {
    std::lock_guard lock(mutex_);
    operations_.push_back(std::move(operation));
    changed_.notify_all();
  }

  bool is_idle() {
    std::lock_guard lock(mutex_);
    return operations_.empty();
  }

  void synchronize() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return operations_.empty(); });
  }

 private:
  void run() {
    pthread_setname_np(pthread_self(), "stand-in");
    std::minstd_rand random(uintptr_t(this));
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return !operations_.empty(); });
      const std::function<void()>& operation = operations_.front();
      if (!operation) return;
      lock.unlock();
      const uint64_t longest = longest_delay_us.load(std::memory_order_relaxed);
      const uint64_t draw = random();
      const bool is_delayed = longest && draw % 4 == 0;
      if (is_delayed) std::this_thread::sleep_for(std::chrono::microseconds(random() % longest));
      operation();
      lock.lock();
      operations_.pop_front();
      if (operations_.empty()) changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> operations_;  // The first may be running.
  std::thread thread_;
};

}  // namespace stand_in
