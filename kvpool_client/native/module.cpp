// Python bindings of the agent's per-key and per-byte loops. _native.pyi documents them.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "keys.h"
#include "lane.h"
#include "packed.h"
#include "shm.h"
#include "staging.h"
#include "window.h"

namespace nb = nanobind;
using namespace kvpool;

namespace {

// Python ends a daemon thread that asks for the GIL during exit by unwinding it, which would abort
// the process from inside a destructor. Such a thread is parked instead.
struct GilReleased {
  PyThreadState* state = PyEval_SaveThread();

  ~GilReleased() {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      for (;;) pause();
    }
  }
};
using NoGil = nb::call_guard<GilReleased>;

nb::bytes pack_keys(nb::list keys, size_t longest) {
  std::vector<Key> packed;
  packed.reserve(keys.size());
  for (nb::handle key : keys) {
    if (size_t ahead = packed.size() + 16; ahead < keys.size()) {
      const char* object = reinterpret_cast<char*>(PyList_GET_ITEM(keys.ptr(), ahead));
      __builtin_prefetch(object, 1), __builtin_prefetch(object + 63);
    }
    auto name = [&] { return "key " + std::to_string(packed.size()); };
    const char* data;
    Py_ssize_t size;
    if (PyBytes_Check(key.ptr())) {
      data = PyBytes_AS_STRING(key.ptr()), size = PyBytes_GET_SIZE(key.ptr());
    } else if (PyUnicode_Check(key.ptr())) {
      if (!(data = PyUnicode_AsUTF8AndSize(key.ptr(), &size))) throw nb::python_error();
    } else {
      throw nb::type_error(
          (name() + " is of type " + Py_TYPE(key.ptr())->tp_name + "; pass bytes or str").c_str());
    }
    if (size_t(size) > longest)
      throw std::invalid_argument(name() + " is " + std::to_string(size) +
                                  " bytes long, and the limit is " + std::to_string(longest) +
                                  "; pass a digest of it instead");
    packed.push_back(to_key(data, size));
  }
  return pack(packed);
}

// A list of `names[code]`, for each byte of `codes`.
nb::list name_codes(nb::bytes codes, nb::tuple names) {
  const std::string_view all(codes.c_str(), codes.size());
  auto list = nb::steal<nb::list>(PyList_New(all.size()));
  for (size_t i = 0; i < all.size(); ++i) {
    size_t code = uint8_t(all[i]);
    if (code >= names.size()) throw std::invalid_argument("the master sent an unknown outcome");
    PyList_SET_ITEM(list.ptr(), i, Py_NewRef(PyTuple_GET_ITEM(names.ptr(), code)));
  }
  return list;
}

// The first `width` bytes of each record whose byte in `rows` is set.
nb::bytes select_rows(nb::bytes records, nb::bytes rows, size_t width) {
  const size_t stride = rows.size() ? records.size() / rows.size() : width;
  if (stride < width) throw std::invalid_argument("there are fewer records than rows");
  const char *from = records.c_str(), *chosen = rows.c_str();
  std::string taken;
  taken.reserve(rows.size() * width);
  for (size_t i = 0, count = rows.size(); i < count; ++i)
    if (chosen[i]) taken.append(from + i * stride, width);
  return nb::bytes(taken.data(), taken.size());
}

// `codes`, with the next of `updates` wherever `rows` is set.
nb::bytes replace_rows(nb::bytes codes, nb::bytes rows, nb::bytes updates) {
  std::string result(codes.c_str(), codes.size());
  const std::string_view chosen(rows.c_str(), rows.size()), news(updates.c_str(), updates.size());
  for (size_t i = 0, next = 0; i < chosen.size(); ++i)
    if (chosen[i]) result.at(i) = news.at(next++);
  return nb::bytes(result.data(), result.size());
}

// The values of one call. It keeps their memory alive, which a Transfer does not: a transfer may
// end on a thread that must not wait for the GIL.
struct Values {
  std::vector<Value> values;
  std::vector<nb::object> owners;
  std::deque<Py_buffer> buffers;

  Values() = default;
  Values(const Values&) = delete;
  ~Values() {
    for (Py_buffer& buffer : buffers) PyBuffer_Release(&buffer);
  }

