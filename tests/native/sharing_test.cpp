// Tests of how StagingBuffer, ConnectionPool and BlockingCalls divide their resources among nodes.
//
// Usage: sharing_test NAME, where NAME is one of the tests that main() lists.
#include <future>

#include "check.h"
#include "kvpool_client/_transfer/native/runtime/blocking_calls.h"
#include "kvpool_client/_transfer/native/transports/connection_pool.h"
#include "kvpool_client/_transfer/native/transports/staging_buffer.h"

using namespace kvpool;

ProblemLog problems;

// A node whose tasks never wait: what is not free at once is refused.
struct Node {
  Peer peer{"node", 0, problems};
  const Progress progress{-std::chrono::hours(1)};
  const WaitLimits limits{peer, nullptr, progress};
};

// A node whose tasks wait for as long as it takes.
struct PatientNode {
  Peer peer{"node", 0, problems};
  const Progress progress{std::chrono::hours(1)};
  const WaitLimits limits{peer, nullptr, progress};
};

Async<> report(Async<> acquisition, std::promise<bool> is_granted) {
  try {
    co_await acquisition;
    is_granted.set_value(true);
  } catch (const GivenUp&) {
    is_granted.set_value(false);
  }
}

// Runs an acquisition on a worker. The future says whether it was granted.
std::future<bool> start(WorkerPool& workers, Async<> acquisition) {
  std::promise<bool> is_granted;
  std::future<bool> result = is_granted.get_future();
  workers.spawn(report(std::move(acquisition), std::move(is_granted)));
  return result;
}

constexpr uint64_t kBufferBytes = 1 << 20;

// A staging buffer, and a worker on which to wait for it.
struct Staging {
  using Checkout = std::unique_ptr<StagingBuffer::Checkout>;

  ~Staging() { workers.stop(); }

  // Null if it is refused.
  Checkout take(Node& node, uint64_t min_bytes, uint64_t max_bytes = 0) {
    auto checkout = std::make_unique<StagingBuffer::Checkout>(buffer, node.limits);
    const bool is_granted =
        start(workers, checkout->acquire(min_bytes, std::max(min_bytes, max_bytes))).get();
    return is_granted ? std::move(checkout) : nullptr;
  }

  // Returns how many bytes it added to `checkouts`.
  uint64_t take_all(Node& node, std::vector<Checkout>& checkouts) {
    for (uint64_t total = 0;; total += 4096) {
      Checkout checkout = take(node, 4096);
      if (!checkout) return total;
      checkouts.push_back(std::move(checkout));
    }
  }

  WorkerPool workers{1, problems};
  StagingBuffer buffer{workers, HostMemory::map(-1, kBufferBytes)};
};

bool overlap(Extent a, Extent b) {
  return a.offset < b.offset + b.size && b.offset < a.offset + a.size;
}

void a_node_gets_half_of_the_staging_that_the_others_leave() {
  Staging staging;
  Node nodes[4];
  std::vector<Staging::Checkout> checkouts;
  uint64_t expected = kBufferBytes;
  for (Node& node : nodes) {
    expected /= 2;
    const uint64_t taken = staging.take_all(node, checkouts);
    CHECK(taken == expected);
  }
}

void a_range_that_a_nic_may_still_write_is_reused_last_but_not_withheld() {
  Staging staging;
  Node dead, live[8];
  Staging::Checkout abandoned = staging.take(dead, kBufferBytes / 8);
  const Extent range = abandoned->range();
  abandoned->may_still_be_written = true;
  abandoned.reset();

  std::vector<Staging::Checkout> checkouts;
  for (Node& node : live) {
    checkouts.push_back(staging.take(node, kBufferBytes / 8));
    CHECK(checkouts.back());
    CHECK(overlap(checkouts.back()->range(), range) == (checkouts.size() == std::size(live)));
  }
}

