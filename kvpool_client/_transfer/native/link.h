// A link: an agent's transport to one segment, with its queues of transfers.
#pragma once

#include "transports/transport.h"

namespace kvpool {

// A transport to one segment, and a queue of work for each direction. It accepts work from the
// moment it is made, and holds that until it is opened or closed. The work is done by runners:
// coroutines that each move one task after another from one of the queues.
class Link : public std::enable_shared_from_this<Link> {
 public:
  Link(std::shared_ptr<Resources> resources, std::string name, uint64_t segment_id)
      : resources_(std::move(resources)),
        peer_(std::move(name), segment_id, resources_->problems) {}

  ~Link() { resources_->connections.forget(peer_); }

  // Opens the transport in the background. If that fails, the link closes.
  void open(std::shared_ptr<Transport> transport) {
    std::lock_guard lock(mutex_);
    if (peer_.is_closed()) return;
    resources_->workers.spawn(run_open(shared_from_this(), std::move(transport)),
                              WorkerPool::kUrgent);
  }

  // Fails the work that is queued, and all later work. Running tasks give up when they next wait.
  void close() {
    peer_.close();
    std::shared_ptr<Transport> transport;  // Runners hold it for as long as they need it.
    {
      std::lock_guard lock(mutex_);
      transport.swap(transport_);
    }
    drop_unwanted();
  }

  // Queues slices of a transfer, or fails them if the link is closed or the transfer cancelled.
  void submit(const std::shared_ptr<Transfer>& transfer, Slices slices) {
    std::unique_lock lock(mutex_);
    if (peer_.is_closed() || transfer->cancelled()) {
      lock.unlock();
      return transfer->finish(slices, false);
    }
    used_at_ = Clock::now();
    directions_[transfer->is_put].queue.push_back({transfer, slices});
    start_runner(transfer->is_put);
  }

  // Fails the queued work of cancelled transfers, or all of it if the link is closed.
  void drop_unwanted() {
    std::list<Work> dropped;
    {
      std::lock_guard lock(mutex_);
      for (Direction& direction : directions_)
        for (auto work = direction.queue.begin(); work != direction.queue.end();) {
          const auto current = work++;
          if (peer_.is_closed() || current->transfer->cancelled())
            dropped.splice(dropped.end(), direction.queue, current);
        }
    }
    for (const Work& work : dropped) work.transfer->finish(work.slices, false);
  }

  // Has a device pin the segment, now or once it is mapped, ahead of the first transfer.
  void pin_for(Device& device) {
    std::lock_guard lock(mutex_);
    pinning_device_ = &device;
    start_pinning();
  }

  // How much of the segment a device can reach by DMA.
  uint64_t pinned_bytes() {
    std::lock_guard lock(mutex_);
    return transport_ && transport_->segment() ? transport_->segment()->pinned_bytes.load() : 0;
  }

  bool is_closed() const { return peer_.is_closed(); }

  bool is_open() {
    std::lock_guard lock(mutex_);
    return transport_ && !peer_.is_closed();
  }

  // Whether it has had no work since `cutoff`. A mapped segment does not count as idle for as long
  // as its liveness connection is open, since mapping and pinning it again would be slow.
  bool is_idle(Clock::time_point cutoff) {
    if (resources_->connections.has_liveness_connection(peer_)) return false;
    std::lock_guard lock(mutex_);
    return transport_ && used_at_ < cutoff && !directions_[0].runner_count &&
           !directions_[1].runner_count;
  }

 private:
  // Slices of one transfer that no runner has taken yet.
  struct Work {
    std::shared_ptr<Transfer> transfer;
    Slices slices;
  };

  // The queue of either the gets or the puts, and the number of runners that serve it.
  struct Direction {
    std::list<Work> queue;
    int runner_count = 0;
  };

  static Async<> run_open(std::shared_ptr<Link> link, std::shared_ptr<Transport> transport) {
    const WaitLimits limits(link->peer_, nullptr, link->resources_->progress);
    try {
      co_await transport->open(limits);
    } catch (const GivenUp&) {
      link->peer_.fail("other nodes held every connection for too long");
    } catch (const std::exception& error) {
      link->peer_.fail(error.what());
    }
    link->finish_opening(transport);
  }

  void finish_opening(const std::shared_ptr<Transport>& transport) {
    std::unique_lock lock(mutex_);
    if (peer_.is_closed()) {
      lock.unlock();
      return drop_unwanted();
    }
    transport_ = transport;
    resources_->progress.note();
    start_pinning();
    for (bool is_put : {false, true}) start_runner(is_put);
  }

  void start_pinning() {
    if (pinning_device_ && transport_ && transport_->segment())
      pinning_device_->pin(transport_->segment());
  }

  // Starts one runner if there is work and room for it. Each starts the next as it takes a task.
  void start_runner(bool is_put) {
    Direction& direction = directions_[is_put];
    if (!transport_ || direction.queue.empty()) return;
    if (direction.runner_count >= transport_->concurrent_tasks(*direction.queue.front().transfer))
      return;
    const auto priority = is_put ? WorkerPool::kNormal : WorkerPool::kUrgent;
    const bool is_started =
        resources_->workers.spawn(run_tasks(shared_from_this(), transport_, is_put), priority);
    if (is_started) ++direction.runner_count;
  }

  // Removes the next task from a queue. An empty one tells the runner to end.
  Work take_task(const Transport& transport, bool is_put) {
    std::lock_guard lock(mutex_);
    Direction& direction = directions_[is_put];
    if (direction.queue.empty()) {
      --direction.runner_count;
      used_at_ = Clock::now();
      return {};
    }
    Work& first = direction.queue.front();
    Work task{first.transfer, take(first.slices, transport.task_bytes(*first.transfer))};
    if (first.slices.empty()) direction.queue.pop_front();
    start_runner(is_put);
    return task;
  }

  // The body of a runner.
  static Async<> run_tasks(std::shared_ptr<Link> link, std::shared_ptr<Transport> transport,
                           bool is_put) {
    for (;;) {
      const Work work = link->take_task(*transport, is_put);
      if (!work.transfer) co_return;
      const Task task{*work.transfer, work.slices};
      const bool delivered = co_await link->try_task(*transport, task);
      work.transfer->finish(work.slices, delivered);
      if (!delivered) link->drop_unwanted();
      co_await link->resources_->workers.yield();
    }
  }

  // Moves a task, and returns whether it was delivered. A failure of the node closes the link.
  Async<bool> try_task(Transport& transport, Task task) {
    const WaitLimits limits(peer_, &task.transfer, resources_->progress);
    if (limits.is_unwanted()) co_return false;
    try {
      co_await transport.move_task(task, limits);
      resources_->progress.note();
      co_return true;
    } catch (const GivenUp&) {
    } catch (const NodeError& error) {
      peer_.fail(error.what());
    } catch (const std::exception& error) {
      resources_->problems.add("a transfer with node " + peer_.name + " failed: " + error.what());
    }
    co_return false;
  }

  const std::shared_ptr<Resources> resources_;
  Peer peer_;
  std::mutex mutex_;
  std::shared_ptr<Transport> transport_;  // Set while the link is open.
  Direction directions_[2];               // Gets, then puts.
  Device* pinning_device_ = nullptr;
  Clock::time_point used_at_ = Clock::now();
};

}  // namespace kvpool
