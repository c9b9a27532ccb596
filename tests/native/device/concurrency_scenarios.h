// Scenarios that run many puts and gets at once, and cancel or close them at random moments.
#pragma once

#include "scenario.h"

namespace kvpool::test {

// Puts and gets of random shapes, each in its own range of the segment.
class Traffic {
 public:
  Traffic(Agent& agent, Random& random, uint64_t offset) : end(offset) {
    for (int pair = 0; pair < 4; ++pair) {
      const Shape& shape = shapes_.emplace_back(random_shape(random));
      end = puts.emplace_back(agent, Tickets(shape, random, end, 3), random).tickets.end();
      end = gets.emplace_back(agent, Tickets(shape, random, end, 3), random).tickets.end();
    }
  }

  // The puts and the gets start from two threads.
  void start() {
    const std::jthread other([this] {
      for (Put& put : puts) put.start();
    });
    for (Get& get : gets) get.start();
  }

  std::vector<Transfer*> transfers() const {
    std::vector<Transfer*> all;
    for (const Put& put : puts) all.push_back(put.transfer.get());
    for (const Get& get : gets) all.push_back(get.transfer.get());
    return all;
  }

  void check_reported_results() {
    for (Put& put : puts) put.check_reported_results();
    for (Get& get : gets) get.check_reported_results();
  }

  uint64_t end;
  std::list<Put> puts;
  std::list<Get> gets;

 private:
  std::list<Shape> shapes_;
};

inline void pause_at_random(Random& random) {
  std::this_thread::sleep_for(std::chrono::microseconds(random.below(1 << random.below(15))));
}

SCENARIO(puts_and_gets_at_once_all_arrive) {
  for (Path path : kPaths) {
    name_case(path);
    Agent agent(path);
    Traffic traffic(agent, random, Pinner::kStepBytes - (400 << 10));
    traffic.start();
    for (Put& put : traffic.puts) put.check_all_stored();
    for (Get& get : traffic.gets) get.check_all(Result::kMoved);
  }
}

SCENARIO(a_cancel_at_any_moment_leaves_exact_blocks_or_zeros_and_spares_the_others) {
  for (Path path : kPaths) {
    Agent agent(path);
    uint64_t offset = Pinner::kStepBytes - (1 << 20);
    for (int round = 0; round < 3; ++round) {
      name_case(path, "round " + std::to_string(round));
      Traffic traffic(agent, random, offset);
      offset = traffic.end;  // A node may still write the range of a cancelled put.
      traffic.start();
      for (Transfer* transfer : traffic.transfers()) {
        pause_at_random(random);
        const bool is_spared = random.one_in(3);
        if (!is_spared) agent.cancel(*transfer);
      }
      traffic.check_reported_results();
      for (Transfer* transfer : traffic.transfers())
        CHECK(transfer->cancelled() || all_are(*transfer, Result::kMoved));
    }
    CHECK(agent.link->is_open());
  }
}

SCENARIO(a_close_at_any_moment_ends_every_transfer_with_exact_blocks_or_zeros) {
  for (Path path : kPaths)
    for (int round = 0; round < 3; ++round) {
      name_case(path, "round " + std::to_string(round));
      Agent agent(path);
      Traffic traffic(agent, random, Pinner::kStepBytes - (400 << 10));
      traffic.start();
      pause_at_random(random);
      if (round == 0) {
        agent.link->close();
        agent.plane.prune(Clock::now());
      }
      agent.plane.close();
      for (Transfer* transfer : traffic.transfers()) CHECK(transfer->done());
      CHECK(stand_in_count("allocated_bytes") == 0 && stand_in_count("pinned_bytes") == 0);
      traffic.check_reported_results();
    }
}

SCENARIO(a_put_that_waits_for_the_engine_ends_at_a_cancel_or_a_close) {
  for (bool is_closed : {false, true}) {
    Agent agent(Path::kPinned);
    const Shape shape = plain_shape(1, 32 << 10);
    Put put(agent, Tickets(shape, random, 0), random);
    const ClosedGate engine("engine");
    put.start();
    if (is_closed)
      agent.plane.close();
    else
      agent.cancel(*put.transfer);
    put.transfer->wait();
    CHECK(all_are(*put.transfer, Result::kFailed));
  }
}

SCENARIO(a_transfer_after_the_close_fails_and_touches_nothing) {
  Agent agent(Path::kPinned);
  const Shape shape = plain_shape(1, 32 << 10);
  Get get(agent, Tickets(shape, random, 0), random);
  agent.plane.close();
  get.start();
  CHECK(get.transfer->done() && all_are(*get.transfer, Result::kFailed));
  CHECK(get.cache.bytes == get.before);
}

SCENARIO(the_segment_of_a_closed_link_is_unpinned_after_its_last_copy) {
  Agent agent(Path::kPinned);
  const Shape shape = plain_shape(1, 1 << 20);
  Put put(agent, Tickets(shape, random, 0), random);
  ClosedGate to_host("to_host");
  put.start();
  wait_until([] { return stand_in_count("cuStreamQuery") > 0; });
  agent.link->close();
  agent.plane.prune(Clock::now());
  let_it_run(*put.transfer, "cuStreamQuery");
  CHECK(agent.segment->pinned_bytes == Agent::kSegmentBytes);
  to_host.open();
  put.check_reported_results();
  while (agent.segment->pinned_bytes) {
    agent.plane.prune(Clock::now());
    std::this_thread::yield();
  }
}

}  // namespace kvpool::test
