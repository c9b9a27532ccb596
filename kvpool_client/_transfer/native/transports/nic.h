// This process's end of a network that moves memory by itself: RDMA, EFA or HCCS.
#pragma once

#include "../blocks/regions.h"
#include "../runtime/call_queue.h"
#include "staging_buffer.h"

namespace kvpool {

// Bytes to move between an address here and one in a node.
struct NicPiece {
  uint64_t local, remote, size;
};

// The interface of a NIC, with its staging buffer and registered memory. A NIC ignores a device's
// streams, and its work cannot be cancelled: work that is given up on may go on at any time.
class Nic {
 public:
  // `staging_memory` is registered already.
  Nic(WorkerPool& workers, std::shared_ptr<HostMemory> staging_memory)
      : staging(workers, std::move(staging_memory)) {}
  virtual ~Nic() = default;

  StagingBuffer staging;

  // How many batches one node may have under way in each direction.
  virtual int concurrent_tasks() const = 0;

  // Neither call waits. `peer` is the node's Transfer Engine, as HOST:PORT.
  virtual std::shared_ptr<Pending> connect(const std::string& peer) = 0;
  virtual std::shared_ptr<Pending> submit(const std::string& peer, bool is_put,
                                          const std::vector<NicPiece>& pieces) = 0;

  // Ends any threads of its own. Call it once the workers have ended.
  virtual void close() {}

  // Takes over work that has failed or that nobody waits for any more.
  virtual void abandon(std::shared_ptr<Pending> work) {
    work->withdraw();
    std::lock_guard lock(mutex_);
    abandoned_.push_back(std::move(work));
  }

  // Polls the abandoned work and drops what has ended. Returns whether any is still running.
  bool poll_abandoned() {
    std::lock_guard lock(mutex_);
    for (std::shared_ptr<Pending>& work : abandoned_) {
      const WorkState state = work->poll();
      if (state != WorkState::kRunning) work.reset();
    }
    std::erase(abandoned_, nullptr);
    return !abandoned_.empty();
  }

  // Whether abandoned work may still read or write registered memory.
  virtual bool is_busy() { return poll_abandoned(); }

  std::shared_ptr<const Regions> registered() {
    std::lock_guard lock(mutex_);
    return registered_;
  }

  void set_registered(std::vector<Extent> ranges) {
    std::lock_guard lock(mutex_);
    registered_ = std::make_shared<Regions>(std::move(ranges));
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<const Regions> registered_ = std::make_shared<Regions>();
  std::vector<std::shared_ptr<Pending>> abandoned_;
};

// A NIC that Python threads drive through the Transfer Engine's public API. It serves the releases
// whose C++ types kvpool does not know.
class PythonNic : public Nic {
 public:
  PythonNic(WorkerPool& workers, std::shared_ptr<HostMemory> staging_memory,
            std::shared_ptr<CallQueue> calls)
      : Nic(workers, std::move(staging_memory)), calls_(std::move(calls)) {}

  // Each batch occupies one of a few threads, and a frozen node must not take them all.
  int concurrent_tasks() const override { return 1; }

  std::shared_ptr<Pending> connect(const std::string&) override {
    auto nothing = std::make_shared<Call>();
    nothing->finish(true);
    return nothing;
  }

  std::shared_ptr<Pending> submit(const std::string& peer, bool is_put,
                                  const std::vector<NicPiece>& pieces) override {
    // The direction, then the pieces' local addresses, remote addresses and sizes.
    std::vector<std::vector<uint64_t>> arguments{{is_put}, {}, {}, {}};
    for (const NicPiece& piece : pieces) {
      arguments[1].push_back(piece.local);
      arguments[2].push_back(piece.remote);
      arguments[3].push_back(piece.size);
    }
    return calls_->add(peer, std::move(arguments));
  }

  void abandon(std::shared_ptr<Pending> work) override {
    work->withdraw();
    has_abandoned_ = true;
  }

  // That API returns from a failed call while the call's other pieces are still under way.
  bool is_busy() override { return has_abandoned_; }

 private:
  const std::shared_ptr<CallQueue> calls_;
  std::atomic<bool> has_abandoned_ = false;
};

}  // namespace kvpool
