// The interface of a transport, and what the transports of one agent share.
#pragma once

#include "../device/device.h"
#include "connection_pool.h"
#include "staging_buffer.h"

namespace kvpool {

// The threads, connections and staging buffer that all links of one agent use.
struct Resources {
  // For a device's bytes on their way through a socket. Pages that are never used cost nothing.
  static constexpr uint64_t kStagingBytes = 64 << 20;

  Resources(int thread_count, Clock::duration timeout)
      : thread_count(thread_count), progress{timeout}, workers(thread_count, problems) {}

  const int thread_count;
  ProblemLog problems;
  Progress progress;
  WorkerPool workers;
  ConnectionPool connections{workers};
  StagingBuffer staging{workers, HostMemory::map(-1, kStagingBytes)};
};

// A way to reach a segment. Its coroutines throw if they fail: NodeError if the node is the cause.
class Transport {
 public:
  virtual ~Transport() = default;

  // Runs once, before the first task.
  virtual Async<> open(const WaitLimits&) { co_return; }

  // The size of a transfer's tasks, and how many of them run at once in each direction.
  virtual uint64_t task_bytes(const Transfer& transfer) const = 0;
  virtual int concurrent_tasks(const Transfer& transfer) const = 0;

  // Whether a small get may run beside those, so that it waits for no task of a large one.
  virtual bool runs_small_gets_at_once() const { return false; }

  // Moves a task in bounded time. Afterwards nothing writes to the caller's memory.
  virtual Async<> move_task(Task task, const WaitLimits& limits) = 0;

  // The segment, if it is mapped into this process.
  virtual std::shared_ptr<HostMemory> segment() const { return nullptr; }
};

}  // namespace kvpool
