// Scenarios that hold one step back at a gate, and check that the steps after it wait.
//
// Their agents have one worker, so that let_it_run() can tell when a wrong step would have begun.
#pragma once

#include "scenario.h"

namespace kvpool::test {

constexpr AgentOptions kOneWorker{.thread_count = 1};

// The engine's stream is held before the forward pass that computes the put's blocks.
inline void check_that_a_put_waits_for_the_engine(Path path, Random& random) {
  name_case(path);
  Agent agent(path, kOneWorker);
  const Shape shape = plain_shape(2, 32 << 10);
  Put put(agent, Tickets(shape, random, 0), random);
  const Bytes computed = random.bytes(shape.cache_bytes);
  ClosedGate engine("engine");
  stand_in_engine_copy(put.cache.bytes.data(), computed.data(), computed.size());
  put.start();
  let_it_run(*put.transfer, "cuEventQuery");
  const bool kernel_waits_for_the_engine = stand_in_count("cuLaunchKernel") == 0;
  const bool nic_waits_for_the_engine = !agent.nic || agent.nic->batch_count == 0;
  CHECK(kernel_waits_for_the_engine);
  CHECK(nic_waits_for_the_engine);
  CHECK(!put.transfer->done());
  engine.open();
  put.check_all_stored();
  CHECK(put.cache.bytes == computed);
}

SCENARIO(a_put_reads_the_cache_only_after_the_engines_work) {
  for (Path path : {Path::kPinned, Path::kUnpinned, Path::kTcp, Path::kNicStaged})
    check_that_a_put_waits_for_the_engine(path, random);
}

SCENARIO(a_nic_reads_the_cache_only_after_the_engines_work) {
  check_that_a_put_waits_for_the_engine(Path::kNic, random);
}

// The engine's stream is held before a forward pass that still reads the blocks' old bytes.
inline void check_that_a_get_waits_for_the_engine(Get& get, uint64_t fetched_bytes) {
  Bytes read_by_engine(get.before.size());
  ClosedGate engine("engine");
  stand_in_engine_copy(read_by_engine.data(), get.cache.bytes.data(), read_by_engine.size());
  get.start();
  wait_until([&] { return stand_in_count("to_device_bytes") >= fetched_bytes; });
  let_it_run(*get.transfer, "cuEventQuery");
  const bool kernel_waits_for_the_engine = stand_in_count("cuLaunchKernel") == 0;
  CHECK(kernel_waits_for_the_engine);
  CHECK(!get.transfer->done());
  engine.open();
  get.transfer->wait();
  CHECK(read_by_engine == get.before);
}

SCENARIO(a_get_fetches_at_once_but_writes_the_cache_only_after_the_engines_work) {
  for (Path path : kPaths) {
    name_case(path);
    Agent agent(path, kOneWorker);
    const Shape shape = plain_shape(2, 32 << 10);
    Get get(agent, Tickets(shape, random, 0), random);
    check_that_a_get_waits_for_the_engine(get, 2 * shape.block_bytes());
    get.check_all(Result::kMoved);
  }
}

SCENARIO(a_miss_is_zeroed_only_after_the_engines_work) {
  Agent agent(Path::kPinned, kOneWorker);
  const Shape shape = plain_shape(1, 32 << 10);
  Get get(agent, Tickets(shape, random, 0), random);
  get.tickets.withhold(0);
  check_that_a_get_waits_for_the_engine(get, 0);
  get.check_all(Result::kNoTicket);
}

SCENARIO(gets_that_wait_for_the_engine_leave_a_device_buffer_for_one_that_need_not) {
  Agent agent(Path::kPinned, kOneWorker);
  const Shape shape = plain_shape(1, 32 << 10);
  Get ready(agent, Tickets(shape, random, 0), random);
  const std::shared_ptr<Pending> earlier_work = agent.device.record_event(nullptr);
  ClosedGate engine("engine");
  std::list<Get> waiting;
  for (uint64_t i = 1; i <= CudaDevice::kBuffersPerDirection; ++i)
    waiting.emplace_back(agent, Tickets(shape, random, i << 20), random).start();
  let_it_run(*waiting.back().transfer, "cuEventQuery");

  ready.transfer = ready.tickets.transfer(false, ready.cache.device_address);
  agent.plane.start(ready.transfer, {{0, agent.link}}, agent.device, earlier_work);
  ready.check_all(Result::kMoved);
  engine.open();
  for (Get& get : waiting) get.check_all(Result::kMoved);
}

SCENARIO(chunks_that_queue_behind_a_held_kernel_keep_their_own_bytes_and_sums) {
  Agent agent(Path::kPinned, kOneWorker);
  const Shape shape = plain_shape(1, 32 << 10);
  ClosedGate kernel("kernel");
  std::list<Put> puts;
  for (uint64_t i = 0; i < 2 * CudaDevice::kBuffersPerDirection; ++i)
    puts.emplace_back(agent, Tickets(shape, random, i << 20), random).start();
  wait_until([] { return stand_in_count("cuLaunchKernel") >= CudaDevice::kBuffersPerDirection; });
  let_it_run(*puts.back().transfer, "cuStreamQuery");
  kernel.open();
  for (Put& put : puts) put.check_all_stored();
}

SCENARIO(a_transfer_is_done_only_after_its_last_copy) {
  const Shape shape = plain_shape(1, 1 << 20);  // Smaller copies pass the gates.
  for (const std::string gate_name : {"to_host", "to_device", "kernel"}) {
    current_case = gate_name;
    Agent agent(Path::kPinned, kOneWorker);
    Put put(agent, Tickets(shape, random, 0), random);
    Get get(agent, Tickets(shape, random, put.tickets.end()), random);
    const bool is_put = gate_name == "to_host";
    ClosedGate gate(gate_name.c_str());
    if (is_put)
      put.start();
    else
      get.start();
    const Transfer& transfer = is_put ? *put.transfer : *get.transfer;
    let_it_run(transfer, "cuStreamQuery");
    const bool done_waits_for_the_gpu = !transfer.done();
    CHECK(done_waits_for_the_gpu);
    gate.open();
    if (is_put)
      put.check_all_stored();
    else
      get.check_all(Result::kMoved);
  }
}

SCENARIO(a_miss_is_done_only_after_its_zeros) {
  Agent agent(Path::kPinned, kOneWorker);
  const Shape shape = plain_shape(1, 32 << 10);
  Get get(agent, Tickets(shape, random, 0), random);
  get.tickets.withhold(0);
  ClosedGate kernel("kernel");
  get.start();
  let_it_run(*get.transfer, "cuStreamQuery");
  const bool done_waits_for_the_gpu = !get.transfer->done();
  CHECK(done_waits_for_the_gpu);
  kernel.open();
  get.check_all(Result::kNoTicket);
}

// Nothing but done() orders the read after the kernel's writes, as ThreadSanitizer verifies.
SCENARIO(a_caller_that_polls_done_may_read_the_cache) {
  Agent agent(Path::kPinned, kOneWorker);
  const Shape shape = plain_shape(1, 32 << 10);
  Get get(agent, Tickets(shape, random, 0), random);
  ClosedGate kernel("kernel");
  get.start();
  kernel.open();
  wait_until([&] { return get.transfer->done(); });
  CHECK(get.cache.bytes != get.before);
  get.check_all(Result::kMoved);
}

// The first get's checksums are still in the staging buffer when the second arrives.
SCENARIO(a_get_keeps_its_staging_range_until_it_is_verified) {
  for (Path path : {Path::kTcp, Path::kNic}) {
    name_case(path);
    Agent agent(path, kOneWorker);
    const Shape shape = plain_shape(1, 32 << 10);
    ClosedGate engine("engine");
    std::list<Get> gets;
    for (uint64_t count = 1; count <= 2; ++count) {
      gets.emplace_back(agent, Tickets(shape, random, count << 20), random).start();
      wait_until([&] { return stand_in_count("to_device_bytes") >= count * shape.block_bytes(); });
    }
    engine.open();
    for (Get& get : gets) get.check_all(Result::kMoved);
  }
}

SCENARIO(a_nics_late_write_reaches_neither_the_cache_nor_the_next_get) {
  Agent agent(Path::kNic, kOneWorker);
  const Shape shape = plain_shape(1, 32 << 10);
  Get abandoned(agent, Tickets(shape, random, 0), random);
  Get next(agent, Tickets(shape, random, 1 << 20), random);
  agent.nic->set_frozen(true);
  abandoned.start();
  wait_until([&] { return agent.nic->batch_count == 1; });
  agent.cancel(*abandoned.transfer);
  abandoned.check_all(Result::kFailed);
  const bool was_busy = agent.nic->is_busy();
  CHECK(was_busy);

  agent.nic->set_frozen(false);
  ClosedGate engine("engine");
  next.start();
  wait_until([&] { return stand_in_count("to_device_bytes") >= shape.block_bytes(); });
  agent.nic->run_late();
  engine.open();
  next.check_all(Result::kMoved);
  abandoned.check_all(Result::kFailed);
  const bool is_still_busy = agent.nic->is_busy();
  CHECK(!is_still_busy);
}

SCENARIO(a_put_whose_download_is_held_does_not_delay_a_get) {
  Agent agent(Path::kPinned, kOneWorker);
  const Shape shape = plain_shape(1, 1 << 20);
  Get get(agent, Tickets(shape, random, 0), random);
  ClosedGate to_host("to_host");
  std::list<Put> puts;
  for (uint64_t i = 1; i <= CudaDevice::kBuffersPerDirection; ++i)
    puts.emplace_back(agent, Tickets(shape, random, i << 21), random).start();
  wait_until([] { return stand_in_count("cuLaunchKernel") == CudaDevice::kBuffersPerDirection; });
  get.start();
  get.check_all(Result::kMoved);
  to_host.open();
  for (Put& put : puts) put.check_all_stored();
}

}  // namespace kvpool::test