  Run open_piece(nb::handle piece, bool writable, nb::callable& adapt) {
    Py_buffer& buffer = buffers.emplace_back();
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0);
    if (PyObject_CheckBuffer(piece.ptr()) && !PyObject_GetBuffer(piece.ptr(), &buffer, flags)) {
      // 'O' marks Python objects, whose bytes are pointers.
      if (!buffer.format || !std::strchr(buffer.format, 'O'))
        return {uintptr_t(buffer.buf), 0, uint64_t(buffer.len)};
      PyBuffer_Release(&buffer);
    }
    PyErr_Clear();
    buffers.pop_back();
    auto [address, size, owner] = nb::cast<std::tuple<uint64_t, uint64_t, nb::object>>(adapt(piece));
    owners.push_back(owner);
    return {address, 0, size};
  }
};

std::unique_ptr<Values> from_objects(nb::list objects, bool writable, nb::callable adapt,
                                     uint64_t largest) {
  auto result = std::make_unique<Values>();
  std::vector<Run> runs;
  for (nb::handle value : objects) {
    runs.clear();
    if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()))
      for (nb::handle piece : value) runs.push_back(result->open_piece(piece, writable, adapt));
    else
      runs.push_back(result->open_piece(value, writable, adapt));
    uint64_t size = 0;
    for (const Run& run : runs) size += run.size;
    if (size > largest)
      throw std::invalid_argument("value " + std::to_string(result->values.size()) + " is " +
                                  std::to_string(size) + " bytes, and the limit for a block is " +
                                  std::to_string(largest) + "; split it over several keys");
    result->values.push_back({std::make_shared<Layout>(runs), 0});
  }
  return result;
}

// Handles around shared pointers that C++ made. Those made by nanobind take the GIL to let go.
struct LayoutHandle {
  std::shared_ptr<const Layout> layout;
};

struct TransferHandle {
  std::shared_ptr<Transfer> transfer;
  nb::object values;
};

Clock::duration duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

struct LaneHandle {
  std::shared_ptr<Health> health;  // Of a TCP lane.
  std::unique_ptr<Lane> lane;
};

