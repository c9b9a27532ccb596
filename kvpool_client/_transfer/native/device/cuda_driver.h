// The few calls of CUDA's driver API that kvpool makes. The library is loaded at run time, so
// building needs no CUDA toolkit and running needs no GPU.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <stdexcept>
#include <string>

#include "../runtime/pending.h"
#include "tile.h"

namespace kvpool::cuda {

using Status = int;    // CUresult.
using Handle = void*;  // A context, stream, event, module or function.
using Address = u64;   // CUdeviceptr.

constexpr Status kSuccess = 0;
constexpr Status kNotReady = 600;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kPortable = 1;
constexpr int kCaptureModeRelaxed = 2;

// Each entry is a name as the library exports it, then the function's parameters.
#define KVPOOL_CUDA_FUNCTIONS(F)                                                                  \
  F(cuInit, unsigned)                                                                             \
  F(cuGetErrorName, Status, const char**)                                                         \
  F(cuDeviceGet, int*, int)                                                                       \
  F(cuDevicePrimaryCtxRetain, Handle*, int)                                                       \
  F(cuDevicePrimaryCtxRelease_v2, int)                                                            \
  F(cuCtxPushCurrent_v2, Handle)                                                                  \
  F(cuCtxPopCurrent_v2, Handle*)                                                                  \
  F(cuCtxGetStreamPriorityRange, int*, int*)                                                      \
  F(cuThreadExchangeStreamCaptureMode, int*)                                                      \
  F(cuStreamCreateWithPriority, Handle*, unsigned, int)                                           \
  F(cuStreamQuery, Handle)                                                                        \
  F(cuStreamDestroy_v2, Handle)                                                                   \
  F(cuEventCreate, Handle*, unsigned)                                                             \
  F(cuEventRecord, Handle, Handle)                                                                \
  F(cuEventQuery, Handle)                                                                         \
  F(cuEventDestroy_v2, Handle)                                                                    \
  F(cuMemGetInfo_v2, size_t*, size_t*)                                                            \
  F(cuMemAlloc_v2, Address*, size_t)                                                              \
  F(cuMemFree_v2, Address)                                                                        \
  F(cuMemHostAlloc, void**, size_t, unsigned)                                                     \
  F(cuMemFreeHost, void*)                                                                         \
  F(cuMemHostRegister_v2, void*, size_t, unsigned)                                                \
  F(cuMemHostUnregister, void*)                                                                   \
  F(cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Handle)                                   \
  F(cuMemcpyDtoHAsync_v2, void*, Address, size_t, Handle)                                         \
  F(cuModuleLoadData, Handle*, const void*)                                                       \
  F(cuModuleGetFunction, Handle*, Handle, const char*)                                            \
  F(cuModuleUnload, Handle)                                                                       \
  F(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    Handle, void**, void**)

// The driver's functions, and one GPU's primary context, which is the one that torch uses.
class Context {
 public:
  Context(const std::string& library_name, int ordinal) {
    void* library = dlopen(library_name.c_str(), RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
#define KVPOOL_LOAD(name, ...)                                    \
  name = reinterpret_cast<decltype(name)>(dlsym(library, #name)); \
  if (!name) throw std::runtime_error(library_name + " has no " #name);
    KVPOOL_CUDA_FUNCTIONS(KVPOOL_LOAD)
#undef KVPOOL_LOAD
    check(cuInit(0), "cuInit");
    check(cuDeviceGet(&device_, ordinal), "cuDeviceGet");
    check(cuDevicePrimaryCtxRetain(&context_, device_), "cuDevicePrimaryCtxRetain");
  }
  Context(const Context&) = delete;
  ~Context() { cuDevicePrimaryCtxRelease_v2(device_); }

#define KVPOOL_DECLARE(name, ...) Status (*name)(__VA_ARGS__) = nullptr;
  KVPOOL_CUDA_FUNCTIONS(KVPOOL_DECLARE)
#undef KVPOOL_DECLARE

  // A guard that makes the context this thread's current one. Never hold it across a co_await.
  // It also keeps this thread's calls from breaking a CUDA graph that another thread is capturing.
  class Scope {
   public:
    explicit Scope(const Context& cuda) : cuda_(cuda) {
      cuda_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
      const Status status = cuda_.cuCtxPushCurrent_v2(cuda_.context_);
      is_pushed_ = status == kSuccess;
    }
    Scope(const Scope&) = delete;
    ~Scope() {
      Handle popped;
      if (is_pushed_) cuda_.cuCtxPopCurrent_v2(&popped);
      cuda_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
    }

   private:
    const Context& cuda_;
    int capture_mode_ = kCaptureModeRelaxed;
    bool is_pushed_ = false;
  };

  std::string describe(Status status, const char* call) const {
    const char* name = nullptr;
    cuGetErrorName(status, &name);
    return std::string(call) + " gave " + (name ? name : "error " + std::to_string(status));
  }

  void check(Status status, const char* call) const {
    if (status != kSuccess) throw std::runtime_error(describe(status, call));
  }

 private:
  int device_ = 0;
  Handle context_ = nullptr;
};

// What the answer to cuStreamQuery or cuEventQuery means.
inline WorkState state_of(Status status) {
  if (status == kNotReady) return WorkState::kRunning;
  return status == kSuccess ? WorkState::kDone : WorkState::kFailed;
}

}  // namespace kvpool::cuda
