// Python bindings of the master's tables. No call releases the GIL, which is their only lock.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/vector.h>

#include "kvpool_server/master/native/observe/diagnosis.h"
#include "kvpool_client/_common/protocol/native/packed.h"
#include "kvpool_server/master/native/observe/audit.h"
#include "kvpool_server/master/native/observe/scores.h"
#include "kvpool_server/master/native/table.h"

namespace nb = nanobind;
using namespace kvpool;

namespace {

using Slots = std::vector<uint16_t>;

NamespaceId to_id(const nb::bytes& id) { return unpack<NamespaceId>(id).at(0); }

nb::tuple to_python(const Answer& answer) {
  return nb::make_tuple(pack(answer.outcomes), pack(answer.tickets), pack(answer.extents),
                        answer.nodes);
}

void bind_totals(nb::module_& m) {
  nb::class_<Totals>(m, "Totals")
      .def_ro("evicted_blocks", &Totals::evicted_blocks)
      .def_ro("abandoned_blocks", &Totals::abandoned_blocks)
      .def_ro("lost_blocks", &Totals::lost_blocks)
      .def_ro("corrupt_blocks", &Totals::corrupt_blocks)
      .def_ro("recovered_blocks", &Totals::recovered_blocks)
      .def_ro("stored_bytes", &Totals::stored_bytes)
      .def_ro("spared_bytes", &Totals::spared_bytes)
      .def_ro("located_bytes", &Totals::located_bytes);

  nb::class_<MoveTotals>(m, "MoveTotals")
      .def_ro("copied_bytes", &MoveTotals::copied_bytes)
      .def_ro("failed_blocks", &MoveTotals::failed_blocks)
      .def_ro("unsaved_blocks", &MoveTotals::unsaved_blocks)
      .def_ro("memory_evictions", &MoveTotals::memory_evictions)
      .def_ro("disk_evictions", &MoveTotals::disk_evictions);
}

void bind_requests(nb::class_<Table>& table) {
  table.def("abandon_writer", &Table::abandon_writer)
      .def("lookup", [](Table& self, nb::bytes id,
                        nb::bytes keys) { return pack(self.lookup(to_id(id), view_keys(keys))); })
      .def("score",
           [](Table& self, nb::bytes id, nb::bytes keys, nb::bytes item_id, nb::bytes item_keys,
              const std::vector<Slots>& hosts) {
             Scorer scorer(self, hosts);
             const auto [length, counts] = scorer.prefix(to_id(id), view_keys(keys));
             return nb::make_tuple(length, counts,
                                   pack(scorer.each(to_id(item_id), view_keys(item_keys))));
           })
      .def("locate",
           [](Table& self, nb::bytes id, nb::bytes keys, Slots local) {
             return to_python(self.locate(to_id(id), view_keys(keys), local));
           })
      .def("reserve",
           [](Table& self, nb::bytes id, nb::bytes keys, nb::bytes sizes, nb::bytes parent,
              std::pair<uint64_t, uint64_t> writer, uint32_t lease_ms, Slots local) {
             std::optional<Key> parent_key;
             if (parent.size()) parent_key = view_keys(parent)[0];
             return to_python(self.reserve(to_id(id), view_keys(keys), unpack<uint32_t>(sizes),
                                           parent_key, {writer.first, writer.second}, lease_ms, local));
           })
      .def("commit",
           [](Table& self, nb::bytes id, nb::bytes keys, nb::bytes write_ids, nb::bytes written) {
             return pack(self.commit(to_id(id), view_keys(keys), unpack<uint64_t>(write_ids),
                                     unpack<uint8_t>(written)));
           })
      .def("drop", [](Table& self, nb::bytes id, nb::bytes keys, nb::bytes tickets) {
        self.drop(to_id(id), view_keys(keys), unpack<Ticket>(tickets));
      });
}

void bind_nodes(nb::class_<Table>& table) {
  table.def("is_vacant", &Table::is_vacant)
      .def("add_node", &Table::add_node, nb::arg("slot"), nb::arg("capacity_bytes"),
           nb::arg("is_disk") = false)
      .def("set_node_up", &Table::set_node_up)
      .def("set_node_open", &Table::set_node_open)
      .def("remove_node", &Table::remove_node)
      .def("empty_node", &Table::empty_node)
      .def("save_all", &Table::save_all)
      .def("is_emptying", &Table::is_emptying)
      .def("pair_nodes", [](Table& self, uint16_t one, uint16_t other) {
        self.moves.neighbours[one] = other, self.moves.neighbours[other] = one;
      })
      .def("usage",
           [](Table& self, uint16_t node) {
             const Segment& segment = self.segment(node);
             const Allocator& allocator = segment.allocator;
             return nb::make_tuple(segment.blocks, allocator.capacity() - allocator.free_bytes(),
                                   segment.unfinished);
           })
      .def("recover",
           [](Table& self, uint16_t node, nb::bytes records, nb::bytes purged) {
             self.recover(node, unpack<Record>(records), unpack<uint8_t>(purged));
           })
      .def("trust_recovered",
           [](Table& self, bool on) { self.memory.trusts_recovered = self.disk.trusts_recovered = on; })
      .def("open_log", [](Table& self, uint16_t node) { self.logs.open(node); })
      .def("log_size", [](Table& self, uint16_t node) { return self.logs.size(node); })
      .def("take_log",
           [](Table& self, uint16_t node, size_t most) { return pack(self.logs.take(node, most)); })
      .def("plan_copies",
           [](Table& self) {
             nb::list jobs;
             for (const Job& job : self.moves.plan(self.now_ms))
               jobs.append(nb::make_tuple(job.number, job.from, job.to, pack(job.source_ranges),
                                          pack(job.target_ranges)));
             return jobs;
           })
      .def("finish_copy", [](Table& self, uint64_t number, uint16_t to, bool is_copied) {
        self.moves.finish(number, to, is_copied);
      });
}

void bind_namespaces(nb::class_<Table>& table) {
  table.def("purge_namespace", [](Table& self, nb::bytes id) { self.purge_namespace(to_id(id)); })
      .def("purge_keys", [](Table& self, nb::bytes id,
                            nb::bytes keys) { self.purge_keys(to_id(id), view_keys(keys)); })
      .def("set_cap", [](Table& self, nb::bytes id, uint64_t bytes) { self.set_cap(to_id(id), bytes); })
      .def("forget_cap", [](Table& self, nb::bytes id) { self.forget_cap(to_id(id)); })
      .def("shares",
           [](Table& self) {
             nb::dict shares;
             for (const auto& [id, name] : self.names.numbers()) {
               const Caps::Share &memory = self.memory.caps[name], &disk = self.disk.caps[name];
               if (memory.blocks || disk.blocks)
                 shares[nb::bytes(id.data(), id.size())] =
                     nb::make_tuple(memory.blocks, memory.bytes, disk.blocks, disk.bytes);
             }
             return shares;
           })
      .def("record_changes", &Table::record_changes)
      .def("take_changes", [](Table& self) { return pack(self.take_changes()); });
}

void bind_misses(nb::module_& m, nb::class_<Table>& table) {
  nb::enum_<Reason>(m, "Reason")
      .value("never_stored", Reason::kNeverStored)
      .value("evicted", Reason::kEvicted)
      .value("write_abandoned", Reason::kAbandoned)
      .value("node_down", Reason::kNodeDown)
      .value("purged", Reason::kPurged)
      .value("checksum", Reason::kCorrupt)
      .value("write_refused", Reason::kRefused)
      .value("write_unfinished", Reason::kUnfinished)
      .value("other_namespace", Reason::kOtherNamespace)
      .value("present", Reason::kPresent);
  table
      .def("diagnose",
           [](Table& self, nb::bytes id, nb::bytes keys, nb::bytes others, bool is_chain) {
             const auto other_ids = unpack<NamespaceId>(others);
             nb::list rows;
             for (auto& f : Diagnosis(self, to_id(id), view_keys(keys), other_ids).findings(is_chain))
               rows.append(nb::make_tuple(f.reason, f.count, f.age_s, f.node, f.other));
             return rows;
           })
      .def("note_refused",
           [](Table& self, nb::bytes id, nb::bytes keys) {
             const NamespaceId space = to_id(id);
             for (const Key& key : view_keys(keys)) self.departures.add(space, key, Reason::kRefused);
           })
      .def("take_evictions", [](Table& self) {
        nb::list rows;
        for (uint32_t name = 0; name < self.names.end(); ++name)
          if (const uint64_t count = std::exchange(self.memory.caps[name].evictions, 0))
            rows.append(nb::make_tuple(nb::bytes(self.names.id(name).data(), sizeof(NamespaceId)), count));
        return rows;
      });
}

}  // namespace

