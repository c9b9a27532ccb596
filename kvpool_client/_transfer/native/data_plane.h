// The data plane: the worker threads, links, devices and NICs that move one agent's bytes.
#pragma once

#include "device/cuda_device.h"
#include "device/portable_device.h"
#include "link.h"
#include "transports/nic.h"

namespace kvpool {

// The link to each segment that a transfer has tickets for, by the segment's slot.
using LinksBySlot = std::map<uint16_t, std::shared_ptr<Link>>;

// The owner of an agent's native threads and buffers, and the place where every transfer starts.
// Thread-safe. The devices and NICs that it makes live as long as it does.
class DataPlane {
 public:
  DataPlane(int thread_count, Clock::duration timeout)
      : resources_(std::make_shared<Resources>(thread_count, timeout)) {}

  ~DataPlane() { close(); }

  Resources& resources() const { return *resources_; }

  std::shared_ptr<Link> add_link(std::string name, uint64_t segment_id) {
    auto link = std::make_shared<Link>(resources_, std::move(name), segment_id);
    std::lock_guard lock(mutex_);
    std::erase_if(links_, [](const auto& weak) { return weak.expired(); });
    if (is_closed_)
      link->close();
    else
      links_.push_back(link);
    return link;
  }

  // Throws std::runtime_error, with the driver's own error, if the GPU cannot be used.
  CudaDevice& add_cuda_device(const std::string& library, int ordinal, const std::string& ptx) {
    auto cuda = std::make_shared<cuda::Context>(library, ordinal);
    auto device = std::make_unique<CudaDevice>(cuda, ptx, resources_->workers, pinner_for(cuda),
                                               resources_->problems);
    std::lock_guard lock(mutex_);
    return *cuda_devices_.emplace_back(std::move(device));
  }

  PortableDevice& add_portable_device(PortableDevice::HostBuffer* buffers,
                                      std::shared_ptr<CallQueue> calls) {
    std::lock_guard lock(mutex_);
    return portable_devices_.emplace_back(resources_->workers, buffers, std::move(calls));
  }

  Nic& add_nic(std::unique_ptr<Nic> nic) {
    std::lock_guard lock(mutex_);
    return *nics_.emplace_back(std::move(nic));
  }

  // Starts a transfer of values in host memory. It never waits.
  void start(const std::shared_ptr<Transfer>& transfer, const LinksBySlot& links) {
    submit(transfer, links);
    transfer->seal();
  }

  // The same for values on a device. They are not touched before `queued_work` has ended.
  void start(const std::shared_ptr<Transfer>& transfer, const LinksBySlot& links, Device& device,
             std::shared_ptr<Pending> queued_work) {
    transfer->device = &device;
    transfer->queued_work = WorkState::kRunning;
    const auto priority = transfer->is_put ? WorkerPool::kNormal : WorkerPool::kUrgent;
    const bool is_running =
        resources_->workers.spawn(run_on_device(transfer, links, std::move(queued_work)), priority);
    if (is_running) return;
    submit(transfer, links);  // The links are closed, so they fail it.
    transfer->seal([&ended = *transfer] { ended.end(); });
  }

  // Closes connections that have been idle since `cutoff`, and frees what is no longer used.
  void prune(Clock::time_point cutoff) {
    resources_->connections.prune(cutoff);
    std::lock_guard lock(mutex_);
    if (is_closed_) return;
    if (pinner_) pinner_->start();
    for (const auto& nic : nics_) nic->poll_abandoned();
  }

