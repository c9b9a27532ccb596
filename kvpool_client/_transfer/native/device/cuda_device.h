// An NVIDIA GPU, driven through CUDA's driver API.
//
// A chunk passes through a device buffer, which has a stream of its own. The kernel moves tiles
// between the cache and that buffer, and DMA moves the buffer's bytes over the bus. Each direction
// has its own buffers, so puts and gets use the bus at the same time.
#pragma once

#include "buffer_pool.h"
#include "device.h"
#include "pinner.h"

namespace kvpool {

// A CUDA event, which tracks the work that was on a stream when this object was made.
class CudaEvent : public Pending {
 public:
  CudaEvent(std::shared_ptr<cuda::Context> cuda, cuda::Handle stream) : cuda_(std::move(cuda)) {
    const cuda::Context::Scope scope(*cuda_);
    status_ = cuda_->cuEventCreate(&event_, cuda::kEventDisableTiming);
    if (status_ == cuda::kSuccess) status_ = cuda_->cuEventRecord(event_, stream);
  }

  ~CudaEvent() override {
    const cuda::Context::Scope scope(*cuda_);
    if (event_) cuda_->cuEventDestroy_v2(event_);
  }

  WorkState poll() override {
    if (status_ != cuda::kSuccess) return WorkState::kFailed;
    const cuda::Context::Scope scope(*cuda_);
    return cuda::state_of(cuda_->cuEventQuery(event_));
  }

 private:
  const std::shared_ptr<cuda::Context> cuda_;
  cuda::Handle event_ = nullptr;
  cuda::Status status_;
};

// The native path to one NVIDIA GPU: its kernel, and its device buffers.
class CudaDevice : public Device {
 public:
  // Three buffers keep the bus busy while the kernel waits its turn behind one of the engine's.
  static constexpr size_t kBuffersPerDirection = 3;
  static constexpr size_t kBufferCount = 2 * kBuffersPerDirection;
  static constexpr uint64_t kBufferBytes = 16 << 20;
  // The size of each device buffer's bounce buffer: pinned memory for copies of host memory that is
  // not pinned itself.
  static constexpr uint64_t kBounceBytes = 4 << 20;
  static constexpr uint64_t kTableBytes = kMaxTiles * (sizeof(Tile) + sizeof(TileSums));
  static constexpr uint64_t kDeviceBytes = kBufferCount * (kBufferBytes + kTableBytes);

  // Takes all the memory that it will ever need. Throws std::runtime_error if it cannot start.
  CudaDevice(std::shared_ptr<cuda::Context> cuda, const std::string& ptx, WorkerPool& workers,
             Pinner& pinner, ProblemLog& problems)
      : Device(workers), cuda_(std::move(cuda)), pinner_(pinner), problems_(problems) {
    try {
      allocate(ptx);
    } catch (...) {
      release();
      throw;
    }
  }

  ~CudaDevice() override { release(); }

  // Gives back what it took from the driver. No transfer may be using it.
  void release() {
    const cuda::Context::Scope scope(*cuda_);
    for (const DeviceBuffer& buffer : buffers_) cuda_->cuStreamDestroy_v2(buffer.stream);
    if (device_memory_) cuda_->cuMemFree_v2(device_memory_);
    if (host_memory_) cuda_->cuMemFreeHost(host_memory_);
    if (module_) cuda_->cuModuleUnload(module_);
    buffers_.clear();
    device_memory_ = 0;
    host_memory_ = nullptr;
    module_ = nullptr;
  }

  std::shared_ptr<Pending> record_event(cuda::Handle stream) const {
    return std::make_shared<CudaEvent>(cuda_, stream);
  }

  uint64_t chunk_bytes(bool is_pinned) const override {
    return is_pinned ? kBufferBytes : kBounceBytes;
  }

  void pin(const std::shared_ptr<HostMemory>& memory) override { pinner_.add(memory); }

