// A few threads for library calls that can wait on a node, which the workers must never do.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <functional>
#include <list>
#include <map>
#include <thread>

#include "call_queue.h"

namespace kvpool {

// A pool of detached threads that make blocking calls. Nothing waits for the threads to end, since
// a call can block for long.
class BlockingCalls {
 public:
  // One node's calls never occupy more than two, so two frozen nodes still leave one.
  static constexpr int kThreads = 5;
  static constexpr int kMaxForOneNode = 2;

  BlockingCalls() {
    try {
      for (int i = 0; i < kThreads; ++i) std::thread(work, shared_).detach();
    } catch (...) {
      close();
      throw;
    }
  }
  BlockingCalls(const BlockingCalls&) = delete;
  ~BlockingCalls() { close(); }

  // Calls that have not started never will.
  void close() {
    std::lock_guard lock(shared_->mutex);
    shared_->is_closed = true;
    for (const QueuedCall& queued : shared_->queue) queued.call->withdraw();
    shared_->queue.clear();
    shared_->changed.notify_all();
  }

  // Queues a call to a node. `function` says whether it succeeded. It must own everything that it
  // uses.
  std::shared_ptr<Call> add(const std::string& node, std::function<bool()> function) {
    auto call = std::make_shared<Call>();
    std::lock_guard lock(shared_->mutex);
    if (shared_->is_closed)
      call->withdraw();
    else
      shared_->queue.push_back({node, std::move(function), call});
    shared_->changed.notify_one();
    return call;
  }

 private:
  // A call that waits for a thread.
  struct QueuedCall {
    std::string node;
    std::function<bool()> function;
    std::shared_ptr<Call> call;
  };

  // The state that the threads use. They keep it alive after the pool itself has ended.
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
    std::list<QueuedCall> queue;
    std::map<std::string, int> running;  // By node.
    bool is_closed = false;
  };

  static void work(std::shared_ptr<Shared> shared) {
    pthread_setname_np(pthread_self(), "kvpool-nic");
    std::unique_lock lock(shared->mutex);
    while (!shared->is_closed) {
      std::erase_if(shared->queue,
                    [](QueuedCall& queued) { return queued.call->poll() != WorkState::kRunning; });
      const auto next = std::ranges::find_if(shared->queue, [&](const QueuedCall& queued) {
        const auto running = shared->running.find(queued.node);
        return running == shared->running.end() || running->second < kMaxForOneNode;
      });
      if (next == shared->queue.end()) {
        shared->changed.wait(lock);
        continue;
      }
      QueuedCall queued = std::move(*next);
      shared->queue.erase(next);
      ++shared->running[queued.node];
      lock.unlock();
      run(queued);
      lock.lock();
      --shared->running[queued.node];
      if (shared->running.at(queued.node) == 0) shared->running.erase(queued.node);
    }
  }

  static void run(const QueuedCall& queued) {
    const bool is_wanted = queued.call->claim();
    if (!is_wanted) return;
    try {
      queued.call->finish(queued.function());
    } catch (const std::exception&) {
      queued.call->finish(false);
    }
  }

  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace kvpool