uint8_t* pointer(uint64_t address) { return reinterpret_cast<uint8_t*>(address); }

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Daemon threads may hold objects when Python exits.
  m.attr("KERNEL") = kBestKernel == sum_portable ? "portable" : "avx2";
  m.def("pack_keys", pack_keys);
  m.def("name_codes", name_codes);
  m.def("select_rows", select_rows);
  m.def("replace_rows", replace_rows);

  nb::class_<LayoutHandle>(m, "Layout")
      .def_static("even",
                  [](nb::bytes runs) {
                    return LayoutHandle{std::make_shared<Layout>(unpack<Run>(runs))};
                  })
      .def_static("of_parts",
                  [](nb::bytes runs, nb::bytes parts, uint64_t payload_bytes, uint64_t count) {
                    return LayoutHandle{std::make_shared<Layout>(
                        unpack<Run>(runs), unpack<Part>(parts), payload_bytes, count)};
                  })
      .def_static("even_payload_bytes", Layout::even_payload_bytes)
      .def_prop_ro("parts", [](LayoutHandle& self) { return pack(self.layout->parts()); })
      .def_prop_ro("payload_bytes", [](LayoutHandle& self) { return self.layout->payload_bytes(); })
      .def_prop_ro("stored_bytes", [](LayoutHandle& self) { return self.layout->stored_bytes(); });

  nb::class_<Values>(m, "Values")
      .def_static("of_objects",
                  [](nb::list objects, bool writable, nb::callable adapt, uint64_t largest) {
                    return from_objects(objects, writable, adapt, largest).release();
                  })
      .def_static("of_blocks",
                  [](LayoutHandle& layout, nb::bytes block_ids, uint64_t count, nb::object owner) {
                    auto result = std::make_unique<Values>();
                    for (uint64_t block : unpack<uint64_t>(block_ids)) {
                      if (block >= count)
                        throw std::out_of_range("there is no block " + std::to_string(int64_t(block)) +
                                                "; the cache has 0 to " + std::to_string(count - 1));
                      result->values.push_back({layout.layout, block});
                    }
                    result->owners.push_back(owner);
                    return result.release();
                  })
      .def("__len__", [](Values& self) { return self.values.size(); })
      .def("payload_bytes",
           [](Values& self, size_t row) { return self.values.at(row).layout->payload_bytes(); })
      .def_prop_ro("stored_bytes",
                   [](Values& self) {
                     uint64_t total = 0;
                     for (const Value& value : self.values) total += value.layout->stored_bytes();
                     return total;
                   })
      .def("stored_sizes", [](Values& self) {
        std::vector<uint32_t> sizes;
        for (const Value& value : self.values) sizes.push_back(value.layout->stored_bytes());
        return pack(sizes);
      });

  nb::class_<Task>(m, "Task")
      .def_prop_ro("staging_bytes", [](Task& self) { return total_bytes(self.slices); })
      .def("plan",
           [](Task& self, uint64_t slot, uint64_t remote_base, nb::bytes registered) {
             std::vector<Extent> regions = unpack<Extent>(registered);
             GilReleased no_gil;
             Plan p = plan(self, pointer(slot), remote_base, regions);
             return std::tuple(p.local, p.remote, p.sizes, p.staged_bytes);
           })
      .def("scatter", [](Task& self, uint64_t slot) { scatter(self, pointer(slot)); }, NoGil())
      .def("finish", [](Task& self, bool ok) { self.transfer->finish(self.slices, ok); }, NoGil());

  using T = TransferHandle;
  nb::class_<T>(m, "Transfer")
      .def("__init__",
           [](T* self, bool is_put, uint64_t seed, nb::bytes keys, nb::bytes tickets,
              nb::bytes extents, nb::object values) {
             new (self) T{std::make_shared<Transfer>(is_put, seed, view_keys(keys),
                                                     unpack<Ticket>(tickets), unpack<Extent>(extents),
                                                     nb::cast<Values&>(values).values),
                          values};
           })
      .def_prop_ro("is_put", [](T& self) { return self.transfer->is_put; })
      .def_prop_ro("done", [](T& self) { return self.transfer->done(); })
      .def_prop_ro("cancelled", [](T& self) { return self.transfer->cancelled(); })
      .def_prop_ro("seconds", [](T& self) { return self.transfer->seconds(); })
      .def("nodes",
           [](T& self) {
             std::vector<uint16_t> nodes;
             for (const auto& [node, _] : self.transfer->slices_by_node()) nodes.push_back(node);
             return nodes;
           })
      .def("split", [](T& self, uint16_t node, uint64_t n) { return split(self.transfer, node, n); })
      .def("fail",
           [](T& self, uint16_t node) {
             self.transfer->finish(self.transfer->slices_by_node().at(node), false);
           })
      .def("seal", [](T& self) { self.transfer->seal(); })
      .def("cancel", [](T& self) { self.transfer->cancel(); })
      .def("wait", [](T& self) { self.transfer->wait(); }, NoGil())
      .def("results", [](T& self) { return pack(self.transfer->results()); })
      .def("tally", [](T& self, uint16_t node) { return self.transfer->tally(node); });

  nb::class_<LaneHandle>(m, "Lane")
      .def_static("shm",
                  [](uint64_t address, uint64_t size, int threads) {
                    auto self = std::make_unique<LaneHandle>();
                    self->lane = std::make_unique<Lane>(ShmCarrier{pointer(address), size}, threads,
                                                        ShmCarrier::kTaskBytes);
                    return self.release();
                  })
      .def_static("tcp",
                  [](std::string host, uint16_t port, uint64_t segment_id, double timeout_s,
                     int threads, uint64_t task_bytes) {
                    auto self = std::make_unique<LaneHandle>();
                    self->health = std::make_shared<Health>();
                    self->lane = std::make_unique<Lane>(
                        TcpCarrier(host, port, segment_id, duration(timeout_s), self->health), threads,
                        task_bytes);
                    return self.release();
                  })
      .def_static("window",
                  [](std::vector<std::tuple<int, uint64_t, uint64_t>> offers, uint64_t segment_id,
                     double timeout_s) {
                    auto self = std::make_unique<LaneHandle>();
                    self->health = std::make_shared<Health>();
                    std::vector<Window> windows;
                    for (auto [socket, address, size] : offers)
                      windows.push_back({socket, pointer(address), size}), self->health->watch(socket);
                    self->lane = std::make_unique<Lane>(
                        WindowCarrier(windows, segment_id, duration(timeout_s), self->health),
                        windows.size(), WindowCarrier::kTaskBytes);
                    return self.release();
                  })
      .def_prop_ro("broken", [](LaneHandle& self) { return self.health && self.health->broken(); })
      .def("submit", [](LaneHandle& self, T& t, uint16_t node) { self.lane->submit(t.transfer, node); })
      .def("close", [](LaneHandle& self) { self.lane->close(); }, NoGil());
}
