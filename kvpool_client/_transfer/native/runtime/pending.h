// Work that a device, a NIC or a Python thread is doing, and that the workers poll.
#pragma once

#include <chrono>

namespace kvpool {

using Clock = std::chrono::steady_clock;

enum class WorkState { kRunning, kDone, kFailed };

// The interface of work that runs elsewhere, and whose end is found by polling.
class Pending {
 public:
  virtual ~Pending() = default;

  // Returns the state without waiting. One thread at a time calls it, but not always the same one.
  virtual WorkState poll() = 0;

  // Fails the work if it has not started. Work that has started cannot be stopped.
  virtual void withdraw() {}
};

}  // namespace kvpool