  // Fails what is under way, and waits until nothing writes to the caller's memory.
  void close() {
    std::lock_guard closing_lock(closing_mutex_);
    std::unique_lock lock(mutex_);
    if (is_closed_) return;
    is_closed_ = true;
    if (pinner_) pinner_->stop();
    const std::vector<std::weak_ptr<Link>> links = std::move(links_);
    lock.unlock();
    for (const auto& weak : links) {
      const std::shared_ptr<Link> link = weak.lock();
      if (link) link->close();
    }
    resources_->workers.stop();
    resources_->connections.prune(Clock::time_point::max());
    lock.lock();
    if (pinner_) pinner_->unpin_all();
    for (const auto& device : cuda_devices_) device->release();
    for (const auto& nic : nics_) nic->close();
    const HostMemory& staging = *resources_->staging.memory;
    madvise(staging.address, staging.size, MADV_DONTNEED);
  }

 private:
  // Queues each slice on the link to its segment.
  static void submit(const std::shared_ptr<Transfer>& transfer, const LinksBySlot& links) {
    for (const auto& [slot, slices] : transfer->slices_by_node()) {
      const auto link = links.find(slot);
      if (link == links.end())
        transfer->finish(slices, false);
      else
        link->second->submit(transfer, slices);
    }
  }

  // Runs a transfer of values on a device, from start to end. Neither a kernel nor a NIC may read a
  // put's blocks before the work that computes them has ended. A get is fetched meanwhile, and only
  // its last step, the write to the cache, waits.
  Async<> run_on_device(std::shared_ptr<Transfer> transfer, LinksBySlot links,
                        std::shared_ptr<Pending> queued_work) {
    if (!transfer->is_put) submit(transfer, links);
    const bool is_ready = co_await wait_for(*queued_work, *transfer);
    if (!is_ready && !transfer->cancelled()) {
      resources_->problems.add("a transfer failed, since the device's earlier work did");
      transfer->cancel();
    }
    resources_->progress.note();
    transfer->ready_at = Clock::now();
    transfer->queued_work = is_ready ? WorkState::kDone : WorkState::kFailed;
    queued_work.reset();
    if (transfer->is_put) submit(transfer, links);
    co_await AllSlicesFinished{*transfer, resources_->workers};
    try {
      const std::vector<Slice> missed = transfer->slices_to_zero();
      const Task task{*transfer, missed};
      if (is_ready) co_await transfer->device->zero(task);
    } catch (const std::exception&) {
      resources_->problems.add("the device could not zero the blocks that a get missed");
    }
    transfer->end();
  }

  // Waits for the caller's earlier work on the device, and returns whether it succeeded. A put
  // gives up at a cancel or a close. A get still has to wait, since it must zero its blocks.
  Async<bool> wait_for(Pending& queued_work, Transfer& transfer) {
    return poll_until_done(resources_->workers, [this, &queued_work, &transfer] {
      if (transfer.is_put && is_closed_) transfer.cancel();
      return transfer.is_put && transfer.cancelled() ? WorkState::kFailed : queued_work.poll();
    });
  }

  // An awaitable that seals a transfer, and resumes once all of its slices are finished.
  struct AllSlicesFinished {
    Transfer& transfer;
    WorkerPool& workers;
    bool await_ready() const { return false; }
    void await_suspend(std::coroutine_handle<> handle) {
      transfer.seal(
          [&pool = workers, waiting = WorkerPool::suspend(handle)] { pool.resume(waiting); });
    }
    void await_resume() const {}
  };

  Pinner& pinner_for(const std::shared_ptr<cuda::Context>& cuda) {
    std::lock_guard lock(mutex_);
    if (!pinner_) pinner_.emplace(cuda, resources_->workers, resources_->problems);
    return *pinner_;
  }

  const std::shared_ptr<Resources> resources_;
  std::mutex mutex_;
  std::mutex closing_mutex_;             // Makes a second close() wait for the first.
  std::atomic<bool> is_closed_ = false;  // Set under mutex_.
  std::vector<std::weak_ptr<Link>> links_;
  std::optional<Pinner> pinner_;
  std::vector<std::unique_ptr<CudaDevice>> cuda_devices_;
  std::list<PortableDevice> portable_devices_;
  std::vector<std::unique_ptr<Nic>> nics_;
};

}  // namespace kvpool
