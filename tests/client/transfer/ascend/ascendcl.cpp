// The stand-in for libascendcl.so: NPUs, each thread's context, and where memory came from.
// "Device" memory is ordinary memory that a test has declared to be so.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <vector>

#include "stand_in.h"

namespace stand_in {
namespace {

constexpr int kNpus = 8;
constexpr int kInvalidParameter = 107000;
constexpr int kNoContext = 107002;
constexpr uint64_t kHostPageBytes = 4096;

char contexts[kNpus];  // A context is the address of its NPU's element.
thread_local int thread_npu = -1;
thread_local std::string last_error;

std::mutex mutex;
// Never destroyed, since Mooncake may call in while the process exits.
std::vector<Allocation>& allocations = *new std::vector<Allocation>;

uint64_t number(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

void add(const Allocation& allocation) {
  std::lock_guard lock(mutex);
  allocations.push_back(allocation);
}

// Forgets the allocation whose bytes start at `backing`, and unmaps its addresses.
int release(Origin origin, const void* backing) {
  if (thread_npu < 0) return refuse("no device is set");
  std::lock_guard lock(mutex);
  for (auto it = allocations.begin(); it != allocations.end(); ++it) {
    if (it->origin != origin || it->backing != number(backing)) continue;
    munmap(reinterpret_cast<void*>(it->address), it->size);
    allocations.erase(it);
    return 0;
  }
  return refuse("freed memory is unknown");
}

}  // namespace

int current_npu() { return thread_npu; }

std::optional<Allocation> find_allocation(uint64_t address, uint64_t size) {
  std::lock_guard lock(mutex);
  for (const Allocation& allocation : allocations) {
    const uint64_t page = allocation.origin == Origin::kDevice ? kNpuPageBytes : 1;
    const uint64_t start = allocation.address / page * page;
    const uint64_t end = (allocation.address + allocation.size + page - 1) / page * page;
    if (contains(start, end - start, address, size)) return allocation;
  }
  return std::nullopt;
}

void log(const std::string& line) {
  const char* path = std::getenv("CANN_STAND_IN_LOG");
  if (path == nullptr) return;
  const std::string text = std::to_string(getpid()) + " " + line + "\n";
  const int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  const ssize_t written = write(fd, text.data(), text.size());
  if (written != static_cast<ssize_t>(text.size())) std::abort();
  close(fd);
}

int refuse(const std::string& rule) {
  last_error = rule;
  log("refused " + rule);
  return kInvalidParameter;
}

extern "C" {

// For tests. CANN has no such function.
void standInDeclareDeviceMemory(uint64_t address, uint64_t size, int npu) {
  add({Origin::kDevice, npu, address, size, address});
}

const char* aclGetRecentErrMsg() { return last_error.c_str(); }

int aclrtGetDeviceCount(uint32_t* count) {
  *count = kNpus;
  return 0;
}

int aclrtGetPhyDevIdByLogicDevId(int32_t logical, int32_t* physical) {
  *physical = logical;
  return 0;
}

int aclrtSetDevice(int32_t npu) {
  if (npu < 0 || npu >= kNpus) return refuse("there is no such device");
  thread_npu = npu;
  return 0;
}

// Asking is allowed on any thread, so these two fail without breaking a rule.
int aclrtGetDevice(int32_t* npu) {
  if (thread_npu < 0) return kNoContext;
  *npu = thread_npu;
  return 0;
}

int aclrtGetCurrentContext(void** context) {
  if (thread_npu < 0) return kNoContext;
  *context = &contexts[thread_npu];
  return 0;
}

int aclrtSetCurrentContext(void* context) {
  const uint64_t npu = number(context) - number(contexts);
  if (npu >= kNpus) return refuse("there is no such context");
  thread_npu = static_cast<int>(npu);
  return 0;
}

int aclrtCreateStreamWithConfig(void** stream, uint32_t, uint32_t) {
  if (thread_npu < 0) return refuse("no device is set");
  *stream = &contexts[thread_npu];
  return 0;
}

int aclrtDestroyStream(void* stream) {
  if (thread_npu < 0) return refuse("no device is set");
  return stream == &contexts[thread_npu] ? 0 : refuse("the context is another NPU's");
}

int aclrtMallocHost(void** pointer, size_t size) {
  if (thread_npu < 0) return refuse("no device is set");
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return refuse("there is not that much host memory");
  add({Origin::kMallocHost, thread_npu, number(pages), size, number(pages)});
  *pointer = pages;
  return 0;
}

int aclrtFreeHost(void* pointer) { return release(Origin::kMallocHost, pointer); }

// The memory gets a second address, which only an NPU can use.
int aclrtHostRegister(void* pointer, uint64_t size, int, void** mapped) {
  if (thread_npu < 0) return refuse("no device is set");
  if (number(pointer) % kHostPageBytes != 0) return refuse("mapped host memory is not aligned");
  void* pages = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return refuse("there are not that many addresses");
  add({Origin::kMappedHost, thread_npu, number(pages), size, number(pointer)});
  *mapped = pages;
  return 0;
}

int aclrtHostUnregister(void* pointer) { return release(Origin::kMappedHost, pointer); }

// The first fields of CANN's aclrtPtrAttributes.
struct PointerAttributes {
  uint32_t npu;
  enum { kHost, kDevice, kUnregistered } type;
};

int aclrtPointerGetAttributes(const void* pointer, PointerAttributes* attributes) {
  if (thread_npu < 0) return refuse("no device is set");
  const auto allocation = find_allocation(number(pointer), 1);
  if (!allocation) {
    *attributes = {0, PointerAttributes::kUnregistered};
  } else if (allocation->origin == Origin::kMallocHost) {
    *attributes = {0, PointerAttributes::kHost};
  } else {
    *attributes = {static_cast<uint32_t>(allocation->npu), PointerAttributes::kDevice};
  }
  return 0;
}

// The wheel links to these too, for features that kvpool does not use.
#define UNUSED_BY_KVPOOL(name) \
  int name() { return refuse("the stand-in has no " #name); }

UNUSED_BY_KVPOOL(aclrtFreePhysical)
UNUSED_BY_KVPOOL(aclrtGetLogicDevIdByUserDevId)
UNUSED_BY_KVPOOL(aclrtIpcMemClose)
UNUSED_BY_KVPOOL(aclrtIpcMemGetExportKey)
UNUSED_BY_KVPOOL(aclrtIpcMemImportByKey)
UNUSED_BY_KVPOOL(aclrtMallocPhysical)
UNUSED_BY_KVPOOL(aclrtMapMem)
UNUSED_BY_KVPOOL(aclrtMemExportToShareableHandleV2)
UNUSED_BY_KVPOOL(aclrtMemGetAllocationGranularity)
UNUSED_BY_KVPOOL(aclrtMemImportFromShareableHandleV2)
UNUSED_BY_KVPOOL(aclrtMemSetAccess)
UNUSED_BY_KVPOOL(aclrtMemcpy)
UNUSED_BY_KVPOOL(aclrtMemcpyAsync)
UNUSED_BY_KVPOOL(aclrtMemcpyBatch)
UNUSED_BY_KVPOOL(aclrtReleaseMemAddress)
UNUSED_BY_KVPOOL(aclrtReserveMemAddress)
UNUSED_BY_KVPOOL(aclrtStreamAbort)
UNUSED_BY_KVPOOL(aclrtSynchronizeStreamWithTimeout)
UNUSED_BY_KVPOOL(aclrtUnmapMem)

const char* aclrtGetSocName() { return "Ascend910B3"; }

}  // extern "C"
}  // namespace stand_in
