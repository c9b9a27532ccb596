// The return type of the data plane's coroutines, like that of a Python `async def`.
//
// Write each co_await as a statement of its own or as an initialiser, with named arguments. GCC 12
// miscompiles one that stands in `&&` or `?:`, or that is given a temporary aggregate to destroy.
#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace kvpool {

// A coroutine that starts when it is awaited, and gives its caller a T or an exception.
template <class T = void>
class [[nodiscard]] Async {
  // The half of the promise that keeps a result.
  template <class Result>
  struct Returns {
    Result result{};
    void return_value(Result value) { result = std::move(value); }
    Result take() { return std::move(result); }
  };

  // The same for Async<void>.
  struct ReturnsNothing {
    void return_void() {}
    void take() {}
  };

 public:
  // The coroutine's state, in the form that the language requires.
  struct promise_type : std::conditional_t<std::is_void_v<T>, ReturnsNothing, Returns<T>> {
    std::coroutine_handle<> caller;
    std::exception_ptr error;

    // The coroutine's last step, which continues the one that awaited it.
    struct ResumeCaller : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().caller;
      }
    };

    Async get_return_object() {
      return Async(std::coroutine_handle<promise_type>::from_promise(*this));
    }
    std::suspend_always initial_suspend() { return {}; }
    ResumeCaller final_suspend() noexcept { return {}; }
    void unhandled_exception() { error = std::current_exception(); }
  };

  Async(Async&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  ~Async() {
    if (handle_) handle_.destroy();
  }

  bool await_ready() const { return false; }

  std::coroutine_handle<> await_suspend(std::coroutine_handle<> caller) {
    handle_.promise().caller = caller;
    return handle_;
  }

  T await_resume() {
    if (handle_.promise().error) std::rethrow_exception(handle_.promise().error);
    return handle_.promise().take();
  }

 private:
  explicit Async(std::coroutine_handle<promise_type> handle) : handle_(handle) {}

  std::coroutine_handle<promise_type> handle_;
};

}  // namespace kvpool
