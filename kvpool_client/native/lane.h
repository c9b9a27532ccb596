// The threads that serve one node. They never take the GIL, so a busy engine cannot slow them.
#pragma once

#include <unistd.h>

#include <deque>
#include <functional>
#include <thread>

#include "transfer.h"

namespace kvpool {

class Lane {
 public:
  // Moves one task, and says whether it was delivered. Each thread calls a copy of its own.
  using Carrier = std::function<bool(Transfer&, Slices)>;

  Lane(const Carrier& carrier, int threads, uint64_t task_bytes) : task_bytes_(task_bytes) {
    try {
      while (threads--) crew_->threads.emplace_back(work, std::ref(*crew_), carrier);
    } catch (...) {
      close();
      throw;
    }
  }

  ~Lane() {
    close();
    if (getpid() != pid_) (void)crew_.release();  // Its threads do not exist after a fork.
  }

  void submit(const std::shared_ptr<Transfer>& transfer, uint16_t node) {
    std::vector<Task> tasks = split(transfer, node, task_bytes_);
    std::unique_lock lock(crew_->mutex);
    if (crew_->closed) {
      lock.unlock();
      return transfer->finish(transfer->slices_by_node().at(node), false);
    }
    std::deque<Task>& queue = transfer->is_put ? crew_->puts : crew_->gets;
    queue.insert(queue.end(), tasks.begin(), tasks.end());
    lock.unlock();
    tasks.size() == 1 ? crew_->wake.notify_one() : crew_->wake.notify_all();
  }

  // Fails what is queued, waits for what is running, and lets go of the carriers' resources.
  void close() {
    if (getpid() != pid_) return;
    std::vector<std::thread> threads;
    {
      std::lock_guard lock(crew_->mutex);
      crew_->closed = true;
      threads.swap(crew_->threads);
    }
    crew_->wake.notify_all();
    for (std::thread& thread : threads) thread.join();
  }

 private:
  struct Crew {
    std::mutex mutex;
    std::condition_variable wake;
    std::deque<Task> gets, puts;
    std::vector<std::thread> threads;
    bool closed = false;
  };

  static void work(Crew& crew, Carrier carrier) {
    for (;;) {
      std::unique_lock lock(crew.mutex);
      crew.wake.wait(lock, [&] { return crew.closed || !crew.gets.empty() || !crew.puts.empty(); });
      // Gets go first: a request is waiting for each of them.
      std::deque<Task>& queue = crew.gets.empty() ? crew.puts : crew.gets;
      if (queue.empty()) return;
      Task task = std::move(queue.front());
      queue.pop_front();
      bool wanted = !crew.closed && !task.transfer->cancelled();
      lock.unlock();
      task.transfer->finish(task.slices, wanted && carrier(*task.transfer, task.slices));
    }
  }

  std::unique_ptr<Crew> crew_ = std::make_unique<Crew>();
  uint64_t task_bytes_;
  pid_t pid_ = getpid();
};

}  // namespace kvpool
