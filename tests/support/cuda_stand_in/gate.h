// A point at which a test holds other threads back.
#pragma once

#include <condition_variable>
#include <mutex>

namespace stand_in {

// A barrier at which threads wait while it is closed. It starts open. Thread-safe.
class Gate {
 public:
  void set_open(bool is_open) {
    std::lock_guard lock(mutex_);
    is_open_ = is_open;
    changed_.notify_all();
  }

  void pass() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_open_; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_open_ = true;
};

}  // namespace stand_in
