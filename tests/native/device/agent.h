// A real data plane with a GPU, and one node that it reaches by a path of the scenario's choice.
#pragma once

#include "blocks.h"
#include "fake_nic.h"
#include "kvpool_client/_transfer/native/data_plane.h"
#include "kvpool_client/_transfer/native/transports/nic_transport.h"
#include "kvpool_client/_transfer/native/transports/shm.h"
#include "kvpool_client/_transfer/native/transports/tcp.h"
#include "tcp_node.h"

namespace kvpool::test {

// From the command line: the stand-in's path, and the text of the shipped PTX.
inline std::string driver_path, ptx;

constexpr uint64_t kAlways = uint64_t(1) << 60;

// The ways in which a scenario reaches its segment.
enum class Path {
  kPinned,        // A segment on this host.
  kPartlyPinned,  // The same, of which the driver pins only the first step.
  kUnpinned,      // The same, of which it pins nothing.
  kTcp,
  kNic,        // The cache is registered with the NIC.
  kNicStaged,  // It is not.
};
constexpr Path kPaths[] = {Path::kPinned, Path::kPartlyPinned, Path::kUnpinned,
                           Path::kTcp,    Path::kNic,          Path::kNicStaged};

inline void name_case(Path path, const std::string& detail = "") {
  const char* names[] = {"pinned", "partly pinned", "unpinned", "TCP", "NIC", "NIC, staged"};
  current_case = std::string(names[int(path)]) + " " + detail;
}

// A guard that resets the stand-in, and checks in its destructor that all memory, handles and
// descriptors have been given back.
class LeakCheck {
 public:
  LeakCheck() { stand_in_reset(); }

  ~LeakCheck() {
    CHECK(stand_in_count("allocated_bytes") == 0);
    CHECK(stand_in_count("pinned_bytes") == 0);
    CHECK(stand_in_count("handles") == 0);
    CHECK(open_descriptors() == descriptors_);
  }

 private:
  const size_t descriptors_ = open_descriptors();
};

// The settings that a scenario can change.
struct AgentOptions {
  int thread_count = 3;
  Clock::duration timeout = std::chrono::hours(1);
  uint64_t nic_staging_bytes = 32 << 20;
};

// A data plane with a stand-in GPU and a link to one node. The constructor waits until the link is
// open, and the segment as pinned as it will be.
class Agent : LeakCheck {
 public:
  static constexpr uint64_t kSegmentId = 7;
  static constexpr uint64_t kSegmentBytes = 5 * Pinner::kStepBytes;

  explicit Agent(Path path, AgentOptions options = {})
      : path(path),
        plane(options.thread_count, options.timeout),
        device(plane.add_cuda_device(driver_path, 0, ptx)) {
    stand_in_set_delay(200);
    if (path == Path::kNic || path == Path::kNicStaged) {
      auto made =
          std::make_unique<FakeNic>(plane.resources().workers, options.nic_staging_bytes, *segment);
      nic = made.get();
      plane.add_nic(std::move(made));
    }
    connect();
    if (path != Path::kTcp && !nic) pin_segment();
  }

  const Path path;
  const std::shared_ptr<HostMemory> segment = HostMemory::map(-1, kSegmentBytes);
  TcpNode node{*segment, kSegmentId};
  DataPlane plane;
  CudaDevice& device;
  FakeNic* nic = nullptr;
  std::shared_ptr<Link> link;

  // Opens a new link. With a short timeout, a busy machine may need several tries.
  void connect() {
    do {
      link = plane.add_link("node", kSegmentId);
      link->open(make_transport());
      wait_until([&] { return link->is_open() || link->is_closed(); });
    } while (!link->is_open());
    take_log();
  }

  // The transfer follows what the engine's stream holds now.
  std::shared_ptr<Transfer> start(std::shared_ptr<Transfer> transfer) {
    plane.start(transfer, {{0, link}}, device, device.record_event(nullptr));
    return transfer;
  }

  // As the Python binding does it.
  void cancel(Transfer& transfer) {
    transfer.cancel();
    link->drop_unwanted();
  }

  // The messages for the log since the last call, one on each line.
  std::string take_log() {
    std::string log;
    for (const std::string& message : plane.resources().problems.take()) log += message + "\n";
    return log;
  }

  void check_logged(const std::string& text) {
    const std::string log = take_log();
    CHECK(log.find(text) != std::string::npos);
  }

  void check_nothing_logged() {
    const std::string log = take_log();
    CHECK(log.empty());
  }

 private:
  std::shared_ptr<Transport> make_transport() {
    Resources& resources = plane.resources();
    if (path == Path::kTcp)
      return std::make_shared<TcpTransport>(resources, "127.0.0.1", node.port);
    if (!nic) return std::make_shared<MemoryTransport>(resources, segment);
    const NicAddress address{"127.0.0.1", node.port, "transfer-engine",
                             uintptr_t(segment->address)};
    return std::make_shared<NicTransport>(resources, *nic, address);
  }

  void pin_segment() {
    uint64_t steps = 0;
    if (path == Path::kPinned) steps = 5;
    if (path == Path::kPartlyPinned) steps = 1;
    stand_in_fail("cuMemHostRegister_v2", steps, kAlways);
    link->pin_for(device);
    if (path == Path::kPinned)
      return wait_until([&] { return link->pinned_bytes() == kSegmentBytes; });
    for (std::string log; log.empty(); log = take_log()) std::this_thread::yield();
    CHECK(link->pinned_bytes() == steps * Pinner::kStepBytes);
  }
};

// A guard that keeps one of the stand-in's gates closed until open() or its destructor.
class ClosedGate {
 public:
  explicit ClosedGate(const char* name) : name_(name) { stand_in_set_gate(name_, false); }
  ~ClosedGate() { open(); }

  void open() { stand_in_set_gate(name_, true); }

 private:
  const char* name_;
};

// Returns once a data plane with one worker has done all that it can for now, which shows in its
// polling a driver function again and again. It also returns if the transfer ends.
inline void let_it_run(const Transfer& transfer, const char* polled_function) {
  const uint64_t enough = stand_in_count(polled_function) + 100;
  wait_until([&] { return transfer.done() || stand_in_count(polled_function) >= enough; });
}

}  // namespace kvpool::test
