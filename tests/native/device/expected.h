// A put or a get together with the bytes that it must leave, which the host's own path gives.
#pragma once

#include "agent.h"

namespace kvpool::test {

// The tickets' range of the segment, once the CPU has put a cache's blocks over `bytes`.
inline Bytes put_by_host(const Tickets& tickets, const Bytes& cache, Bytes bytes) {
  DataPlane plane(1, std::chrono::hours(1));
  const std::shared_ptr<Link> link = plane.add_link("reference", 0);
  uint8_t* const segment = pointer(uintptr_t(bytes.data()) - tickets.range.offset);
  link->open(std::make_shared<MemoryTransport>(
      plane.resources(), std::make_shared<HostMemory>(segment, tickets.end())));
  const std::shared_ptr<Transfer> transfer = tickets.transfer(true, uintptr_t(cache.data()));
  plane.start(transfer, {{0, link}});
  transfer->wait();
  CHECK(all_are(*transfer, Result::kMoved));
  return bytes;
}

// The base class of Put and Get: a transfer with its own cache and range of the segment, which both
// start as random bytes.
class CheckedTransfer {
 public:
  Tickets tickets;
  Cache cache;
  std::shared_ptr<Transfer> transfer;

 protected:
  CheckedTransfer(Agent& agent, Tickets tickets, Random& random)
      : tickets(std::move(tickets)),
        cache(this->tickets.shape, random),
        agent_(agent),
        stored_(agent.segment->address + this->tickets.range.offset, this->tickets.range.size) {
    CHECK(this->tickets.end() <= agent.segment->size);
    if (agent.path == Path::kNic)
      agent.nic->register_memory({cache.device_address, cache.bytes.size()});
  }

  ~CheckedTransfer() {
    if (agent_.nic) agent_.nic->unregister_memory(cache.device_address);
  }

  Agent& agent_;
  const std::span<uint8_t> stored_;
};

// A put of every block of a cache.
class Put : public CheckedTransfer {
 public:
  Put(Agent& agent, Tickets tickets, Random& random)
      : CheckedTransfer(agent, std::move(tickets), random), before_(random.bytes(stored_.size())) {
    std::memcpy(stored_.data(), before_.data(), stored_.size());
  }

  void start() { transfer = agent_.start(tickets.transfer(true, cache.device_address)); }

  // Waits, then checks the blocks, their checksums and the gaps between them.
  void check_all_stored() {
    transfer->wait();
    CHECK(all_are(*transfer, Result::kMoved));
    const Bytes expected = put_by_host(tickets, cache.bytes, before_);
    const bool segment_is_as_the_host_path_leaves_it =
        !std::memcmp(stored_.data(), expected.data(), expected.size());
    CHECK(segment_is_as_the_host_path_leaves_it);
  }

  // Waits, then checks the blocks that it says it stored. A node may still be writing the others.
  void check_reported_results() {
    transfer->wait();
    const Bytes expected = put_by_host(tickets, cache.bytes, before_);
    const std::vector<Result> results = transfer->results();
    for (size_t row = 0; row < results.size(); ++row) {
      if (results[row] != Result::kMoved) continue;
      transfer->for_each_range(row, 0, transfer->layout(row).stored_bytes(),
                               [&](uint64_t at, uint64_t size) {
                                 const uint64_t offset = at - tickets.range.offset;
                                 CHECK(!std::memcmp(&stored_[offset], &expected[offset], size));
                               });
    }
  }

 private:
  const Bytes before_;
};

// A get of every block of a cache, which the host's path has stored.
class Get : public CheckedTransfer {
 public:
  Get(Agent& agent, Tickets tickets, Random& random)
      : CheckedTransfer(agent, std::move(tickets), random),
        before(cache.bytes),
        source_(random.bytes(before.size())) {
    const Bytes stored = put_by_host(this->tickets, source_, random.bytes(stored_.size()));
    std::memcpy(stored_.data(), stored.data(), stored_.size());
  }

  const Bytes before;

  void start() { transfer = agent_.start(tickets.transfer(false, cache.device_address)); }

  // Waits, then checks that each block is exact or zeros, as its result says, and that the bytes
  // between the blocks are untouched.
  void check_reported_results() {
    transfer->wait();
    Bytes expected = before;
    const std::vector<Result> results = transfer->results();
    for (size_t row = 0; row < results.size(); ++row)
      if (results[row] == Result::kMoved)
        tickets.shape.copy_block(expected, source_, row);
      else
        tickets.shape.zero_block(expected, row);
    const bool cache_holds_hits_and_zeros = cache.bytes == expected;
    CHECK(cache_holds_hits_and_zeros);
  }

  void check_all(Result wanted) {
    check_reported_results();
    const bool every_block_has_the_wanted_result = all_are(*transfer, wanted);
    CHECK(every_block_has_the_wanted_result);
  }

 private:
  const Bytes source_;
};

}  // namespace kvpool::test
