// A stand-in for libcuda.so.1, with the calls that kvpool makes.
//
// Its streams are asynchronous, and the CPU cannot touch its device memory. It aborts at what would
// be a crash or wrong bytes on a GPU. It says nothing of speed, of the PTX, or of real pinning.
#include <sys/mman.h>

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "controls.h"
#include "gate.h"
#include "kernel_on_cpu.h"
#include "stream.h"

using namespace stand_in;

namespace {

using Clock = std::chrono::steady_clock;
using Status = int;
constexpr Status kSuccess = 0, kInvalidValue = 1, kOutOfMemory = 2, kNotReady = 600,
                 kAlreadyRegistered = 712, kUnknown = 999;
constexpr uint64_t kGatedBytes = 512 << 10;
constexpr uint64_t kFreeBytes = uint64_t(1) << 36;

// A CUDA event. One that was never recorded counts as having happened.
struct Event {
  std::shared_ptr<std::atomic<bool>> has_happened = std::make_shared<std::atomic<bool>>(true);
};

// The stand-in's state: its counters, planned failures and gates, and the engine's stream.
struct Driver {
  // How many more calls of a function succeed, and how many then fail.
  struct Failure {
    uint64_t successes, failures;
  };

  std::mutex mutex;
  std::map<std::string, uint64_t> counts;
  std::map<std::string, Failure> failures;
  Clock::time_point last_pin_end;
  std::atomic<uint64_t> allocated_bytes = 0;
  std::atomic<uint64_t> handles = 0;
  std::atomic<uint64_t> free_bytes = kFreeBytes;
  Gate engine_gate, to_device_gate, to_host_gate, kernel_gate;
  Stream engine;

  void count(const char* name, uint64_t amount) {
    std::lock_guard lock(mutex);
    counts[name] += amount;
  }

  // Counts a call, and returns whether it is to fail.
  bool should_fail(const char* name) {
    std::lock_guard lock(mutex);
    ++counts[name];
    Failure& failure = failures[name];
    if (failure.successes) {
      --failure.successes;
      return false;
    }
    if (!failure.failures) return false;
    --failure.failures;
    return true;
  }
};

// Never destroyed, since streams may run while the process exits.
Driver& driver() {
  static Driver& only = *new Driver;
  return only;
}

thread_local int context_depth = 0;
thread_local int capture_mode = 0;

// Whether a call that needs a context is to fail.
bool fails(const char* name) {
  if (!context_depth) refuse("a call with no current context");
  if (capture_mode != 2) refuse("a call that would break another thread's graph capture");
  return driver().should_fail(name);
}

Stream& stream_of(void* handle) { return handle ? *static_cast<Stream*>(handle) : driver().engine; }

void* map(uint64_t size) {
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

}  // namespace

extern "C" {

Status cuInit(unsigned) {
  const bool is_failing = driver().should_fail(__func__);
  return is_failing ? kUnknown : kSuccess;
}

Status cuGetErrorName(Status status, const char** name) {
  *name = status == kOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN";
  return kSuccess;
}

Status cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return kSuccess;
}

Status cuDevicePrimaryCtxRetain(void** context, int) {
  *context = &driver();
  const bool is_failing = driver().should_fail(__func__);
  if (is_failing) return kUnknown;
  ++driver().handles;
  return kSuccess;
}

Status cuDevicePrimaryCtxRelease_v2(int) {
  --driver().handles;
  return kSuccess;
}

Status cuCtxPushCurrent_v2(void* context) {
  if (context != &driver()) refuse("a context that is not the primary one");
  ++context_depth;
  return kSuccess;
}

Status cuCtxPopCurrent_v2(void**) {
  if (!context_depth) refuse("a pop with no push on this thread");
  --context_depth;
  return kSuccess;
}

Status cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return kSuccess;
}

Status cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

Status cuStreamCreateWithPriority(void** stream, unsigned flags, int) {
  const bool is_failing = fails(__func__);
  if (is_failing) return kUnknown;
  if (flags != 1) refuse("a stream that would wait for the engine's");
  *stream = new Stream;
  ++driver().handles;
  return kSuccess;
}

Status cuStreamQuery(void* stream) {
  const bool is_failing = fails(__func__);
  if (is_failing) stream_of(stream).synchronize();  // After an error, a GPU runs nothing more.
  if (is_failing) return kUnknown;
  return stream_of(stream).is_idle() ? kSuccess : kNotReady;
}

