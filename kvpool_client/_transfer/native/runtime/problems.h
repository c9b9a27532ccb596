// Messages from the workers for Python's log. A worker must not take the GIL to write them itself.
#pragma once

#include <algorithm>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace kvpool {

// A thread-safe, bounded list of distinct error messages, which Python takes and logs.
class ProblemLog {
 public:
  void add(std::string message) {
    std::lock_guard lock(mutex_);
    if (messages_.size() < kMaxKept && !std::ranges::count(messages_, message))
      messages_.push_back(std::move(message));
  }

  std::vector<std::string> take() {
    std::lock_guard lock(mutex_);
    return std::exchange(messages_, {});
  }

 private:
  static constexpr size_t kMaxKept = 64;

  std::mutex mutex_;
  std::vector<std::string> messages_;
};

}  // namespace kvpool
