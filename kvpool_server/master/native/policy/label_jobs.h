// Runs work on all the blocks that have certain labels, a slice at a time.
#pragma once

#include <deque>
#include <functional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "kvpool_server/master/native/tier/tier.h"

namespace kvpool {

// What a job has counted.
struct JobCounts {
  uint64_t done_blocks = 0;
  uint64_t refused_blocks = 0;
  std::unordered_set<uint64_t> spared;  // Hashes of namespace and key.
};

// The blocks of the labels whose value in an order lies in a range.
struct LabelJob {
  const LabelTable::Order* order;
  uint64_t first_value;
  uint64_t last_value;
  // Gets a block that is stored or unfinished. Its label may have changed since it was listed.
  std::function<void(Tier&, EntryId, JobCounts&)> visit;
  // Whether a visit takes the block out of the range. The job then goes on until the range is
  // empty, and so misses no block whose label changes meanwhile.
  bool empties_range = false;
  bool is_awaited = false;  // Whether take_results() reports it.
};

// A queue of jobs, which run in order.
class LabelJobs {
 public:
  struct Result {
    uint64_t number, done_blocks, refused_blocks, spared_blocks;
  };

  LabelJobs(Tier& memory, Tier& disk) : memory_(memory), disk_(disk) {}

  bool has_work() const { return !queue_.empty(); }

  // Returns the job's number. Numbers rise.
  uint64_t add(LabelJob job) {
    queue_.push_back(std::move(job));
    return ended_count_ + queue_.size();
  }

  bool has_ended(uint64_t number) const { return number <= ended_count_; }

  std::vector<Result> take_results() { return std::exchange(results_, {}); }

  void run_slice() {
    for (size_t steps = 0; steps < kStepsPerSlice && has_work(); ++steps) {
      if (next_ < listed_.size()) {
        const auto [is_disk, id] = listed_[next_++];
        Tier& tier = is_disk ? disk_ : memory_;
        if (tier.entry(id).is_writing_or_stored()) queue_.front().visit(tier, id, counts_);
      } else if (!list_next_label()) {
        end_job();
      }
    }
  }

 private:
  static constexpr size_t kStepsPerSlice = 1024;

  bool list_next_label() {
    const LabelJob& job = queue_.front();
    LabelTable& labels = memory_.labels();
    labels.collect();
    const auto next = cursor_ && !job.empties_range ? job.order->upper_bound(*cursor_)
                                                    : job.order->lower_bound({job.first_value, 0});
    if (next == job.order->end() || next->first > job.last_value) return false;
    cursor_ = *next;
    listed_.clear();
    next_ = 0;
    for (bool is_disk : {false, true}) {
      for (EntryId id : labels.holders(next->second, is_disk).ids)
        listed_.emplace_back(is_disk, id);
    }
    return true;
  }

  void end_job() {
    ++ended_count_;
    if (queue_.front().is_awaited) {
      results_.push_back(
          {ended_count_, counts_.done_blocks, counts_.refused_blocks, counts_.spared.size()});
    }
    queue_.pop_front();
    counts_ = {};
    cursor_.reset();
    listed_ = std::vector<std::pair<bool, EntryId>>();
    next_ = 0;
  }

  Tier& memory_;
  Tier& disk_;
  std::deque<LabelJob> queue_;
  uint64_t ended_count_ = 0;
  std::vector<Result> results_;

  // The state of the first job.
  JobCounts counts_;
  std::optional<std::pair<uint64_t, LabelId>> cursor_;  // The last label that was listed.
  std::vector<std::pair<bool, EntryId>> listed_;        // Its blocks, and whether each is on disk.
  size_t next_ = 0;
};

}  // namespace kvpool
