// Tests the C++ without Python, so that it can run under sanitizers and on other CPUs.
// It prints the checksum kernel that it chose, and a checksum that must be the same everywhere.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <set>

#include "check.h"
#include "kvpool_client/_transfer/native/data_plane.h"
#include "kvpool_client/_transfer/native/transports/nic_transport.h"
#include "kvpool_client/_transfer/native/transports/shm.h"
#include "kvpool_client/_transfer/native/transports/tcp.h"
#include "kvpool_client/_common/protocol/native/keys.h"
#include "kvpool_server/master/native/table.h"

using namespace kvpool;

std::mt19937_64 rng(1);

Bytes random_bytes(size_t size, std::mt19937_64& source = rng) {
  Bytes bytes(size);
  for (uint8_t& byte : bytes) byte = source();
  return bytes;
}

uint64_t checksum_of(const Bytes& bytes, uint64_t seed = 7) {
  Checksum checksum(seed, sum_portable);
  checksum.add(bytes.data(), bytes.size());
  return checksum.value();
}

void every_kernel_agrees_at_any_alignment_and_division() {
  for (int round = 0; round < 500; ++round) {
    Bytes from = random_bytes(rng() % 3000);
    size_t shift = rng() % 64;
    Bytes to(shift + from.size());
    Checksum checksum(7);
    for (size_t at = 0, size; at < from.size(); at += size) {
      size = std::min<size_t>(rng() % 700, from.size() - at);
      checksum.copy(to.data() + shift + at, from.data() + at, size);
    }
    CHECK(checksum.value() == checksum_of(from));
    CHECK(std::equal(from.begin(), from.end(), to.begin() + shift));
  }
}

void any_flip_swap_length_or_seed_changes_the_checksum() {
  for (Bytes bytes : {Bytes(256), random_bytes(256)}) {
    std::set<uint64_t> seen{checksum_of(bytes), checksum_of(bytes, 8)};
    const auto check_is_new = [&] {
      const bool is_new = seen.insert(checksum_of(bytes)).second;
      CHECK(is_new);
    };
    for (size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
      bytes[bit / 8] ^= 1 << bit % 8;
      check_is_new();
      bytes[bit / 8] ^= 1 << bit % 8;
    }
    bytes.push_back(0);
    check_is_new();
    bytes[0] ^= 1;
    uint64_t before = checksum_of(bytes);
    std::swap_ranges(&bytes[0], &bytes[8], &bytes[64]);
    CHECK(checksum_of(bytes) != before);
  }
}

