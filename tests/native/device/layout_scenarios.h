// Scenarios that compare the device's bytes and checksums with the host's, for many layouts.
#pragma once

#include "scenario.h"

namespace kvpool::test {

// The blocks lie across the end of the first pinned step, where they can.
inline void check_both_directions(Agent& agent, const Shape& shape, Random& random,
                                  uint64_t max_extents = 1) {
  const uint64_t half = shape.block_count * shape.block_bytes() / 2;
  const uint64_t offset = Pinner::kStepBytes - std::min(half, Pinner::kStepBytes);
  Put put(agent, Tickets(shape, random, offset, max_extents), random);
  put.start();
  put.check_all_stored();

  Get get(agent, Tickets(shape, random, offset, max_extents), random);
  get.start();
  get.check_all(Result::kMoved);
}

SCENARIO(random_layouts_move_as_on_the_host) {
  for (Path path : kPaths) {
    Agent agent(path);
    for (int round = 0; round < 12; ++round) {
      name_case(path, "round " + std::to_string(round));
      check_both_directions(agent, random_shape(random), random, round % 2 ? 40 : 1);
    }
    if (agent.nic) CHECK((agent.nic->bytes_read_in_place > 0) == (path == Path::kNic));
    agent.check_nothing_logged();
  }
}

SCENARIO(whole_words_at_an_odd_address_move_as_on_the_host) {
  Agent agent(Path::kPinned);
  Shape shape(2);
  shape.add_layer(1024, 1, 0, 1);
  check_both_directions(agent, shape, random);
}

SCENARIO(a_get_zeroes_just_the_blocks_that_are_absent_or_corrupt) {
  for (Path path : kPaths) {
    Agent agent(path);
    for (int round = 0; round < 6; ++round) {
      name_case(path, "round " + std::to_string(round));
      const Shape shape = random_shape(random);
      const std::shared_ptr<const Layout> layout = shape.layout_at(0);
      Get get(agent, Tickets(shape, random, random.below(2) * Pinner::kStepBytes, 5), random);
      std::vector<Result> expected;
      for (uint64_t block = 0; block < shape.block_count; ++block) {
        expected.push_back(
            std::array{Result::kMoved, Result::kNoTicket, Result::kCorrupt}[random.below(3)]);
        if (expected.back() == Result::kNoTicket) get.tickets.withhold(block);
        if (expected.back() != Result::kCorrupt) continue;
        const size_t number = random.below(layout->parts().size());
        const Part& part = layout->parts()[number];
        const uint64_t at = part.size ? part.offset + random.below(part.size)
                                      : layout->checksum_offset(number) + random.below(8);
        agent.segment->address[get.tickets.place_of(block, at)] ^= 1 << random.below(8);
      }
      get.start();
      get.check_reported_results();
      CHECK(get.transfer->results() == expected);
    }
  }
}

SCENARIO(a_part_larger_than_a_device_buffer_moves_in_several_chunks) {
  for (Path path : {Path::kPinned, Path::kUnpinned, Path::kNicStaged}) {
    name_case(path);
    Agent agent(path);
    Shape shape(1);
    shape.add_layer(agent.device.chunk_bytes(path == Path::kPinned) + 4096);
    shape.add_layer(1001, 1, 0, 3);
    shape.add_part(shape.block_bytes());
    if (agent.nic) stand_in_fail("cuMemHostRegister_v2", 0, kAlways);  // For the smaller chunks.
    check_both_directions(agent, shape, random, 3);
    CHECK(stand_in_count("cuLaunchKernel") == 4);
  }
}

SCENARIO(a_part_larger_than_the_staging_buffer_moves_over_tcp) {
  Agent agent(Path::kTcp);
  StagingBuffer small(agent.plane.resources().workers, HostMemory::map(-1, 4096));
  // A TCP transport that stages in a buffer of the scenario's choice.
  struct WithSmallBuffer : TcpTransport {
    WithSmallBuffer(Agent& agent, StagingBuffer& buffer)
        : TcpTransport(agent.plane.resources(), "127.0.0.1", agent.node.port), buffer(buffer) {}
    Async<> move_task(Task task, const WaitLimits& limits) override {
      return move_staged(task, buffer, kNoRegions, limits);
    }
    StagingBuffer& buffer;
  };
  agent.link = agent.plane.add_link("node", Agent::kSegmentId);
  agent.link->open(std::make_shared<WithSmallBuffer>(agent, small));
  check_both_directions(agent, plain_shape(2, 32 << 10), random);
  agent.plane.close();
}

SCENARIO(more_tiles_than_a_chunk_holds_move_in_several_chunks) {
  Shape shape(1);
  // Neighbours of unequal size cannot share a tile.
  for (size_t layer = 0; layer < Device::kMaxTiles + 50; ++layer)
    shape.add_layer(3 + layer % 2 * 13);
  for (Path path : {Path::kPinned, Path::kTcp}) {
    name_case(path);
    Agent agent(path);
    check_both_directions(agent, shape, random);
    CHECK(stand_in_count("cuLaunchKernel") == 4);
  }
}

SCENARIO(a_pinned_segment_is_copied_in_place_across_its_steps) {
  Agent agent(Path::kPinned);
  const Shape shape = plain_shape(1, 64 << 10);
  Put put(agent, Tickets(shape, random, Pinner::kStepBytes - 1000), random);
  put.start();
  put.check_all_stored();
  CHECK(put.transfer->tally(0).staged_bytes == 0);
}

SCENARIO(memory_that_is_not_pinned_is_copied_through_a_pinned_buffer) {
  Agent agent(Path::kPartlyPinned);
  const Shape shape = plain_shape(1, 64 << 10);
  Get get(agent, Tickets(shape, random, Pinner::kStepBytes + 1000), random);
  get.start();
  get.check_all(Result::kMoved);
  CHECK(get.transfer->tally(0).staged_bytes == shape.block_bytes());
}

SCENARIO(a_nic_reads_registered_blocks_in_place_and_stages_the_rest) {
  for (Path path : {Path::kNic, Path::kNicStaged}) {
    name_case(path);
    Agent agent(path);
    const Shape shape = plain_shape(4, 64 << 10);
    Put put(agent, Tickets(shape, random, 0), random);
    put.start();
    put.check_all_stored();
    const uint64_t total = 4 * shape.block_bytes();
    const uint64_t in_place = path == Path::kNic ? total : 0;
    CHECK(agent.nic->bytes_read_in_place == in_place);
    CHECK(put.transfer->tally(0).staged_bytes == total - in_place);
  }
}

SCENARIO(a_cache_that_holds_no_part_of_a_block_has_nothing_to_move) {
  Shape shape(2);
  shape.add_part(100, false);
  for (Path path : kPaths) {
    name_case(path);
    Agent agent(path);
    check_both_directions(agent, shape, random);
  }
}

}  // namespace kvpool::test