Status cuStreamDestroy_v2(void* stream) {
  delete static_cast<Stream*>(stream);
  --driver().handles;
  return kSuccess;
}

Status cuEventCreate(void** event, unsigned) {
  const bool is_failing = fails(__func__);
  if (is_failing) return kUnknown;
  *event = new Event;
  ++driver().handles;
  return kSuccess;
}

Status cuEventRecord(void* event, void* stream) {
  const bool is_failing = fails(__func__);
  if (is_failing) return kUnknown;
  const auto has_happened = std::make_shared<std::atomic<bool>>(false);
  static_cast<Event*>(event)->has_happened = has_happened;
  stream_of(stream).add([has_happened] { *has_happened = true; });
  return kSuccess;
}

Status cuEventQuery(void* event) {
  const bool is_failing = fails(__func__);
  if (is_failing) return kUnknown;
  return *static_cast<Event*>(event)->has_happened ? kSuccess : kNotReady;
}

Status cuEventDestroy_v2(void* event) {
  delete static_cast<Event*>(event);
  --driver().handles;
  return kSuccess;
}

Status cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = driver().free_bytes;
  *total_bytes = kFreeBytes;
  const bool is_failing = fails(__func__);
  return is_failing ? kUnknown : kSuccess;
}

Status cuMemAlloc_v2(uint64_t* address, size_t size) {
  const bool is_failing = fails(__func__);
  if (is_failing || size > driver().free_bytes) return kOutOfMemory;
  *address = stand_in_adopt(map(size), size);
  driver().allocated_bytes += size;
  return kSuccess;
}

Status cuMemFree_v2(uint64_t address) {
  const uint64_t size = device_memory.remove(address);
  if (!size) refuse("a free of what was not allocated");
  driver().allocated_bytes -= size;
  munmap(reinterpret_cast<void*>(address ^ kDeviceBit), size);
  return kSuccess;
}

Status cuMemHostAlloc(void** host, size_t size, unsigned) {
  const bool is_failing = fails(__func__);
  if (is_failing) return kOutOfMemory;
  *host = map(size);
  const bool is_new = pinned_memory.add(uintptr_t(*host), size);
  if (!is_new) refuse("pinned memory was unmapped");
  return kSuccess;
}

Status cuMemFreeHost(void* host) {
  const uint64_t size = pinned_memory.remove(uintptr_t(host));
  if (!size) refuse("a free of what was not allocated");
  munmap(host, size);
  return kSuccess;
}

