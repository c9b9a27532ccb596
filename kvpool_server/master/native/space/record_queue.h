// The records that one segment has yet to be sent.
#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "kvpool_server/master/native/space/ledger_records.h"

namespace kvpool {

// A queue of records in large chunks. It seldom allocates, and never moves a long queue.
class RecordQueue {
 public:
  size_t size() const { return size_; }

  void push_back(const LedgerRecord& record) {
    if (chunks_.empty() || chunks_.back().size() == kChunkRecords) {
      chunks_.emplace_back().reserve(kChunkRecords);
    }
    chunks_.back().push_back(record);
    ++size_;
  }

  const LedgerRecord& operator[](size_t i) const {
    return chunks_[(taken_ + i) / kChunkRecords][(taken_ + i) % kChunkRecords];
  }

  // Removes the oldest records, and copies them to `out`.
  void pop_front(size_t count, char* out) {
    size_ -= count;
    while (count) {
      const std::vector<LedgerRecord>& chunk = chunks_.front();
      const size_t step = std::min(count, chunk.size() - taken_);
      std::memcpy(out, &chunk[taken_], step * sizeof(LedgerRecord));
      out += step * sizeof(LedgerRecord);
      count -= step;
      taken_ += step;
      if (taken_ < chunk.size()) return;
      chunks_.pop_front();
      taken_ = 0;
    }
  }

 private:
  static constexpr size_t kChunkRecords = 256;

  std::deque<std::vector<LedgerRecord>> chunks_;  // All but the last are full.
  size_t taken_ = 0;                              // From the first chunk.
  size_t size_ = 0;
};

}  // namespace kvpool
