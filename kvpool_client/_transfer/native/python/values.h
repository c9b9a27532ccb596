// The bindings of Layout and Values, which say where the caller's blocks lie.
#pragma once

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "../blocks/transfer.h"
#include "interpreter.h"
#include "kvpool_client/_common/protocol/native/packed.h"

namespace kvpool {

// What Python's Layout holds: a shared pointer that C++ made. One made by nanobind would take the
// GIL when it is released.
struct LayoutHandle {
  std::shared_ptr<const Layout> layout;
};

// The values of one call. It keeps their memory alive, which a Transfer does not: a transfer may
// end on a thread that must not wait for the GIL.
class Values {
 public:
  Values() = default;
  Values(const Values&) = delete;
  ~Values() {
    for (Py_buffer& buffer : buffers_) PyBuffer_Release(&buffer);
  }

  static Values* of_objects(nb::list objects, bool writable, nb::callable adapt,
                            uint64_t max_block_bytes) {
    auto result = std::make_unique<Values>();
    std::vector<Run> runs;
    for (nb::handle value : objects) {
      runs.clear();
      if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()))
        for (nb::handle piece : value) runs.push_back(result->open_piece(piece, writable, adapt));
      else
        runs.push_back(result->open_piece(value, writable, adapt));
      result->add(runs, max_block_bytes);
    }
    return result.release();
  }

  static Values* of_addresses(const std::vector<std::vector<uint64_t>>& addresses,
                              const std::vector<std::vector<uint64_t>>& sizes,
                              uint64_t max_block_bytes, nb::object device) {
    const auto count = &std::vector<uint64_t>::size;
    if (!std::ranges::equal(addresses, sizes, {}, count, count))
      throw std::invalid_argument("each piece needs one address and one size");
    auto result = std::make_unique<Values>();
    result->device_ = device;
    for (size_t row = 0; row < addresses.size(); ++row) {
      std::vector<Run> runs;
      for (size_t i = 0; i < sizes[row].size(); ++i)
        runs.push_back({addresses[row][i], 0, sizes[row][i]});
      result->add(runs, max_block_bytes);
    }
    return result.release();
  }

  static Values* of_blocks(LayoutHandle& layout, nb::bytes block_ids, uint64_t count,
                           nb::object owner, nb::object device) {
    auto result = std::make_unique<Values>();
    for (uint64_t block : unpack<uint64_t>(block_ids)) {
      if (block >= count)
        throw std::out_of_range("there is no block " + std::to_string(int64_t(block)) +
                                "; the cache has 0 to " + std::to_string(count - 1));
      result->values_.push_back({layout.layout, block});
    }
    result->owners_.push_back(owner);
    result->device_ = device;
    return result.release();
  }

  const std::vector<Value>& values() const { return values_; }
  nb::object device() const { return device_; }

 private:
  void add(const std::vector<Run>& runs, uint64_t max_block_bytes) {
    uint64_t size = 0;
    for (const Run& run : runs) size += std::min(run.size, UINT64_MAX - size);
    if (size > max_block_bytes)
      throw std::invalid_argument("value " + std::to_string(values_.size()) + " is " +
                                  std::to_string(size) + " bytes, and the limit for a block is " +
                                  std::to_string(max_block_bytes) + "; split it over several keys");
    values_.push_back({std::make_shared<Layout>(runs), 0});
  }

  // Finds a piece's memory, and keeps it alive. `adapt` handles any piece that is not a plain
  // contiguous buffer.
  Run open_piece(nb::handle piece, bool writable, nb::callable& adapt) {
    Py_buffer& buffer = buffers_.emplace_back();
    const int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0);
    int error = -1;
    if (PyObject_CheckBuffer(piece.ptr())) error = PyObject_GetBuffer(piece.ptr(), &buffer, flags);
    if (!error) {
      // 'O' marks Python objects, whose bytes are pointers.
      if (!buffer.format || !std::strchr(buffer.format, 'O'))
        return {uintptr_t(buffer.buf), 0, uint64_t(buffer.len)};
      PyBuffer_Release(&buffer);
    }
    PyErr_Clear();
    buffers_.pop_back();
    auto [address, size, owner] =
        nb::cast<std::tuple<uint64_t, uint64_t, nb::object>>(adapt(piece));
    owners_.push_back(owner);
    return {address, 0, size};
  }

  std::vector<Value> values_;
  nb::object device_ = nb::none();
  std::vector<nb::object> owners_;
  std::deque<Py_buffer> buffers_;
};

inline void bind_values(nb::module_& m) {
  nb::class_<LayoutHandle>(m, "Layout")
      .def_static(
          "even",
          [](nb::bytes runs) { return LayoutHandle{std::make_shared<Layout>(unpack<Run>(runs))}; })
      .def_static("of_parts",
                  [](nb::bytes runs, nb::bytes parts, uint64_t payload_bytes, uint64_t count) {
                    return LayoutHandle{std::make_shared<Layout>(
                        unpack<Run>(runs), unpack<Part>(parts), payload_bytes, count)};
                  })
      .def_static("even_payload_bytes", Layout::even_payload_bytes)
      .def_prop_ro("payload_bytes", [](LayoutHandle& self) { return self.layout->payload_bytes(); })
      .def_prop_ro("stored_bytes", [](LayoutHandle& self) { return self.layout->stored_bytes(); });

  nb::class_<Values>(m, "Values")
      .def_static("of_objects", Values::of_objects)
      .def_static("of_addresses", Values::of_addresses, nb::arg(), nb::arg(), nb::arg(),
                  nb::arg().none())
      .def_static("of_blocks", Values::of_blocks, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
                  nb::arg().none())
      .def_prop_ro("device", &Values::device)
      .def("__len__", [](Values& self) { return self.values().size(); })
      .def("payload_bytes",
           [](Values& self, size_t row) { return self.values().at(row).layout->payload_bytes(); })
      .def_prop_ro("stored_bytes",
                   [](Values& self) {
                     uint64_t total = 0;
                     for (const Value& value : self.values()) total += value.layout->stored_bytes();
                     return total;
                   })
      .def("stored_sizes", [](Values& self) {
        std::vector<uint32_t> sizes;
        for (const Value& value : self.values()) sizes.push_back(value.layout->stored_bytes());
        return pack(sizes);
      });
}

}  // namespace kvpool