void staging_ranges_never_overlap_and_all_memory_comes_back() {
  Staging staging;
  Node nodes[5];
  Random random(1);
  std::vector<Staging::Checkout> checkouts;
  int granted = 0, refused = 0;
  for (int round = 0; round < 3000; ++round) {
    bool gives_one_back = false;
    if (!checkouts.empty()) gives_one_back = random.one_in(3);
    if (gives_one_back) {
      const auto ending = checkouts.begin() + random.below(checkouts.size());
      (*ending)->may_still_be_written = random.one_in(5);
      checkouts.erase(ending);
      continue;
    }
    const uint64_t min_bytes = random.between(1, 60'000);
    const uint64_t max_bytes = min_bytes + random.below(100'000);
    Staging::Checkout checkout = staging.take(nodes[random.below(5)], min_bytes, max_bytes);
    if (!checkout) {
      ++refused;
      continue;
    }
    ++granted;
    const Extent range = checkout->range();
    CHECK(min_bytes <= range.size && range.size < max_bytes + 64);
    CHECK(range.offset % 64 == 0 && range.offset + range.size <= kBufferBytes);
    for (const Staging::Checkout& other : checkouts) CHECK(!overlap(range, other->range()));
    checkouts.push_back(std::move(checkout));
  }
  CHECK(granted > 100 && refused > 100);
  checkouts.clear();
  const Staging::Checkout whole = staging.take(nodes[0], kBufferBytes);
  CHECK(whole);
}

void a_wait_for_staging_ends_when_memory_comes_back_or_its_node_fails() {
  for (bool node_fails : {false, true}) {
    Staging staging;
    Node holder;
    PatientNode waiter;
    Staging::Checkout whole = staging.take(holder, kBufferBytes);
    StagingBuffer::Checkout checkout(staging.buffer, waiter.limits);
    std::future<bool> wait = start(staging.workers, checkout.acquire(64, 64));
    const Staging::Checkout next = staging.take(holder, 64);  // The one worker runs this second.
    CHECK(!next && wait.wait_for(std::chrono::seconds(0)) == std::future_status::timeout);
    if (node_fails)
      waiter.peer.close();
    else
      whole.reset();
    const bool is_granted = wait.get();
    CHECK(is_granted == !node_fails);
  }
}

constexpr size_t kLimit = 16;

// A pool of kLimit connections, and a socket on loopback that they connect to.
struct Connections {
  using Checkout = std::unique_ptr<ConnectionPool::Checkout>;

  Connections() {
    rlimit descriptors{};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = 4 * kLimit;
    setrlimit(RLIMIT_NOFILE, &descriptors);
    CHECK(ConnectionPool::limit() == kLimit);
    socklen_t size = sizeof address;
    const int bind_error = bind(listener.fd, reinterpret_cast<sockaddr*>(&address), size);
    const int listen_error = listen(listener.fd, 128);
    CHECK(!bind_error && !listen_error);
    getsockname(listener.fd, reinterpret_cast<sockaddr*>(&address), &size);
  }

  ~Connections() { workers.stop(); }

  // Null if it is refused. The connection goes back to the pool when the checkout ends.
  Checkout take(Node& node, ConnectionPurpose purpose = ConnectionPurpose::kGet) {
    auto checkout = std::make_unique<ConnectionPool::Checkout>(pool, node.limits, purpose);
    const bool is_granted = start(workers, checkout->acquire()).get();
    if (!is_granted) return nullptr;
    Connection& connection = **checkout;
    if (!connection.is_open()) {
      ++connect_count;
      connection.connect_tcp("127.0.0.1", ntohs(address.sin_port));
    }
    checkout->keep();
    return checkout;
  }

  size_t open_count() const { return open_descriptors() - descriptors_before; }

  WorkerPool workers{1, problems};
  ConnectionPool pool{workers};
  const Descriptor listener{socket(AF_INET, SOCK_STREAM, 0), "socket"};
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  const size_t descriptors_before = open_descriptors();
  size_t connect_count = 0;
};

void half_of_the_connections_are_kept_for_nodes_that_have_none() {
  Connections connections;
  Node greedy, others[kLimit];
  std::vector<Connections::Checkout> checkouts;
  for (size_t i = 0; i < kLimit; ++i) checkouts.push_back(connections.take(greedy));
  CHECK(connections.open_count() == kLimit / 2);
  for (Node& node : others) checkouts.push_back(connections.take(node));
  std::erase(checkouts, nullptr);
  CHECK(checkouts.size() == kLimit && connections.open_count() == kLimit);
}

void at_the_bound_the_oldest_idle_connection_makes_room_and_a_liveness_one_stays() {
  Connections connections;
  Node monitored, nodes[3 * kLimit];
  connections.take(monitored, ConnectionPurpose::kLiveness);
  for (Node& node : nodes) {
    connections.take(node);
    CHECK(connections.open_count() <= kLimit);
  }
  CHECK(connections.pool.has_liveness_connection(monitored.peer));
  const size_t connects_before = connections.connect_count;
  for (Node& node : std::span(nodes).last(kLimit - 1)) connections.take(node);
  CHECK(connections.connect_count == connects_before);
}

void a_prune_closes_idle_connections_but_not_busy_or_liveness_ones() {
  Connections connections;
  Node idle, busy, monitored;
  connections.take(idle);
  connections.take(monitored, ConnectionPurpose::kLiveness);
  const Connections::Checkout checkout = connections.take(busy);
  connections.pool.prune(Clock::time_point::min());
  CHECK(connections.open_count() == 3);
  connections.pool.prune(Clock::time_point::max());
  CHECK(connections.open_count() == 2 && connections.pool.has_liveness_connection(monitored.peer));
  CHECK(!idle.peer.is_closed());
}

void a_prune_notices_a_node_that_has_hung_up() {
  Connections connections;
  Node node;
  connections.take(node, ConnectionPurpose::kLiveness);
  close(accept(connections.listener.fd, nullptr, nullptr));
  while (!node.peer.is_closed()) connections.pool.prune(Clock::time_point::min());
  CHECK(connections.open_count() == 0);
}

void a_frozen_nodes_blocking_calls_leave_threads_for_another_and_can_be_withdrawn() {
  BlockingCalls calls;
  auto started = std::make_shared<std::atomic<int>>(0);
  std::promise<void> thaw;
  const auto frozen = [started, thawed = thaw.get_future().share()] {
    ++*started;
    thawed.wait();
    return true;
  };
  std::vector<std::shared_ptr<Call>> stuck;
  for (int i = 0; i < 16; ++i) stuck.push_back(calls.add(i % 2 ? "first" : "second", frozen));
  wait_until([&] { return *started == 2 * BlockingCalls::kMaxForOneNode; });
  const std::shared_ptr<Call> healthy = calls.add("third", [] { return true; });
  wait_until([&] { return healthy->poll() == WorkState::kDone; });

  for (const auto& call : stuck) call->withdraw();
  thaw.set_value();
  int done = 0;
  for (const auto& call : stuck) {
    wait_until([&] { return call->poll() != WorkState::kRunning; });
    if (call->poll() == WorkState::kDone) ++done;
  }
  CHECK(done == 2 * BlockingCalls::kMaxForOneNode && *started == done);
}

#define TEST(name) {#name, name}

int main(int count, char** arguments) {
  const std::map<std::string, void (*)()> tests{
      TEST(a_node_gets_half_of_the_staging_that_the_others_leave),
      TEST(a_range_that_a_nic_may_still_write_is_reused_last_but_not_withheld),
      TEST(staging_ranges_never_overlap_and_all_memory_comes_back),
      TEST(a_wait_for_staging_ends_when_memory_comes_back_or_its_node_fails),
      TEST(half_of_the_connections_are_kept_for_nodes_that_have_none),
      TEST(at_the_bound_the_oldest_idle_connection_makes_room_and_a_liveness_one_stays),
      TEST(a_prune_closes_idle_connections_but_not_busy_or_liveness_ones),
      TEST(a_prune_notices_a_node_that_has_hung_up),
      TEST(a_frozen_nodes_blocking_calls_leave_threads_for_another_and_can_be_withdrawn),
  };
  CHECK(count == 2);
  tests.at(arguments[1])();
  std::puts("passed");
}
