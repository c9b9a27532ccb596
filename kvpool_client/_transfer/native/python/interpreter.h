// How the bindings deal with the GIL and with forks.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <memory>

#include "../runtime/pending.h"

namespace kvpool {

namespace nb = nanobind;

// A guard that releases the GIL for its lifetime. Python ends a daemon thread that asks for the GIL
// during exit by unwinding it, which would abort the process from inside a destructor. Such a
// thread is parked instead.
struct GilReleased {
  PyThreadState* state = PyEval_SaveThread();

  ~GilReleased() {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      for (;;) pause();
    }
  }
};
using NoGil = nb::call_guard<GilReleased>;

// Owns a native object for Python. A forked child leaks it: the child has none of its threads, and
// any of its locks may have been held at the fork.
template <class T>
class ProcessLocal {
 public:
  explicit ProcessLocal(std::shared_ptr<T> object) : object_(std::move(object)) {}
  ProcessLocal(ProcessLocal&&) = default;
  ~ProcessLocal() {
    if (!is_ours()) new std::shared_ptr<T>(std::move(object_));
  }

  bool is_ours() const { return getpid() == pid_; }
  const std::shared_ptr<T>& shared() const { return object_; }
  T* operator->() const { return object_.get(); }

 private:
  std::shared_ptr<T> object_;
  pid_t pid_ = getpid();
};

inline Clock::duration duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

}  // namespace kvpool
