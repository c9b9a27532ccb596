// Decides which of a device's few buffers each chunk uses.
#pragma once

#include "../blocks/transfer.h"
#include "../runtime/wait_list.h"

namespace kvpool {

// The free list of some equal buffers, which it knows only by number. Each serves one chunk at a
// time.
class BufferPool {
 public:
  BufferPool(WorkerPool& workers, size_t count) : waiters_(workers) {
    for (size_t number = 0; number < count; ++number) free_.push_back(number);
  }

  // The use of one buffer, from acquire() until this object is destroyed.
  class Checkout {
   public:
    explicit Checkout(BufferPool& pool) : pool_(pool) {}
    Checkout(const Checkout&) = delete;
    ~Checkout() {
      if (is_held_) pool_.waiters_.update([&] { pool_.free_.push_back(number_); });
    }

    // Waits for a free buffer. A transfer whose caller still has work queued may hold its buffer
    // for a whole engine step, so it leaves the last one for the others.
    Async<> acquire(const Transfer& transfer) {
      const std::function<bool()> attempt = [&] {
        const size_t must_stay_free = transfer.queued_work == WorkState::kRunning ? 1 : 0;
        if (pool_.free_.size() <= must_stay_free) return false;
        number_ = pool_.free_.back();
        pool_.free_.pop_back();
        is_held_ = true;
        return true;
      };
      co_await pool_.waiters_.until(attempt);
    }

    size_t number() const { return number_; }

   private:
    BufferPool& pool_;
    size_t number_ = 0;
    bool is_held_ = false;
  };

 private:
  WaitList waiters_;
  std::vector<size_t> free_;
};

}  // namespace kvpool
