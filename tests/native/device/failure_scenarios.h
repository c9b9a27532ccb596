// Scenarios in which the driver, a node or a NIC fails.
#pragma once

#include "scenario.h"

namespace kvpool::test {

// Fails the first call of a driver function in a transfer, then the second, and so on until the
// transfer makes no more. That last transfer shows that the failures have left nothing behind.
template <class Kind>
void fail_each_call(Agent& agent, const char* function, Random& random) {
  const Shape shape = plain_shape(2, 8 << 10);
  for (uint64_t successes = 0;; ++successes) {
    name_case(agent.path, function + std::string(" after ") + std::to_string(successes));
    Kind attempt(agent, Tickets(shape, random, 0), random);
    const uint64_t calls_before = stand_in_count(function);
    stand_in_fail(function, successes, 1);
    attempt.start();
    attempt.check_reported_results();
    const bool has_failed = stand_in_count(function) - calls_before > successes;
    CHECK(all_are(*attempt.transfer, has_failed ? Result::kFailed : Result::kMoved));
    if (has_failed)
      agent.check_logged("failed on the GPU");
    else
      agent.check_nothing_logged();
    CHECK(has_failed || successes > 0);
    // How often a stream is polled is a matter of chance, so only its first poll is failed.
    if (!has_failed || !std::strcmp(function, "cuStreamQuery")) break;
  }
  stand_in_fail(function, 0, 0);
}

SCENARIO(a_failed_driver_call_fails_its_transfer_and_a_get_leaves_zeros) {
  for (Path path : {Path::kPinned, Path::kUnpinned, Path::kTcp, Path::kNic}) {
    Agent agent(path);
    for (const char* function :
         {"cuStreamQuery", "cuMemcpyHtoDAsync_v2", "cuLaunchKernel", "cuMemcpyDtoHAsync_v2"}) {
      fail_each_call<Put>(agent, function, random);
      fail_each_call<Get>(agent, function, random);
    }
  }
}

// Without the event, the engine may still be using the blocks, so not even zeros may be written.
SCENARIO(a_failed_event_fails_the_transfer_and_leaves_the_cache_alone) {
  for (Path path : {Path::kPinned, Path::kTcp, Path::kNic})
    for (const char* function : {"cuEventCreate", "cuEventRecord", "cuEventQuery"}) {
      name_case(path, function);
      Agent agent(path);
      const Shape shape = plain_shape(2, 8 << 10);
      Put put(agent, Tickets(shape, random, 0), random);
      Get get(agent, Tickets(shape, random, put.tickets.end()), random);
      stand_in_fail(function, 0, kAlways);
      put.start();
      get.start();
      put.transfer->wait();
      get.transfer->wait();
      CHECK(all_are(*put.transfer, Result::kFailed) && all_are(*get.transfer, Result::kFailed));
      CHECK(get.cache.bytes == get.before && stand_in_count("cuLaunchKernel") == 0);
      agent.check_logged("the device's earlier work");
    }
}

SCENARIO(a_gpu_that_runs_nothing_fails_a_get_and_says_that_it_is_not_zeroed) {
  Agent agent(Path::kPinned);
  const Shape shape = plain_shape(2, 8 << 10);
  Get get(agent, Tickets(shape, random, 0), random);
  stand_in_fail("cuLaunchKernel", 0, kAlways);
  get.start();
  get.transfer->wait();
  CHECK(all_are(*get.transfer, Result::kFailed));
  agent.check_logged("could not zero");
}

SCENARIO(a_device_that_cannot_start_names_the_call_and_keeps_nothing) {
  for (const std::string function :
       {"cuInit", "cuDevicePrimaryCtxRetain", "cuModuleLoadData", "cuModuleGetFunction",
        "cuMemAlloc_v2", "cuMemHostAlloc", "cuStreamCreateWithPriority"}) {
    current_case = function;
    const LeakCheck leak_check;
    DataPlane plane(1, std::chrono::hours(1));
    stand_in_fail(function.c_str(), function == "cuStreamCreateWithPriority" ? 3 : 0, 1);
    std::string message;
    try {
      plane.add_cuda_device(driver_path, 0, ptx);
    } catch (const std::runtime_error& error) {
      message = error.what();
    }
    CHECK(message.starts_with(function.substr(0, function.find("_v2")) + " gave CUDA_ERROR_"));
    CHECK(stand_in_count("allocated_bytes") == 0 && stand_in_count("pinned_bytes") == 0);
  }
}

SCENARIO(a_frozen_node_fails_its_transfers_at_the_timeout) {
  for (Path path : {Path::kTcp, Path::kNic}) {
    name_case(path);
    Agent agent(path, {.timeout = std::chrono::milliseconds(200)});
    const Shape shape = plain_shape(2, 32 << 10);
    Put put(agent, Tickets(shape, random, 0), random);
    Get get(agent, Tickets(shape, random, put.tickets.end()), random);
    if (agent.nic)
      agent.nic->set_frozen(true);
    else
      agent.node.freeze();
    put.start();
    get.start();
    get.check_all(Result::kFailed);
    put.transfer->wait();
    CHECK(all_are(*put.transfer, Result::kFailed));
    CHECK(agent.link->is_closed());
    agent.check_logged("did not answer in time");

    if (agent.nic)
      agent.nic->run_late();
    else
      agent.node.thaw();
    get.check_all(Result::kFailed);
  }
}

SCENARIO(a_frozen_node_delays_no_other_node_and_no_cancel) {
  Agent agent(Path::kTcp, {.thread_count = 1});
  const Shape shape = plain_shape(1, 32 << 10);
  agent.node.freeze();
  std::list<Get> stuck;
  for (uint64_t i = 1; i <= 2 * Device::kConcurrentTasks; ++i)
    stuck.emplace_back(agent, Tickets(shape, random, i << 20), random).start();
  wait_until([&] { return agent.node.request_count >= Device::kConcurrentTasks; });

  Get get(agent, Tickets(shape, random, 0), random);
  const TcpNode healthy(*agent.segment, Agent::kSegmentId);
  const std::shared_ptr<Link> link = agent.plane.add_link("healthy", Agent::kSegmentId);
  link->open(std::make_shared<TcpTransport>(agent.plane.resources(), "127.0.0.1", healthy.port));
  get.transfer = get.tickets.transfer(false, get.cache.device_address);
  agent.plane.start(get.transfer, {{0, link}}, agent.device, agent.device.record_event(nullptr));
  get.check_all(Result::kMoved);

  for (Get& each : stuck) agent.cancel(*each.transfer);
  for (Get& each : stuck) each.check_all(Result::kFailed);
  agent.plane.close();
}

SCENARIO(a_failed_nic_batch_leaves_zeros_and_a_new_link_works) {
  Agent agent(Path::kNic);
  const Shape shape = plain_shape(2, 32 << 10);
  Get failed(agent, Tickets(shape, random, 0), random);
  agent.nic->fail_next_batch();
  failed.start();
  failed.check_all(Result::kFailed);
  CHECK(agent.link->is_closed());
  agent.check_logged("the Transfer Engine failed");

  agent.connect();
  Get get(agent, Tickets(shape, random, 0), random);
  get.start();
  get.check_all(Result::kMoved);
}

SCENARIO(a_small_nic_buffer_moves_what_fits_and_names_the_setting_for_what_does_not) {
  Agent agent(Path::kNicStaged, {.nic_staging_bytes = 100 << 10});
  const Shape fitting = plain_shape(8, 64 << 10);
  const Shape large = plain_shape(1, 128 << 10);
  Put put(agent, Tickets(fitting, random, 0), random);
  Get get(agent, Tickets(fitting, random, put.tickets.end()), random);
  Get too_large(agent, Tickets(large, random, get.tickets.end()), random);
  put.start();
  get.start();
  too_large.start();
  put.check_all_stored();
  get.check_all(Result::kMoved);
  too_large.check_all(Result::kFailed);
  CHECK(agent.link->is_open());
  agent.check_logged("local_buffer_size");
}

}  // namespace kvpool::test
