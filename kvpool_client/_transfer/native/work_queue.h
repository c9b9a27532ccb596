// The work that waits in one direction of a link.
#pragma once

#include "transports/transport.h"

namespace kvpool {

// Slices of one transfer, all in one segment.
struct Work {
  std::shared_ptr<Transfer> transfer;
  Slices slices;
};

// A queue that hands out tasks in turn from the transfer with the least left and from the oldest.
// So a small transfer does not wait for a large one, and a large one still advances. Not
// thread-safe.
class WorkQueue {
 public:
  bool is_empty() const { return queue_.empty(); }
  const Transfer& oldest() const { return *queue_.front().work.transfer; }

  void add(Work work) { queue_.push_back({work, total_bytes(work.slices)}); }

  // Whether what is left of some transfer fits in one task. The queue must not be empty.
  bool has_small_work(const Transport& transport) const {
    const Queued& smallest = *std::ranges::min_element(queue_, {}, &Queued::bytes);
    return smallest.bytes <= transport.task_bytes(*smallest.work.transfer);
  }

  // The queue must not be empty.
  Work take_task(const Transport& transport, bool must_be_smallest) {
    is_smallests_turn_ = must_be_smallest || !is_smallests_turn_;
    const auto next =
        is_smallests_turn_ ? std::ranges::min_element(queue_, {}, &Queued::bytes) : queue_.begin();
    Work& work = next->work;
    Work task{work.transfer, take(work.slices, transport.task_bytes(*work.transfer))};
    next->bytes -= total_bytes(task.slices);
    if (work.slices.empty()) queue_.erase(next);
    return task;
  }

  // Moves the work for which `matches(work)` is true to the end of `taken`.
  void take_if(std::list<Work>& taken, auto matches) {
    std::erase_if(queue_, [&](const Queued& queued) {
      const bool is_taken = matches(queued.work);
      if (is_taken) taken.push_back(queued.work);
      return is_taken;
    });
  }

 private:
  struct Queued {
    Work work;
    uint64_t bytes;  // Of its slices.
  };

  std::list<Queued> queue_;
  bool is_smallests_turn_ = false;
};

}  // namespace kvpool
