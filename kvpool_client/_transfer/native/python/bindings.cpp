// The Python bindings of the data plane. kvpool_client/_native.pyi documents them.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "../transports/disk.h"
#include "../transports/mooncake_nic.h"
#include "../transports/shm.h"
#include "transfer.h"

namespace kvpool {
namespace {

// The structs below are what Python's objects hold. Each wraps a shared pointer that C++ made,
// since one made by nanobind takes the GIL when it is released.

// Python's Pending.
struct PythonPending {
  std::shared_ptr<Pending> pending;
};

// Python's Call, which is a Pending whose pointer is to a Call.
struct PythonCall : PythonPending {
  Call& call() const { return static_cast<Call&>(*pending); }
};

// Python's CallQueue.
struct PythonCallQueue {
  ProcessLocal<CallQueue> calls{std::make_shared<CallQueue>()};
};

// Python's DataPlane.
struct PythonPlane {
  ProcessLocal<DataPlane> plane;
};

// Python's Link, with what it needs to make a transport.
struct PythonLink {
  ProcessLocal<Link> link;
  Resources& resources;  // The link keeps it alive.

  template <class Kind, class... Arguments>
  void open(Arguments&&... arguments) const {
    link->open(std::make_shared<Kind>(resources, std::forward<Arguments>(arguments)...));
  }
};

using Ranges = std::vector<std::pair<uint64_t, uint64_t>>;

std::vector<Extent> extents(const Ranges& ranges) {
  std::vector<Extent> result;
  for (auto [address, size] : ranges) result.push_back({address, size});
  return result;
}

void bind_calls(nb::module_& m) {
  nb::class_<PythonPending>(m, "Pending");

  nb::class_<PythonCall, PythonPending>(m, "Call")
      .def("__init__", [](PythonCall* self) { new (self) PythonCall{{std::make_shared<Call>()}}; })
      .def_prop_ro("name", [](PythonCall& self) { return self.call().name; })
      .def_prop_ro("arguments", [](PythonCall& self) { return self.call().arguments; })
      .def("finish", [](PythonCall& self, bool succeeded) { self.call().finish(succeeded); });

  using Queue = PythonCallQueue;
  nb::class_<Queue>(m, "CallQueue")
      .def(nb::init<>())
      .def_prop_ro("is_closed", [](Queue& self) { return self.calls->is_closed(); })
      .def("add", [](Queue& self, std::string name) { self.calls->add(std::move(name), {}); })
      .def("take",
           [](Queue& self, double timeout_s) -> std::optional<PythonCall> {
             const GilReleased no_gil;
             std::shared_ptr<Call> call = self.calls->take(duration(timeout_s));
             if (!call) return std::nullopt;
             return PythonCall{{std::move(call)}};
           })
      .def("close", [](Queue& self) { self.calls->close(); });
}

void bind_devices(nb::module_& m) {
  nb::class_<Device>(m, "Device");

  nb::class_<CudaDevice, Device> cuda(m, "CudaDevice");
  cuda.attr("DEVICE_BYTES") = CudaDevice::kDeviceBytes;
  cuda.def("record_event",
           [](CudaDevice& self, uintptr_t stream) {
             return PythonPending{self.record_event(reinterpret_cast<cuda::Handle>(stream))};
           })
      .def("release", &CudaDevice::release, NoGil());

  nb::class_<PortableDevice, Device> portable(m, "PortableDevice");
  using HostBuffer = PortableDevice::HostBuffer;
  portable.attr("HOST_BUFFER_COUNT") = PortableDevice::kBufferCount;
  portable.attr("HOST_BUFFER_BYTES") = sizeof(HostBuffer);
  portable.attr("DATA_BYTES") = PortableDevice::kDataBytes;
  const auto column_at = [](size_t offset) {
    return (offset - sizeof(HostBuffer::data)) / sizeof(HostBuffer::rows);
  };
  portable.attr("COLUMN_COUNT") = column_at(sizeof(HostBuffer));
  portable.attr("ROWS_COLUMN") = column_at(offsetof(HostBuffer, rows));
  portable.attr("MASKS_COLUMN") = column_at(offsetof(HostBuffer, masks));
  portable.attr("STEPS_COLUMN") = column_at(offsetof(HostBuffer, steps));
  portable.attr("PRODUCTS_COLUMN") = column_at(offsetof(HostBuffer, products));
  portable.attr("WORDS_COLUMN") = column_at(offsetof(HostBuffer, words));
  portable.attr("MAX_CELLS") = PortableDevice::kMaxCells;
  portable.attr("MAX_CELL_BYTES") = kLargestTileBytes;
}

void bind_links(nb::module_& m) {
  nb::class_<Nic>(m, "Nic")
      .def_prop_ro("is_busy", &Nic::is_busy)
      .def("set_registered",
           [](Nic& self, Ranges ranges) { self.set_registered(extents(ranges)); });

  using Self = PythonLink;
  nb::class_<Self>(m, "Link")
      .def("open_shm", [](Self& self, std::string path) { self.open<ShmTransport>(path); })
      .def("open_tcp",
           [](Self& self, std::string host, uint16_t port) { self.open<TcpTransport>(host, port); })
      .def("open_disk",
           [](Self& self, std::string host, uint16_t port, std::string socket_path) {
             self.open<DiskTransport>(host, port, socket_path);
           })
      .def("open_nic",
           [](Self& self, Nic& nic, std::string host, uint16_t port, std::string transfer_engine,
              uint64_t base) {
             self.open<NicTransport>(nic, NicAddress{host, port, transfer_engine, base});
           })
      .def("open_memory",
           [](Self& self, uint64_t size, Ranges checksum_only) {
             const std::shared_ptr<HostMemory> memory = HostMemory::map(-1, size);
             self.open<MemoryTransport>(memory, Regions(extents(checksum_only)));
             return uintptr_t(memory->address);
           })
      .def_prop_ro("is_open", [](Self& self) { return self.link->is_open(); })
      .def_prop_ro("is_closed", [](Self& self) { return self.link->is_closed(); })
      .def_prop_ro("pinned_bytes", [](Self& self) { return self.link->pinned_bytes(); })
      .def("is_idle",
           [](Self& self, double idle_s) {
             return self.link->is_idle(Clock::now() - duration(idle_s));
           })
      .def("take_usage",
           [](Self& self, bool is_put, double min_busy_s) -> nb::object {
             const auto usage = self.link->take_usage(is_put, duration(min_busy_s));
             if (!usage) return nb::none();
             const double busy_s = std::chrono::duration<double>(usage->busy).count();
             return nb::make_tuple(busy_s, usage->bytes, usage->tasks);
           })
      .def("pin_for", [](Self& self, Device& device) { self.link->pin_for(device); })
      .def("close", [](Self& self) { self.link->close(); }, NoGil());
}

void start(PythonPlane& self, PythonTransfer& transfer,
           std::map<uint16_t, PythonLink*> python_links, Device* device,
           PythonPending* queued_work) {
  LinksBySlot& links = *transfer.links.shared();
  for (const auto& [slot, link] : python_links) links[slot] = link->link.shared();
  transfer.is_started = true;
  if (device)
    self.plane->start(transfer.transfer.shared(), links, *device, queued_work->pending);
  else
    self.plane->start(transfer.transfer.shared(), links);
}

void bind_plane(nb::module_& m) {
  using Self = PythonPlane;
  const auto owned_by_plane = nb::rv_policy::reference_internal;
  nb::class_<Self>(m, "DataPlane")
      .def("__init__",
           [](Self* self, int thread_count, double timeout_s) {
             new (self)
                 Self{ProcessLocal(std::make_shared<DataPlane>(thread_count, duration(timeout_s)))};
           })
      .def("add_link",
           [](Self& self, std::string name, uint64_t segment_id) {
             return PythonLink{ProcessLocal(self.plane->add_link(name, segment_id)),
                               self.plane->resources()};
           })
      .def(
          "add_cuda_device",
          [](Self& self, std::string library, int ordinal, std::string ptx) -> CudaDevice& {
            const GilReleased no_gil;
            return self.plane->add_cuda_device(library, ordinal, ptx);
          },
          owned_by_plane)
      .def(
          "add_portable_device",
          [](Self& self, uintptr_t buffers, PythonCallQueue& queue) -> PortableDevice& {
            return self.plane->add_portable_device(
                reinterpret_cast<PortableDevice::HostBuffer*>(buffers), queue.calls.shared());
          },
          owned_by_plane)
      .def(
          "add_mooncake_nic",
          [](Self& self, uintptr_t staging, uint64_t size, std::string module_path,
             uintptr_t transfer_engine, nb::bytes request_tail) -> Nic& {
            return self.plane->add_nic(std::make_unique<MooncakeNic>(
                self.plane->resources().workers,
                std::make_shared<HostMemory>(pointer(staging), size),
                MooncakeApi(module_path, pointer(transfer_engine)), unpack<uint8_t>(request_tail)));
          },
          owned_by_plane)
      .def(
          "add_python_nic",
          [](Self& self, uintptr_t staging, uint64_t size, PythonCallQueue& queue) -> Nic& {
            return self.plane->add_nic(std::make_unique<PythonNic>(
                self.plane->resources().workers,
                std::make_shared<HostMemory>(pointer(staging), size), queue.calls.shared()));
          },
          owned_by_plane)
      .def("start", start, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("prune",
           [](Self& self, double idle_s) { self.plane->prune(Clock::now() - duration(idle_s)); })
      .def("take_problems", [](Self& self) { return self.plane->resources().problems.take(); })
      .def("close", [](Self& self) { self.plane->close(); }, NoGil());
}

}  // namespace

void bind_data_plane(nb::module_& m) {
  m.attr("KERNEL") = kBestKernel == sum_portable ? "portable" : "avx2";
  m.attr("CHECKSUM_BYTES") = kChecksumBytes;
  m.attr("CHECKSUM_WORD_BYTES") = kChecksumWordBytes;
  m.attr("CHECKSUM_HALF_BITS") = kChecksumHalfBits;
  m.attr("RESULT_NO_TICKET") = int(Result::kNoTicket);
  m.attr("RESULT_MOVED") = int(Result::kMoved);
  m.attr("RESULT_CORRUPT") = int(Result::kCorrupt);
  m.attr("RESULT_FAILED") = int(Result::kFailed);
  bind_values(m);
  bind_transfer(m);
  bind_calls(m);
  bind_devices(m);
  bind_links(m);
  bind_plane(m);
}

}  // namespace kvpool