NB_MODULE(_table, m) {
  nb::set_leak_warnings(false);  // Daemon threads may hold objects when Python exits.
  bind_totals(m);
  nb::enum_<Policy>(m, "Policy").value("lru", Policy::kLru).value("adaptive", Policy::kAdaptive);
  nb::enum_<Purpose>(m, "Purpose")
      .value("save", Purpose::kSave)
      .value("restore", Purpose::kRestore)
      .value("spread", Purpose::kSpread)
      .value("drain", Purpose::kDrain);

  nb::class_<Table> table(m, "Table");
  table.def(nb::init<uint64_t, Policy>(), nb::arg("seed"), nb::arg("policy") = Policy::kLru)
      .def_rw("client_cap_bytes", &Table::client_cap_bytes)
      .def_rw("default_cap_bytes", &Table::default_cap_bytes)
      .def_ro("totals", &Table::totals)
      .def_ro("is_purging", &Table::is_purging)
      .def_prop_ro("move_totals", [](Table& self) { return self.moves.totals; })
      .def_prop_ro("leased_blocks", [](Table& self) { return self.memory.leases.count(); })
      .def_prop_ro("entries", [](Table& self) { return self.memory.index.size() + self.disk.index.size(); })
      .def_prop_ro("estimated_hit_rates", [](Table& self) { return self.estimate().hit_rates(); })
      .def_prop_ro("has_work", [](Table& self) { return self.is_sweeping() || self.moves.can_plan(); })
      .def("advance", &Table::advance)
      .def("audit", [](Table& self) { audit(self); })
      .def("sweep", &Table::sweep);
  bind_requests(table);
  bind_nodes(table);
  bind_namespaces(table);
  bind_misses(m, table);
}
