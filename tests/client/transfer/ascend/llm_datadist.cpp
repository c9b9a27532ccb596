// The stand-in for libllm_datadist.so, whose class AdxlEngine moves bytes between NPUs' processes.
//
// An AdxlEngine listens on the TCP port in its name, and tells each peer that connects its process
// id and its registered memory. The peer then copies with process_vm_readv and process_vm_writev.
#include <netdb.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "stand_in.h"

using stand_in::Origin;
using stand_in::refuse;

namespace adxl {

// The names and layouts are those that Mooncake's wheel was compiled against.
using Status = uint32_t;
enum MemType { MEM_DEVICE, MEM_HOST };
enum TransferOp { READ, WRITE };

// A range to register.
struct MemDesc {
  uintptr_t address;
  size_t size;
};

// One piece to transfer.
struct TransferOpDesc {
  uintptr_t local;
  uintptr_t remote;
  size_t size;
};

// CANN's transfer library, with the methods that Mooncake calls.
class AdxlEngine {
 public:
  AdxlEngine();
  ~AdxlEngine();
  Status Initialize(const ge::AscendString& name,
                    const std::map<ge::AscendString, ge::AscendString>& options);
  void Finalize();
  Status RegisterMem(const MemDesc& memory, MemType type, void*& handle);
  Status DeregisterMem(void* handle);
  Status Connect(const ge::AscendString& peer, int32_t timeout_ms);
  Status Disconnect(const ge::AscendString& peer, int32_t timeout_ms);
  Status TransferSync(const ge::AscendString& peer, TransferOp operation,
                      const std::vector<TransferOpDesc>& pieces, int32_t timeout_ms);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

namespace {

constexpr Status kNotConnected = 103902;
constexpr Status kFailed = 503900;
constexpr size_t kMostRegions = 256;

// A registered range.
struct Region {
  uint64_t address;
  uint64_t size;
  uint64_t backing;
  bool on_device;
};

// A process and its registered memory, as an AdxlEngine sends them to a peer.
struct Registrations {
  pid_t pid;
  size_t count;
  Region regions[kMostRegions];

  std::optional<Region> find(uint64_t address, uint64_t size) const {
    for (size_t i = 0; i < count; ++i) {
      if (stand_in::contains(regions[i].address, regions[i].size, address, size)) return regions[i];
    }
    return std::nullopt;
  }
};

// What the two ends had registered when they connected. Later registrations are not covered.
struct Connection {
  Registrations local;
  Registrations remote;
};

using SocketAddress = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// Null unless the name is "IP:port" or "[IP]:port".
SocketAddress parse(const std::string& name) {
  const size_t colon = name.rfind(':');
  std::string host = name.substr(0, colon);
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  getaddrinfo(host.c_str(), name.substr(colon + 1).c_str(), &hints, &found);
  return {found, freeaddrinfo};
}

bool receive_registrations(const addrinfo& peer, int32_t timeout_ms, Registrations& registrations) {
  const int fd = socket(peer.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const timeval timeout{timeout_ms / 1000, timeout_ms % 1000 * 1000};
  setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  const int error = connect(fd, peer.ai_addr, peer.ai_addrlen);
  const ssize_t received =
      error == 0 ? recv(fd, &registrations, sizeof registrations, MSG_WAITALL) : -1;
  close(fd);
  return received == sizeof registrations;
}

iovec bytes_of(const Region& region, uint64_t address, uint64_t size) {
  return {reinterpret_cast<void*>(region.backing + (address - region.address)), size};
}

}  // namespace

// An AdxlEngine's NPU, listener, registered memory and connections.
struct AdxlEngine::State {
  int npu = -1;
  bool relays = false;           // With a buffer pool, host memory needs no registration.
  bool connects_itself = false;  // At a peer's first transfer, and again after a failed one.
  int listener = -1;
  std::thread server;
  std::mutex mutex;
  Registrations registrations{getpid(), 0, {}};
  std::map<std::string, Connection> connections;

  Status check_context() const {
    if (stand_in::current_npu() < 0) return refuse("no device is set");
    return stand_in::current_npu() == npu ? 0 : refuse("the context is another NPU's");
  }

  std::optional<Region> find(const Registrations& where, uint64_t address, uint64_t size) const {
    const auto region = where.find(address, size);
    return !region && relays ? Region{address, size, address, false} : region;
  }

  Status transfer(const std::string& peer, TransferOp operation,
                  const std::vector<TransferOpDesc>& pieces);