// The real table grants places in a small segment, and blocks go in and out by both transports.
void blocks_come_back_exactly_or_as_zeros(EvictionPolicy policy) {
  Bytes segment(2 << 20), staging(8 << 20);
  Table table(1, policy, /*copy_timeout_ms=*/10'000);
  table.add_segment(0, segment.size(), /*is_disk=*/false, /*host=*/0);
  DataPlane plane(3, std::chrono::seconds(60));
  const std::shared_ptr<Link> link = plane.add_link("node", 0);
  link->open(std::make_shared<MemoryTransport>(
      plane.resources(), std::make_shared<HostMemory>(segment.data(), segment.size())));

  auto run_transfer = [&](bool is_put, const std::vector<Key>& keys, const TicketBatch& batch,
                          std::vector<Bytes>& blocks) {
    std::vector<Value> values;
    for (Bytes& block : blocks) {
      uint64_t start = uintptr_t(block.data()), cut = rng() % block.size();
      Run runs[] = {{start, 0, cut}, {start + cut, 0, block.size() - cut}};
      values.push_back({std::make_shared<Layout>(runs), 0});
    }
    auto transfer =
        std::make_shared<Transfer>(is_put, 1, keys, batch.tickets, batch.extents, values);
    if (batch.slots.empty() || rng() % 2) {
      plane.start(transfer, {{0, link}});
    } else {
      const Regions first_block({{uintptr_t(blocks[0].data()), blocks[0].size()}});
      const Regions& registered = is_put ? first_block : kNoRegions;
      for (Slices rest = transfer->slices_by_node().at(0); !rest.empty();) {
        const Task task{*transfer, take(rest, 600'000)};
        if (is_put) stage_from_host(task, staging.data(), registered);
        for (NicPiece piece :
             plan_pieces(task, staging.data(), uintptr_t(segment.data()), registered))
          std::memcpy(pointer(is_put ? piece.remote : piece.local),
                      pointer(is_put ? piece.local : piece.remote), piece.size);
        if (!is_put) unstage_to_host(task, staging.data());
        transfer->finish(task.slices, true);
      }
      transfer->seal();
    }
    transfer->wait();
    return transfer->results();
  };

  std::vector<Bytes> contents;
  for (int i = 0; i < 40; ++i)
    contents.push_back(random_bytes(1 + rng() % (i % 4 ? 9000 : 600'000)));
  int hits = 0, corrupt = 0;
  for (uint64_t now_ms = 0; now_ms < 150'000; now_ms += 500) {
    table.advance(now_ms, now_ms);
    std::vector<Key> keys;
    std::vector<Bytes> blocks;
    std::vector<uint32_t> sizes;
    for (size_t number = rng() % 37, end = number + 3; number < end; ++number) {
      std::string name(7 * number, 'k');
      keys.push_back(to_key(name.data(), name.size()));
      blocks.push_back(contents[number]);
      Run run{0, 0, blocks.back().size()};
      sizes.push_back(Layout({&run, 1}).stored_bytes());
    }
    bool is_put = rng() % 2;
    TicketBatch batch =
        is_put ? table.reserve({}, keys, sizes, {}, {}, 1000, {}, {}) : table.locate({}, keys, {});
    std::vector<uint64_t> write_ids;
    for (const Ticket& ticket : batch.tickets) write_ids.push_back(ticket.write_id);
    std::vector<Bytes> expected = blocks;
    if (!is_put)
      for (Bytes& block : blocks) std::ranges::fill(block, 0xff);
    std::vector<Result> results = run_transfer(is_put, keys, batch, blocks);
    if (is_put) {
      if (rng() % 9) table.commit({}, keys, write_ids, Bytes{1, 1, uint8_t(rng() % 9 > 0)});
      const bool corrupts_a_byte = rng() % 4 == 0;
      const size_t offset = rng() % segment.size();
      if (corrupts_a_byte) segment[offset] ^= 1;
      continue;
    }
    for (size_t i = 0; i < keys.size(); ++i) {
      CHECK(blocks[i] == (results[i] == Result::kMoved ? expected[i] : Bytes(blocks[i].size())));
      if (results[i] == Result::kMoved) ++hits;
      if (results[i] == Result::kCorrupt) ++corrupt;
      if (results[i] != Result::kCorrupt) batch.tickets[i] = {};
    }
    table.drop({}, keys, batch.tickets);
  }
  CHECK(hits > 50 && corrupt > 0 && table.totals().evicted_blocks > 20);
  table.remove_segment(0);
  CHECK(table.entry_count() == 0);
}

// A peer that accepts a read and sends junk, then one that never answers.
void a_bad_tcp_peer_costs_a_miss() {
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t length = sizeof address;
  const int bind_error = bind(listener, (sockaddr*)&address, length);
  const int listen_error = listen(listener, 4);
  CHECK(!bind_error && !listen_error);
  getsockname(listener, (sockaddr*)&address, &length);
  int accepted = -1;
  std::thread peer([&] {
    Bytes answer(64 + 5008 + padding(5008), 'Y');
    accepted = accept(listener, nullptr, nullptr);
    const ssize_t written = write(accepted, answer.data(), answer.size());
    CHECK(written > 0);
  });
  DataPlane plane(1, std::chrono::seconds(1));
  const std::shared_ptr<Link> link = plane.add_link("node", 1);
  link->open(
      std::make_shared<TcpTransport>(plane.resources(), "127.0.0.1", ntohs(address.sin_port)));
  for (Result expected : {Result::kCorrupt, Result::kFailed}) {
    Bytes block(5000, 1);
    Run run{uintptr_t(block.data()), 0, block.size()};
    auto transfer = std::make_shared<Transfer>(
        false, 1, std::vector<Key>(1), std::vector<Ticket>{{1, 0, 5008, 0, 1}},
        std::vector<Extent>(),
        std::vector<Value>{{std::make_shared<Layout>(std::span(&run, 1)), 0}});
    plane.start(transfer, {{0, link}});
    transfer->wait();
    CHECK(transfer->results()[0] == expected && block == Bytes(5000));
  }
  peer.join();
  close(accepted);
  close(listener);
}

int main() {
  every_kernel_agrees_at_any_alignment_and_division();
  any_flip_swap_length_or_seed_changes_the_checksum();
  blocks_come_back_exactly_or_as_zeros(EvictionPolicy::kLru);
  blocks_come_back_exactly_or_as_zeros(EvictionPolicy::kAdaptive);
  a_bad_tcp_peer_costs_a_miss();

  std::mt19937_64 fixed(2);
  Bytes bytes = random_bytes(100'003, fixed);
  Checksum checksum(7);
  checksum.add(bytes.data(), bytes.size());
  std::printf("%s %016llx\n", kBestKernel == sum_portable ? "portable" : "avx2",
              (unsigned long long)checksum.value());
}
