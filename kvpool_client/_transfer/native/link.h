// A link: an agent's transport to one segment, with its queues of transfers.
#pragma once

#include "work_queue.h"

namespace kvpool {

// The time in which one direction of a link had tasks running, and what those delivered.
struct LinkUsage {
  Clock::duration busy{};
  uint64_t bytes = 0;
  uint64_t tasks = 0;
};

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
    Direction& direction = directions_[transfer->is_put];
    if (!transfer->is_put && direction.is_idle()) peer_.note_get_progress();
    direction.queue.add({transfer, slices});
    start_runner(transfer->is_put);
  }

  // Fails the queued work of cancelled transfers, or all of it if the link is closed.
  void drop_unwanted() {
    std::list<Work> dropped;
    {
      std::lock_guard lock(mutex_);
      for (Direction& direction : directions_)
        direction.queue.take_if(dropped, [&](const Work& work) {
          return peer_.is_closed() || work.transfer->cancelled();
        });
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

  Clock::time_point last_get_progress() const { return peer_.last_get_progress(); }

  // Returns what one direction has done since the last call that returned something. It returns
  // nothing until that direction has been at work for `min_busy`.
  std::optional<LinkUsage> take_usage(bool is_put, Clock::duration min_busy) {
    std::lock_guard lock(mutex_);
    Direction& direction = directions_[is_put];
    if (direction.runner_count) direction.count_busy_time();
    if (direction.usage.busy < min_busy) return std::nullopt;
    return std::exchange(direction.usage, {});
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
  // The queue of either the gets or the puts, and the number of runners that serve it.
  struct Direction {
    WorkQueue queue;
    int runner_count = 0;
    LinkUsage usage;
    Clock::time_point counted_until;  // The end of the busy time in `usage`, while it has runners.

    bool is_idle() const { return queue.is_empty() && !runner_count; }

    void count_busy_time() {
      const Clock::time_point now = Clock::now();
      usage.busy += now - std::exchange(counted_until, now);
    }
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

  // Whether the queue has work for a runner that has `others` beside it. One more than the transport
  // asks for may run, for small gets alone.
  bool has_work_for_runner(const Transport& transport, bool is_put, int others) const {
    const WorkQueue& queue = directions_[is_put].queue;
    if (queue.is_empty()) return false;
    const int limit = transport.concurrent_tasks(queue.oldest());
    if (others < limit) return true;
    return others == limit && !is_put && transport.runs_small_gets_at_once() &&
           queue.has_small_work(transport);
  }

  // Starts one runner if there is work and room for it. Each starts the next as it takes a task.
  void start_runner(bool is_put) {
    Direction& direction = directions_[is_put];
    if (!transport_ || !has_work_for_runner(*transport_, is_put, direction.runner_count)) return;
    const auto priority = is_put ? WorkerPool::kNormal : WorkerPool::kUrgent;
    const bool is_started =
        resources_->workers.spawn(run_tasks(shared_from_this(), transport_, is_put), priority);
    if (!is_started) return;
    if (!direction.runner_count) direction.counted_until = Clock::now();
    ++direction.runner_count;
  }

  // Counts the bytes of a runner's last task, and removes its next from a queue. An empty one tells
  // the runner to end.
  Work take_task(const Transport& transport, bool is_put, uint64_t delivered_bytes) {
    std::lock_guard lock(mutex_);
    Direction& direction = directions_[is_put];
    direction.usage.bytes += delivered_bytes;
    direction.usage.tasks += delivered_bytes > 0;
    const int others = direction.runner_count - 1;
    if (!has_work_for_runner(transport, is_put, others)) {
      direction.runner_count = others;
      direction.count_busy_time();
      used_at_ = direction.counted_until;
      return {};
    }
    const bool is_extra = others >= transport.concurrent_tasks(direction.queue.oldest());
    Work task = direction.queue.take_task(transport, /*must_be_smallest=*/is_extra);
    start_runner(is_put);
    return task;
  }

  // The body of a runner.
  static Async<> run_tasks(std::shared_ptr<Link> link, std::shared_ptr<Transport> transport,
                           bool is_put) {
    uint64_t delivered_bytes = 0;
    for (;;) {
      const Work work = link->take_task(*transport, is_put, delivered_bytes);
      if (!work.transfer) co_return;
      const Task task{*work.transfer, work.slices};
      const bool delivered = co_await link->try_task(*transport, task);
      delivered_bytes = delivered ? total_bytes(work.slices) : 0;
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
      limits.note_received();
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
