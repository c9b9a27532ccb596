// A NIC that moves bytes to and from a segment in this process, on a thread of its own.
#pragma once

#include "../check.h"
#include "kvpool_client/_transfer/native/transports/nic.h"
#include "tests/support/cuda_stand_in/controls.h"
#include "tests/support/cuda_stand_in/stream.h"

namespace kvpool::test {

// A Nic for the scenarios. Like a real one, it ignores the GPU's streams, and reads registered
// device memory in place. A piece that lies outside registered memory fails the test, as does a
// write to the caller's memory.
class FakeNic : public Nic {
 public:
  FakeNic(WorkerPool& workers, uint64_t staging_bytes, const HostMemory& segment)
      : Nic(workers, HostMemory::map(-1, staging_bytes)),
        segment_{uintptr_t(segment.address), segment.size} {}

  std::atomic<uint64_t> batch_count = 0, bytes_read_in_place = 0;

  int concurrent_tasks() const override { return 4; }

  void register_memory(Extent range) {
    std::lock_guard lock(mutex_);
    regions_.push_back(range);
    set_registered(regions_);
  }

  void unregister_memory(uint64_t address) {
    std::lock_guard lock(mutex_);
    std::erase_if(regions_, [&](Extent range) { return range.offset == address; });
    set_registered(regions_);
  }

  // While it is frozen, new batches are set aside. They move only at run_late().
  void set_frozen(bool is_frozen) {
    std::lock_guard lock(mutex_);
    is_frozen_ = is_frozen;
  }

  // Moves the batches that were set aside, whether or not anybody still waits for them.
  void run_late() {
    std::lock_guard lock(mutex_);
    for (const auto& batch : std::exchange(set_aside_, {})) queue_.add([batch] { batch->run(); });
    queue_.synchronize();
  }

  void fail_next_batch() { fails_next_ = true; }

  std::shared_ptr<Pending> connect(const std::string&) override {
    auto handshake = std::make_shared<Batch>();
    queue_.add([handshake] { handshake->run(); });
    return handshake;
  }

  std::shared_ptr<Pending> submit(const std::string&, bool is_put,
                                  const std::vector<NicPiece>& pieces) override {
    std::lock_guard lock(mutex_);
    auto batch = std::make_shared<Batch>();
    for (const NicPiece& piece : pieces) {
      CHECK(piece.size && holds(segment_, piece.remote, piece.size));
      void* local = reach(piece, is_put);
      void* remote = pointer(piece.remote);
      batch->copies.push_back({is_put ? remote : local, is_put ? local : remote, piece.size});
    }
    batch->fails = fails_next_.exchange(false);
    batch->can_be_withdrawn = !is_frozen_;
    if (is_frozen_)
      set_aside_.push_back(batch);
    else
      queue_.add([batch] { batch->run(); });
    ++batch_count;
    return batch;
  }

 private:
  // One piece, by its host addresses.
  struct Copy {
    void *to, *from;
    uint64_t size;
  };

  // The copies of one submit(). Late bytes are a race that kvpool tolerates, and that
  // ThreadSanitizer would report. So only a frozen batch goes on after it is withdrawn, at a moment
  // that the scenario chooses.
  class Batch : public Pending {
   public:
    std::vector<Copy> copies;
    bool fails = false;
    bool can_be_withdrawn = true;

    WorkState poll() override { return state_; }

    void withdraw() override {
      std::lock_guard lock(mutex_);
      if (can_be_withdrawn && state_ == WorkState::kRunning) state_ = WorkState::kFailed;
    }

    void run() {
      std::lock_guard lock(mutex_);
      if (state_ != WorkState::kRunning) return;
      for (const Copy& copy : copies) std::memcpy(copy.to, copy.from, copy.size);
      state_ = fails ? WorkState::kFailed : WorkState::kDone;
    }

   private:
    std::mutex mutex_;
    std::atomic<WorkState> state_ = WorkState::kRunning;
  };

  static bool holds(Extent range, uint64_t address, uint64_t size) {
    return range.offset <= address && address + size <= range.offset + range.size;
  }

  // Checks a piece's local side, and returns the host address of those bytes.
  void* reach(const NicPiece& piece, bool is_put) {
    const auto holds_piece = [&](Extent range) { return holds(range, piece.local, piece.size); };
    if (holds_piece({uintptr_t(staging.memory->address), staging.memory->size}))
      return pointer(piece.local);
    CHECK(is_put && std::ranges::any_of(regions_, holds_piece));
    bytes_read_in_place += piece.size;
    return stand_in_reach(piece.local, piece.size);
  }

  const Extent segment_;
  std::mutex mutex_;
  std::vector<Extent> regions_;
  std::vector<std::shared_ptr<Batch>> set_aside_;
  bool is_frozen_ = false;
  std::atomic<bool> fails_next_ = false;
  stand_in::Stream queue_;
};

}  // namespace kvpool::test