 private:
  // A device buffer, with its stream, its tables of tiles and sums, and their copies on the host.
  struct DeviceBuffer {
    cuda::Handle stream;
    // Device memory.
    cuda::Address data, tiles, sums;
    // Pinned host memory.
    uint8_t* bounce;
    Tile* host_tiles;
    TileSums* host_sums;
  };

  Async<bool> move_chunk(const Chunk& chunk, uint64_t& staged_bytes) override {
    const bool is_put = chunk.mode == Mode::kGather;
    BufferPool::Checkout checkout(is_put ? put_buffers_ : get_buffers_);
    co_await checkout.acquire(*chunk.transfer);
    const size_t first_of_direction = is_put ? kBuffersPerDirection : 0;
    const DeviceBuffer& buffer = buffers_.at(first_of_direction + checkout.number());
    const bool is_bounced = chunk.bytes && !chunk.is_pinned;

    std::ranges::copy(chunk.tiles, buffer.host_tiles);
    if (is_bounced && !is_put) copy_from_ranges(buffer.bounce, *chunk.host, chunk.ranges);
    bool succeeded = enqueue([&] { upload(buffer, chunk); });
    if (succeeded) succeeded = co_await wait_for_queued_work(*chunk.transfer);
    if (succeeded) succeeded = enqueue([&] { launch_and_download(buffer, chunk); });
    // Even after a failure, since the calls before it are still on the stream.
    const bool has_drained = co_await drain(buffer);
    if (!succeeded || !has_drained) co_return false;

    std::copy_n(buffer.host_sums, chunk.sums.size(), chunk.sums.begin());
    if (is_bounced && is_put) copy_to_ranges(*chunk.host, chunk.ranges, buffer.bounce);
    if (is_bounced) staged_bytes += chunk.bytes;
    co_return true;
  }

  // Makes driver calls in the GPU's context. If one fails, it reports that and returns false.
  template <class Calls>
  bool enqueue(Calls calls) {
    try {
      const cuda::Context::Scope scope(*cuda_);
      calls();
      return true;
    } catch (const std::exception& error) {
      report(error.what());
      return false;
    }
  }

  // Waits until a buffer's stream is empty, and returns whether its work succeeded.
  Async<bool> drain(const DeviceBuffer& buffer) {
    return poll_until_done(workers_, [this, &buffer] {
      const cuda::Context::Scope scope(*cuda_);
      const cuda::Status status = cuda_->cuStreamQuery(buffer.stream);
      if (cuda::state_of(status) == WorkState::kFailed)
        report(cuda_->describe(status, "cuStreamQuery"));
      return cuda::state_of(status);
    });
  }

  void upload(const DeviceBuffer& buffer, const Chunk& chunk) {
    to_device(buffer, buffer.tiles, buffer.host_tiles, chunk.tiles.size_bytes());
    if (chunk.mode != Mode::kScatter) return;
    for_each_copy(buffer, chunk, [&](cuda::Address device, uint8_t* host, uint64_t size) {
      to_device(buffer, device, host, size);
    });
  }

  void launch_and_download(const DeviceBuffer& buffer, const Chunk& chunk) {
    Launch launch{buffer.tiles, buffer.sums, buffer.data, u32(chunk.tiles.size()), chunk.mode};
    void* arguments[] = {&launch};
    const u32 blocks = (launch.tile_count + kWarpsPerBlock - 1) / kWarpsPerBlock;
    cuda_->check(cuda_->cuLaunchKernel(kernel_, blocks, 1, 1, kWarpsPerBlock * kWarpSize, 1, 1, 0,
                                       buffer.stream, arguments, nullptr),
                 "cuLaunchKernel");
    to_host(buffer, buffer.host_sums, buffer.sums, chunk.sums.size_bytes());
    if (chunk.mode != Mode::kGather) return;
    for_each_copy(buffer, chunk, [&](cuda::Address device, uint8_t* host, uint64_t size) {
      to_host(buffer, host, device, size);
    });
  }

