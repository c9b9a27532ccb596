// The shipped kernel's source, compiled for the CPU.
//
// The kernel's lanes meet only in __shfl_down_sync, where each reads from a higher lane. So a warp
// can run one lane after another, the highest first.
#pragma once

#include "memory.h"

namespace stand_in {

constexpr unsigned kLanes = 32;

// The GPU thread that a stream is running, and what it needs of the threads that ran before it.
class KernelThread {
 public:
  // The type of CUDA's threadIdx and blockIdx, of which the kernel uses only x.
  struct Index {
    unsigned x;
  };

  Index thread_index{}, block_index{};

  void begin(unsigned block, unsigned thread) {
    block_index.x = block;
    thread_index.x = thread;
    shuffle_count_ = 0;
  }

  [[gnu::always_inline]] uint64_t shuffle_down(unsigned mask, uint64_t value, unsigned distance) {
    if (mask != 0xFFFFFFFF) refuse("a shuffle that leaves out some lanes");
    if (shuffle_count_ == kMaxShuffles) refuse("more shuffles than the stand-in can record");
    const unsigned lane = thread_index.x % kLanes;
    uint64_t* by_lane = shuffled_[shuffle_count_];
    ++shuffle_count_;
    by_lane[lane] = value;
    return lane + distance < kLanes ? by_lane[lane + distance] : value;
  }

  // Checks one access to device memory, and returns where those bytes really are.
  template <class Type>
  [[gnu::always_inline]] Type* at(uint64_t address) {
    if (address % alignof(Type)) refuse("a misaligned access");
    if (!recent_[0].holds(address, sizeof(Type)) && !recent_[1].holds(address, sizeof(Type))) {
      recent_[1] = recent_[0];
      recent_[0] = allocation_of(address, sizeof(Type));
    }
    return reinterpret_cast<Type*>(address ^ kDeviceBit);
  }

 private:
  static constexpr unsigned kMaxShuffles = 32;

  Range recent_[2];  // A kernel goes back and forth between the cache and its buffer.
  unsigned shuffle_count_ = 0;
  uint64_t shuffled_[kMaxShuffles][kLanes] = {};
};

// In a shared library, each use of a thread-local variable is a call. `const` lets the compiler
// make that call once for each GPU thread, and not for each access.
[[gnu::const, gnu::noinline]] static KernelThread& kernel_thread() {
  static thread_local KernelThread thread;
  return thread;
}

}  // namespace stand_in

#define __device__ __attribute__((always_inline))
#define __global__ __attribute__((visibility("hidden")))
#define __shfl_down_sync stand_in::kernel_thread().shuffle_down
#define threadIdx stand_in::kernel_thread().thread_index
#define blockIdx stand_in::kernel_thread().block_index
#define KVPOOL_AT(Type, address) stand_in::kernel_thread().at<Type>(address)
#include "kvpool_client/_transfer/native/device/kernel.cu"

namespace stand_in {

inline void run_kernel(const kvpool::Launch& launch, unsigned blocks, unsigned threads_per_block) {
  kernel_thread() = {};  // The allocations that the last kernel used may have been freed.
  for (unsigned block = 0; block < blocks; ++block)
    for (unsigned done = 0; done < threads_per_block; ++done) {
      kernel_thread().begin(block, threads_per_block - 1 - done);
      kvpool::kvpool_move_tiles(launch);
    }
}

}  // namespace stand_in