// With the delays on, it takes as long as a real driver: about 0.1 s for each GB.
Status cuMemHostRegister_v2(void* host, size_t size, unsigned) {
  using std::chrono::microseconds;
  const bool is_failing = fails(__func__);
  if (is_failing) return kOutOfMemory;
  const Clock::time_point start = Clock::now();
  if (longest_delay_us) std::this_thread::sleep_for(microseconds(size / 10'000));
  const bool is_new = pinned_memory.add(uintptr_t(host), size);
  if (!is_new) return kAlreadyRegistered;
  std::lock_guard lock(driver().mutex);
  auto& counts = driver().counts;
  const uint64_t pause_us = (start - driver().last_pin_end) / microseconds(1);
  uint64_t& shortest = counts.emplace("shortest_pin_pause_us", pause_us).first->second;
  shortest = std::min(shortest, pause_us);
  counts["largest_pin_bytes"] = std::max<uint64_t>(counts["largest_pin_bytes"], size);
  driver().last_pin_end = Clock::now();
  counts["pinning_us"] += (driver().last_pin_end - start) / microseconds(1);
  return kSuccess;
}

Status cuMemHostUnregister(void* host) {
  unsigned char is_resident;
  const int error =
      mincore(reinterpret_cast<void*>(uintptr_t(host) & ~uintptr_t(4095)), 1, &is_resident);
  if (error) refuse("pinned memory was unmapped");
  const uint64_t size = pinned_memory.remove(uintptr_t(host));
  if (!size) refuse("an unpinning of what was not pinned");
  return kSuccess;
}

Status cuMemcpyHtoDAsync_v2(uint64_t to, const void* from, size_t size, void* stream) {
  const bool is_failing = fails(__func__);
  if (is_failing) return kUnknown;
  check_pinned(from, size);
  stream_of(stream).add([=] {
    if (size >= kGatedBytes) driver().to_device_gate.pass();
    check_pinned(from, size);
    std::memcpy(device_bytes(to, size), from, size);
    driver().count("to_device_bytes", size);
  });
  return kSuccess;
}

Status cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t size, void* stream) {
  const bool is_failing = fails(__func__);
  if (is_failing) return kUnknown;
  check_pinned(to, size);
  stream_of(stream).add([=] {
    if (size >= kGatedBytes) driver().to_host_gate.pass();
    check_pinned(to, size);
    std::memcpy(to, device_bytes(from, size), size);
    driver().count("to_host_bytes", size);
  });
  return kSuccess;
}

Status cuModuleLoadData(void** module, const void* ptx) {
  const bool is_failing = fails(__func__);
  if (is_failing) return kUnknown;
  *module = new std::string(static_cast<const char*>(ptx));
  ++driver().handles;
  return kSuccess;
}

Status cuModuleGetFunction(void** function, void* module, const char* name) {
  const std::string entry = std::string(".entry ") + name + "(";
  if (static_cast<std::string*>(module)->find(entry) == std::string::npos) return kInvalidValue;
  *function = module;
  const bool is_failing = fails(__func__);
  return is_failing ? kUnknown : kSuccess;
}

Status cuModuleUnload(void* module) {
  delete static_cast<std::string*>(module);
  --driver().handles;
  return kSuccess;
}

Status cuLaunchKernel(void*, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                      unsigned threads, unsigned threads_y, unsigned threads_z, unsigned,
                      void* stream, void** arguments, void**) {
  const bool is_failing = fails(__func__);
  if (is_failing) return kUnknown;
  const bool is_flat = blocks_y * blocks_z * threads_y * threads_z == 1;
  if (!blocks || !is_flat || !threads || threads % kLanes || threads > 1024) return kInvalidValue;
  const bool is_faulty = driver().should_fail("wrong_bytes");
  stream_of(stream).add([=, launch = *static_cast<kvpool::Launch*>(arguments[0])] {
    driver().kernel_gate.pass();
    run_kernel(launch, blocks, threads);
    if (is_faulty) *static_cast<uint8_t*>(device_bytes(launch.buffer, 1)) ^= 1;
  });
  return kSuccess;
}

uint64_t stand_in_adopt(void* host, uint64_t size) {
  const uint64_t address = uintptr_t(host) | kDeviceBit;
  const bool is_new = device_memory.add(address, size);
  if (!is_new) refuse("device allocations overlap");
  return address;
}

void stand_in_disown(void* host) { device_memory.remove(uintptr_t(host) | kDeviceBit); }
void* stand_in_reach(uint64_t address, uint64_t size) { return device_bytes(address, size); }
void stand_in_set_delay(uint64_t longest_us) { longest_delay_us = longest_us; }
void stand_in_set_free_bytes(uint64_t bytes) { driver().free_bytes = bytes; }

void stand_in_engine_copy(void* to, const void* from, uint64_t size) {
  driver().engine.add([=] { std::memcpy(to, from, size); });
}

void stand_in_engine_synchronize() { driver().engine.synchronize(); }

void stand_in_set_gate(const char* name, int is_open) {
  Driver& all = driver();
  const std::map<std::string, Gate*> gates{{"engine", &all.engine_gate},
                                           {"to_device", &all.to_device_gate},
                                           {"to_host", &all.to_host_gate},
                                           {"kernel", &all.kernel_gate}};
  Gate* gate = gates.at(name);
  gate->set_open(is_open);
  if (gate == &all.engine_gate && !is_open) all.engine.add([gate] { gate->pass(); });
}

void stand_in_fail(const char* name, uint64_t successes, uint64_t failures) {
  std::lock_guard lock(driver().mutex);
  driver().failures[name] = {successes, failures};
}

uint64_t stand_in_count(const char* name) {
  if (!std::strcmp(name, "allocated_bytes")) return driver().allocated_bytes;
  if (!std::strcmp(name, "handles")) return driver().handles;
  if (!std::strcmp(name, "pinned_bytes")) return pinned_memory.bytes();
  std::lock_guard lock(driver().mutex);
  const auto found = driver().counts.find(name);
  return found == driver().counts.end() ? 0 : found->second;
}

void stand_in_reset() {
  for (const char* gate : {"engine", "to_device", "to_host", "kernel"})
    stand_in_set_gate(gate, true);
  longest_delay_us = 2000;
  driver().free_bytes = kFreeBytes;
  std::lock_guard lock(driver().mutex);
  driver().counts.clear();
  driver().failures.clear();
}
}