  // Calls visit(device, host, size) for each DMA between a device buffer and the host.
  template <class Visit>
  static void for_each_copy(const DeviceBuffer& buffer, const Chunk& chunk, Visit visit) {
    if (!chunk.bytes) return;
    if (!chunk.is_pinned) return visit(buffer.data, buffer.bounce, chunk.bytes);
    cuda::Address device = buffer.data;
    for (Extent range : chunk.ranges)
      for (uint64_t at = range.offset, end = at + range.size; at < end;) {
        const uint64_t size = std::min(end - at, Pinner::kStepBytes - at % Pinner::kStepBytes);
        visit(device, chunk.host->address + at, size);
        device += size;
        at += size;
      }
  }

  void to_device(const DeviceBuffer& buffer, cuda::Address to, const void* from, uint64_t size) {
    cuda_->check(cuda_->cuMemcpyHtoDAsync_v2(to, from, size, buffer.stream), "cuMemcpyHtoDAsync");
  }

  void to_host(const DeviceBuffer& buffer, void* to, cuda::Address from, uint64_t size) {
    cuda_->check(cuda_->cuMemcpyDtoHAsync_v2(to, from, size, buffer.stream), "cuMemcpyDtoHAsync");
  }

  void report(const std::string& cause) { problems_.add("a transfer failed on the GPU: " + cause); }

  void allocate(const std::string& ptx) {
    const cuda::Context& cuda = *cuda_;
    const cuda::Context::Scope scope(cuda);
    cuda.check(cuda.cuModuleLoadData(&module_, ptx.c_str()), "cuModuleLoadData");
    cuda.check(cuda.cuModuleGetFunction(&kernel_, module_, "kvpool_move_tiles"),
               "cuModuleGetFunction");
    cuda.check(cuda.cuMemAlloc_v2(&device_memory_, kDeviceBytes), "cuMemAlloc");
    cuda.check(cuda.cuMemHostAlloc(&host_memory_, kBufferCount * (kBounceBytes + kTableBytes), 0),
               "cuMemHostAlloc");
    // The kernel is short, and the bus is idle until it has run, so it goes ahead of the engine's.
    int lowest = 0, highest = 0;
    cuda.check(cuda.cuCtxGetStreamPriorityRange(&lowest, &highest), "cuCtxGetStreamPriorityRange");
    for (size_t number = 0; number < kBufferCount; ++number) {
      DeviceBuffer buffer{};
      cuda.check(cuda.cuStreamCreateWithPriority(&buffer.stream, cuda::kStreamNonBlocking, highest),
                 "cuStreamCreateWithPriority");
      buffer.data = device_memory_ + number * (kBufferBytes + kTableBytes);
      buffer.tiles = buffer.data + kBufferBytes;
      buffer.sums = buffer.tiles + kMaxTiles * sizeof(Tile);
      buffer.bounce = static_cast<uint8_t*>(host_memory_) + number * (kBounceBytes + kTableBytes);
      buffer.host_tiles = reinterpret_cast<Tile*>(buffer.bounce + kBounceBytes);
      buffer.host_sums = reinterpret_cast<TileSums*>(buffer.host_tiles + kMaxTiles);
      buffers_.push_back(buffer);
    }
  }

  const std::shared_ptr<cuda::Context> cuda_;
  Pinner& pinner_;
  ProblemLog& problems_;
  cuda::Handle module_ = nullptr;
  cuda::Handle kernel_ = nullptr;
  cuda::Address device_memory_ = 0;
  void* host_memory_ = nullptr;
  std::vector<DeviceBuffer> buffers_;
  BufferPool get_buffers_{workers_, kBuffersPerDirection};
  BufferPool put_buffers_{workers_, kBuffersPerDirection};
};

}  // namespace kvpool
