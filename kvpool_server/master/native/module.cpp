// Python bindings of the master's tables. No call releases the GIL, which is their only lock.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/vector.h>

#include "kvpool_client/native/packed.h"
#include "table.h"

namespace nb = nanobind;
using namespace kvpool;

namespace {

nb::tuple to_python(const Answer& answer) {
  return nb::make_tuple(pack(answer.outcomes), pack(answer.tickets), pack(answer.extents),
                        answer.nodes);
}

}  // namespace

NB_MODULE(_table, m) {
  nb::set_leak_warnings(false);  // Daemon threads may hold objects when Python exits.

  nb::class_<Totals>(m, "Totals")
      .def_ro("evicted_blocks", &Totals::evicted_blocks)
      .def_ro("abandoned_blocks", &Totals::abandoned_blocks)
      .def_ro("lost_blocks", &Totals::lost_blocks)
      .def_ro("corrupt_blocks", &Totals::corrupt_blocks)
      .def_ro("stored_bytes", &Totals::stored_bytes)
      .def_ro("spared_bytes", &Totals::spared_bytes)
      .def_ro("located_bytes", &Totals::located_bytes);

  nb::enum_<Policy>(m, "Policy").value("lru", Policy::kLru).value("adaptive", Policy::kAdaptive);

  nb::class_<Table>(m, "Table")
      .def(nb::init<uint64_t, Policy>(), nb::arg("seed"), nb::arg("policy") = Policy::kLru)
      .def_prop_ro("totals", &Table::totals)
      .def_prop_ro("leased_blocks", &Table::leased_blocks)
      .def_prop_ro("entries", &Table::entries)
      .def_prop_ro("estimated_hit_rates", [](Table& self) { return self.estimate().hit_rates(); })
      .def("advance", &Table::advance)
      .def("add_node", &Table::add_node)
      .def("set_node_up", &Table::set_node_up)
      .def("remove_node", &Table::remove_node)
      .def("abandon_writer", &Table::abandon_writer)
      .def("usage",
           [](Table& self, uint16_t node) {
             const Segment& segment = self.segment(node);
             return nb::make_tuple(segment.blocks,
                                   segment.allocator.capacity() - segment.allocator.free_bytes());
           })
      .def("lookup", [](Table& self, uint32_t space,
                        nb::bytes keys) { return pack(self.lookup(space, view_keys(keys))); })
      .def("locate", [](Table& self, uint32_t space,
                        nb::bytes keys) { return to_python(self.locate(space, view_keys(keys))); })
      .def("reserve",
           [](Table& self, uint32_t space, nb::bytes keys, nb::bytes sizes, nb::bytes parent,
              uint64_t writer, uint32_t lease_ms, std::vector<uint16_t> preferred) {
             std::optional<Key> parent_key;
             if (parent.size()) parent_key = view_keys(parent)[0];
             return to_python(self.reserve(space, view_keys(keys), unpack<uint32_t>(sizes),
                                           parent_key, writer, lease_ms, preferred));
           })
      .def("commit",
           [](Table& self, uint32_t space, nb::bytes keys, nb::bytes write_ids, nb::bytes written) {
             return pack(self.commit(space, view_keys(keys), unpack<uint64_t>(write_ids),
                                     unpack<uint8_t>(written)));
           })
      .def("drop", [](Table& self, uint32_t space, nb::bytes keys, nb::bytes write_ids) {
        self.drop(space, view_keys(keys), unpack<uint64_t>(write_ids));
      });
}