  void serve() {
    while (true) {
      const int fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
      if (fd < 0) return;
      std::lock_guard lock(mutex);
      send(fd, &registrations, sizeof registrations, MSG_NOSIGNAL);
      close(fd);
    }
  }
};

AdxlEngine::AdxlEngine() : state_(std::make_unique<State>()) {}

AdxlEngine::~AdxlEngine() = default;

Status AdxlEngine::Initialize(const ge::AscendString& name,
                              const std::map<ge::AscendString, ge::AscendString>& options) {
  state_->npu = stand_in::current_npu();
  if (state_->npu < 0) return refuse("no device is set");
  const SocketAddress address = parse(name.text());
  if (!address) return refuse("the AdxlEngine's name is not an IP address and port");
  const int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int error = bind(fd, address->ai_addr, address->ai_addrlen);
  if (error != 0) {
    close(fd);
    return refuse("the AdxlEngine cannot listen at its name");
  }
  listen(fd, SOMAXCONN);
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);  // Else Yama lets only ancestors copy its memory.
  const auto pool = options.find("adxl.BufferPool");
  state_->relays = pool == options.end() || pool->second.text() != "0:0";
  const auto automatic = options.find("AutoConnect");
  state_->connects_itself = automatic != options.end() && automatic->second.text() == "1";
  state_->listener = fd;
  state_->server = std::thread(&State::serve, state_.get());
  stand_in::log("started " + std::to_string(state_->npu));
  return 0;
}

void AdxlEngine::Finalize() {
  if (state_->listener < 0) return;
  state_->check_context();
  for (size_t i = 0; i < state_->registrations.count; ++i) {
    const Region& region = state_->registrations.regions[i];
    if (!stand_in::find_allocation(region.address, region.size)) {
      refuse("memory was freed while it was registered");
    }
  }
  shutdown(state_->listener, SHUT_RDWR);
  state_->server.join();
  close(state_->listener);
  state_->listener = -1;
  stand_in::log("stopped " + std::to_string(state_->npu));
}

Status AdxlEngine::RegisterMem(const MemDesc& memory, MemType type, void*& handle) {
  const Status status = state_->check_context();
  if (status != 0) return status;
  const auto allocation = stand_in::find_allocation(memory.address, memory.size);
  if (type == MEM_HOST) {
    if (!allocation || allocation->origin != Origin::kMallocHost) {
      return refuse("host memory is not from aclrtMallocHost");
    }
  } else if (!allocation || allocation->origin == Origin::kMallocHost) {
    return refuse("that is not device memory");
  } else if (allocation->npu != state_->npu) {
    return refuse("device memory is another NPU's");
  } else if (allocation->origin == Origin::kDevice &&
             memory.address % stand_in::kNpuPageBytes != 0) {
    return refuse("device memory is not aligned to 2 MiB");
  }
  std::lock_guard lock(state_->mutex);
  Registrations& registrations = state_->registrations;
  if (registrations.count == kMostRegions) return refuse("too many ranges are registered");
  const uint64_t backing = allocation->backing + (memory.address - allocation->address);
  registrations.regions[registrations.count] = {memory.address, memory.size, backing,
                                                type == MEM_DEVICE};
  registrations.count += 1;
  handle = reinterpret_cast<void*>(memory.address);
  return 0;
}

Status AdxlEngine::DeregisterMem(void* handle) {
  const Status status = state_->check_context();
  if (status != 0) return status;
  std::lock_guard lock(state_->mutex);
  Registrations& registrations = state_->registrations;
  const auto has_handle = [&](const Region& region) {
    return region.address == reinterpret_cast<uint64_t>(handle);
  };
  Region* end = std::remove_if(registrations.regions, registrations.regions + registrations.count,
                               has_handle);
  registrations.count = end - registrations.regions;
  return 0;
}

Status AdxlEngine::Connect(const ge::AscendString& peer, int32_t timeout_ms) {
  const Status status = state_->check_context();
  if (status != 0) return status;
  const SocketAddress address = parse(peer.text());
  if (!address) return refuse("the peer's name is not an IP address and port");
  Registrations remote;
  const bool is_answered = receive_registrations(*address, timeout_ms, remote);
  if (!is_answered) return kFailed;
  std::lock_guard lock(state_->mutex);
  state_->connections[peer.text()] = {state_->registrations, remote};
  return 0;
}

Status AdxlEngine::Disconnect(const ge::AscendString& peer, int32_t) {
  const Status status = state_->check_context();
  if (status != 0) return status;
  std::lock_guard lock(state_->mutex);
  const size_t erased = state_->connections.erase(peer.text());
  return erased == 1 ? 0 : kNotConnected;
}

Status AdxlEngine::TransferSync(const ge::AscendString& peer, TransferOp operation,
                                const std::vector<TransferOpDesc>& pieces, int32_t timeout_ms) {
  Status status = state_->check_context();
  if (status != 0) return status;
  status = state_->transfer(peer.text(), operation, pieces);
  if (!state_->connects_itself) return status;
  if (status == kNotConnected) {
    status = Connect(peer, timeout_ms);
    if (status == 0) status = state_->transfer(peer.text(), operation, pieces);
  }
  if (status != 0) Disconnect(peer, timeout_ms);
  return status;
}

Status AdxlEngine::State::transfer(const std::string& peer, TransferOp operation,
                                   const std::vector<TransferOpDesc>& pieces) {
  std::lock_guard lock(mutex);
  const auto found = connections.find(peer);
  if (found == connections.end()) return kNotConnected;
  const Connection& connection = found->second;
  for (const TransferOpDesc& piece : pieces) {
    const auto local = find(connection.local, piece.local, piece.size);
    const auto remote = find(connection.remote, piece.remote, piece.size);
    if (!local && registrations.find(piece.local, piece.size)) {
      return refuse("local memory was registered after connecting");
    }
    if (!local) return refuse("local memory is not registered");
    if (!remote) return refuse("remote memory is not registered");
    const iovec here = bytes_of(*local, piece.local, piece.size);
    const iovec there = bytes_of(*remote, piece.remote, piece.size);
    const auto copy = operation == WRITE ? process_vm_writev : process_vm_readv;
    const ssize_t copied = copy(connection.remote.pid, &here, 1, &there, 1, 0);
    if (copied != static_cast<ssize_t>(piece.size)) return kFailed;
    stand_in::log(std::string("moved ") + (operation == WRITE ? "write " : "read ") +
                  (local->on_device ? "device " : "host ") + std::to_string(piece.local) + " " +
                  std::to_string(piece.size));
  }
  return 0;
}

}  // namespace adxl
