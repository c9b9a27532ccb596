// Pins host memory for DMA, in small steps and in the background.
//
// The driver holds a lock while it pins, and the engine's kernel launches wait for that lock. So
// each step is followed by a pause of twice its length. Copies use each step once it is pinned.
#pragma once

#include "../blocks/host_memory.h"
#include "../runtime/worker_pool.h"
#include "cuda_driver.h"

namespace kvpool {

// The background task that pins each HostMemory it is given, and unpins it once it is retired.
class Pinner {
 public:
  // Each step is a range of its own to the driver, and one copy cannot span two.
  static constexpr uint64_t kStepBytes = 8 << 20;
  // Pinning stops when the GPU has less free memory than this. Its page tables grow with pinned
  // memory, and the engine needs what is left.
  static constexpr uint64_t kMinFreeDeviceBytes = 128 << 20;

  // What it pins is pinned for every GPU, so an agent needs only one.
  Pinner(std::shared_ptr<cuda::Context> cuda, WorkerPool& workers, ProblemLog& problems)
      : cuda_(std::move(cuda)), workers_(workers), problems_(problems) {}

  void add(const std::shared_ptr<HostMemory>& memory) {
    const bool was_added = memory->is_pinning.exchange(true);
    if (was_added) return;
    {
      std::lock_guard lock(mutex_);
      targets_.push_back(std::make_shared<Target>(memory));
    }
    start();
  }

  // Starts the task if there is work. Call it regularly, so that retired memory is unpinned.
  void start() {
    std::lock_guard lock(mutex_);
    if (!is_running_ && next_target()) is_running_ = workers_.spawn(run());
  }

  // Stops pinning, since the agent is closing.
  void stop() { is_stopped_ = true; }

  // Call it once the workers have ended.
  void unpin_all() {
    for (const auto& target : targets_)
      while (target->memory->pinned_bytes) unpin_step(*target->memory);
    targets_.clear();
  }

 private:
  // A memory to pin, and whether pinning it has failed.
  struct Target {
    explicit Target(std::shared_ptr<HostMemory> memory) : memory(std::move(memory)) {}
    const std::shared_ptr<HostMemory> memory;
    bool has_failed = false;
  };

  Async<> run() {
    for (;;) {
      const Clock::time_point started = Clock::now();
      const bool did_work = step();
      if (!did_work) co_return;
      const Clock::duration pause = 2 * (Clock::now() - started);
      co_await workers_.sleep(pause);
    }
  }

  // Pins or unpins one step of one memory. Returns false if there was nothing to do.
  bool step() {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Target> target = next_target();
    is_running_ = target != nullptr;
    if (!target) return false;
    HostMemory& memory = *target->memory;
    const bool is_retired = memory.is_retired;
    if (is_retired && !memory.pinned_bytes) std::erase(targets_, target);
    lock.unlock();
    if (!is_retired)
      target->has_failed = !pin_step(memory);
    else if (memory.pinned_bytes)
      unpin_step(memory);
    return true;
  }

  // The memory to work on next, or null. Retired memory comes first, then that with the least
  // pinned, so small buffers do not wait.
  std::shared_ptr<Target> next_target() const {
    if (is_stopped_) return nullptr;
    std::shared_ptr<Target> next;
    for (const auto& target : targets_) {
      const HostMemory& memory = *target->memory;
      if (memory.is_retired) return target;
      if (target->has_failed || memory.pinned_bytes == memory.size) continue;
      if (!next || memory.pinned_bytes < next->memory->pinned_bytes) next = target;
    }
    return next;
  }

  bool pin_step(HostMemory& memory) {
    const uint64_t start = memory.pinned_bytes;
    const uint64_t size = std::min(kStepBytes, memory.size - start);
    try {
      const cuda::Context::Scope scope(*cuda_);
      size_t free_bytes = 0, total_bytes = 0;
      cuda_->check(cuda_->cuMemGetInfo_v2(&free_bytes, &total_bytes), "cuMemGetInfo");
      if (free_bytes < kMinFreeDeviceBytes)
        throw std::runtime_error("the GPU has too little free memory for more page tables");
      cuda_->check(cuda_->cuMemHostRegister_v2(memory.address + start, size, cuda::kPortable),
                   "cuMemHostRegister");
    } catch (const std::runtime_error& error) {
      problems_.add("kvpool pinned " + std::to_string(start >> 20) + " of " +
                    std::to_string(memory.size >> 20) + " MiB of host memory, and will copy the " +
                    "rest by way of a small pinned buffer: " + error.what());
      return false;
    }
    memory.pinned_bytes = start + size;
    return true;
  }

  void unpin_step(HostMemory& memory) {
    memory.pinned_bytes = (memory.pinned_bytes - 1) / kStepBytes * kStepBytes;
    const cuda::Context::Scope scope(*cuda_);
    cuda_->cuMemHostUnregister(memory.address + memory.pinned_bytes);
  }

  const std::shared_ptr<cuda::Context> cuda_;
  WorkerPool& workers_;
  ProblemLog& problems_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Target>> targets_;
  bool is_running_ = false;
  std::atomic<bool> is_stopped_ = false;
};

}  // namespace kvpool
