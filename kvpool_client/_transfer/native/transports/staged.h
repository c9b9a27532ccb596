// Moves tasks by way of a staging buffer.
//
// A task's range of the buffer begins with its staged bytes. Its checksums follow the
// point where all of its bytes would end, so a task that is staged whole looks as it does on a
// socket.
#pragma once

#include "../blocks/receiver.h"
#include "transport.h"

namespace kvpool {

// For a put from host memory: takes the checksums, and gathers what is not in `registered`.
inline void stage_from_host(Task task, uint8_t* staging, const Regions& registered) {
  uint8_t* next_checksum = staging + payload_bytes(task.slices);
  for_each_part(task.slices, [&](size_t row, size_t part) {
    Checksum checksum = task.transfer.new_checksum(row, part);
    task.transfer.for_each_stripe(row, part, [&](const Stripe& stripe) {
      if (registered.find(stripe)) return checksum.add(pointer(stripe.address), stripe.bytes());
      for (uint64_t i = 0; i < stripe.piece_count; ++i) {
        checksum.copy(staging, pointer(stripe.address + i * stripe.piece_stride),
                      stripe.piece_bytes);
        staging += stripe.piece_bytes;
      }
    });
    const uint64_t value = checksum.value();
    std::memcpy(next_checksum, &value, kChecksumBytes);
    next_checksum += kChecksumBytes;
  });
  publish_copies();
}

// For a get into host memory: scatters and verifies in one pass.
inline void unstage_to_host(Task task, const uint8_t* staging) {
  Receiver receiver(task);
  receiver.receive(staging, total_bytes(task.slices));
  receiver.verify();
}

// The bytes of a task's parts that lie outside `registered`, and so must be staged.
inline uint64_t staged_bytes(Task task, const Regions& registered) {
  uint64_t total = 0;
  for_each_part(task.slices, [&](size_t row, size_t part) {
    task.transfer.for_each_stripe(row, part, [&](const Stripe& stripe) {
      if (!registered.find(stripe)) total += stripe.bytes();
    });
  });
  return total;
}

// The base class of the transports that pass some or all of their tasks through a staging buffer.
class StagingTransport : public Transport {
 protected:
  // Moves a task between the node and its range of a staging buffer, which `checkout` holds.
  virtual Async<> send_or_receive(Task task, uint8_t* staging, StagingBuffer::Checkout& checkout,
                                  const Regions& registered, const WaitLimits& limits) = 0;

  // Moves a task through `buffer`, in as many rounds as its share of the buffer needs. A put leaves
  // the stripes that lie in `registered` where they are, for send_or_receive() to send.
  Async<> move_staged(Task whole, StagingBuffer& buffer, const Regions& registered,
                      const WaitLimits& limits) {
    for (Slices rest = whole.slices; !rest.empty();) {
      StagingBuffer::Checkout checkout(buffer, limits);
      std::shared_ptr<HostMemory> memory = buffer.memory;
      Extent range{0, rest[0].bytes};
      if (buffer.can_hold(range.size)) {
        co_await checkout.acquire(range.size, total_bytes(rest));
        range = checkout.range();
      } else {
        memory = memory_for_large_part(buffer, range.size);
      }
      const Task task{whole.transfer, take(rest, range.size)};
      uint8_t* const bytes = memory->address + range.offset;
      if (task.transfer.is_put) co_await stage(task, memory, range.offset, registered);
      co_await send_or_receive(task, bytes, checkout, registered, limits);
      if (!task.transfer.is_put) co_await unstage(task, memory, range.offset);
    }
  }

  // Returns memory in which to stage a part that is larger than the whole buffer.
  virtual std::shared_ptr<HostMemory> memory_for_large_part(const StagingBuffer&, uint64_t bytes) {
    std::shared_ptr<HostMemory> memory = HostMemory::map(-1, bytes);
    memory->is_pinning = true;  // It is used once, so pinning it would gain nothing.
    return memory;
  }

 private:
  // For a put: copies a task into the staging buffer, and adds its checksums.
  static Async<> stage(Task task, const std::shared_ptr<HostMemory>& memory, uint64_t offset,
                       const Regions& registered) {
    uint8_t* const staging = memory->address + offset;
    uint64_t bytes = staged_bytes(task, registered);
    if (task.transfer.device) {
      const DeviceCopy copy = co_await copy_on_device(task, memory, offset, bytes, registered);
      std::memcpy(staging + payload_bytes(task.slices), copy.checksums.data(),
                  kChecksumBytes * copy.checksums.size());
      bytes = std::max(bytes, copy.staged_bytes);
    } else {
      stage_from_host(task, staging, registered);
    }
    task.transfer.count_staged(task.slices, bytes);
  }

  // For a get: copies a task out of the staging buffer, and verifies its checksums.
  static Async<> unstage(Task task, const std::shared_ptr<HostMemory>& memory, uint64_t offset) {
    const uint8_t* const staging = memory->address + offset;
    const uint64_t bytes = payload_bytes(task.slices);
    if (task.transfer.device) {
      const DeviceCopy copy = co_await copy_on_device(task, memory, offset, bytes, kNoRegions);
      task.transfer.verify(task.slices, copy.checksums, staging + bytes);
    } else {
      unstage_to_host(task, staging);
    }
    task.transfer.count_staged(task.slices, bytes);
  }

  static Async<DeviceCopy> copy_on_device(Task task, const std::shared_ptr<HostMemory>& memory,
                                          uint64_t offset, uint64_t bytes,
                                          const Regions& registered) {
    return task.transfer.device->copy(task, memory, {{offset, bytes}}, registered);
  }
};

}  // namespace kvpool
