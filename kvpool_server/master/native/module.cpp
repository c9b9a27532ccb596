// The Python bindings of the table, which _table.pyi describes. No call releases the GIL, which is
// the table's only lock.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/vector.h>

#include "kvpool_client/_common/protocol/native/packed.h"
#include "kvpool_server/master/native/observe/audit.h"
#include "kvpool_server/master/native/observe/scores.h"
#include "kvpool_server/master/native/policy_bindings.h"
#include "kvpool_server/master/native/table.h"

namespace nb = nanobind;
using namespace kvpool;

namespace {

// What Python's Caller holds.
struct PythonCaller {
  SlotList local, slow, unreachable, sick;

  CallerSegments view() const { return {local, slow, unreachable, sick}; }
};

using kvpool::to_python;

nb::tuple to_python(const TicketBatch& batch) {
  return nb::make_tuple(pack(batch.outcomes), pack(batch.tickets), pack(batch.extents),
                        batch.slots);
}

// The values that must agree with the proto and with the nodes, so that a test can compare them.
void bind_constants(nb::module_& module) {
  nb::dict codes;
  codes["ABSENT"] = int(Outcome::kAbsent);
  codes["PRESENT"] = int(Outcome::kPresent);
  codes["GRANTED"] = int(Outcome::kGranted);
  codes["STORED"] = int(Outcome::kStored);
  codes["BUSY"] = int(Outcome::kBusy);
  codes["NO_SPACE"] = int(Outcome::kNoSpace);
  codes["TOO_LARGE"] = int(Outcome::kTooLarge);
  codes["EXPIRED"] = int(Outcome::kExpired);
  codes["TRANSFER_FAILED"] = int(Outcome::kTransferFailed);
  codes["NO_NODE"] = int(Outcome::kNoNode);
  codes["THROTTLED"] = int(Outcome::kThrottled);
  codes["OVER_CAP"] = int(Outcome::kOverCap);
  module.attr("OUTCOME_CODES") = codes;
  module.attr("DISK_ALIGNMENT_BYTES") = TieredStore::kDiskAlignmentBytes;
}

void bind_enums(nb::module_& module) {
  nb::enum_<EvictionPolicy>(module, "EvictionPolicy")
      .value("lru", EvictionPolicy::kLru)
      .value("adaptive", EvictionPolicy::kAdaptive);
  nb::enum_<NamespaceUse>(module, "NamespaceUse")
      .value("prompts", NamespaceUse::kPrompts)
      .value("checkpoints", NamespaceUse::kCheckpoints)
      .value("agent", NamespaceUse::kAgent);
  nb::enum_<CopyPurpose>(module, "CopyPurpose")
      .value("save", CopyPurpose::kToDisk)
      .value("restore", CopyPurpose::kRestore)
      .value("spread", CopyPurpose::kSpread)
      .value("drain", CopyPurpose::kDrain)
      .value("backup", CopyPurpose::kBackup);
  nb::enum_<MissReason>(module, "MissReason")
      .value("never_stored", MissReason::kNeverStored)
      .value("evicted", MissReason::kEvicted)
      .value("write_abandoned", MissReason::kAbandoned)
      .value("node_down", MissReason::kNodeDown)
      .value("purged", MissReason::kPurged)
      .value("checksum", MissReason::kCorrupt)
      .value("write_refused", MissReason::kRefused)
      .value("expired", MissReason::kExpired)
      .value("write_unfinished", MissReason::kUnfinished)
      .value("other_namespace", MissReason::kOtherNamespace)
      .value("present", MissReason::kPresent);
}

void bind_totals(nb::module_& module) {
  nb::class_<TableTotals>(module, "TableTotals")
      .def_ro("evicted_blocks", &TableTotals::evicted_blocks)
      .def_ro("abandoned_blocks", &TableTotals::abandoned_blocks)
      .def_ro("lost_blocks", &TableTotals::lost_blocks)
      .def_ro("corrupt_blocks", &TableTotals::corrupt_blocks)
      .def_ro("expired_blocks", &TableTotals::expired_blocks)
      .def_ro("recovered_blocks", &TableTotals::recovered_blocks)
      .def_ro("stored_bytes", &TableTotals::stored_bytes)
      .def_ro("spared_bytes", &TableTotals::spared_bytes)
      .def_ro("located_bytes", &TableTotals::located_bytes);
  nb::class_<CopyTotals>(module, "CopyTotals")
      .def_ro("copied_bytes", &CopyTotals::copied_bytes)
      .def_ro("failed_blocks", &CopyTotals::failed_blocks)
      .def_ro("unsaved_blocks", &CopyTotals::unsaved_blocks)
      .def_ro("memory_evictions", &CopyTotals::memory_evictions)
      .def_ro("disk_evictions", &CopyTotals::disk_evictions);
}

void bind_upkeep(nb::class_<Table>& table) {
  table.def(
      "__init__",
      [](Table* self, uint64_t seed, EvictionPolicy policy, double copy_timeout_s) {
        new (self) Table(seed, policy, uint64_t(1000 * copy_timeout_s));
      },
      nb::arg("seed"), nb::arg("policy"), nb::arg("copy_timeout_s"));
  table.def("advance", &Table::advance, nb::arg("now_ms"), nb::arg("wall_ms") = 0);
  table.def_prop_ro("has_work", &Table::has_work);
  table.def("sweep", &Table::sweep);
  table.def("audit", [](const Table& self) { audit(self); });
}

void bind_client_calls(nb::class_<Table>& table) {
  table.def("lookup", [](const Table& self, nb::bytes id, nb::bytes keys) {
    return pack(self.lookup(to_id(id), view_keys(keys)));
  });
  table.def("locate", [](Table& self, nb::bytes id, nb::bytes keys, const PythonCaller& caller) {
    return to_python(self.locate(to_id(id), view_keys(keys), caller.view()));
  });
  table.def(
      "reserve",
      [](Table& self, nb::bytes id, nb::bytes keys, nb::bytes sizes, nb::bytes parent,
         std::pair<uint64_t, uint64_t> stream_and_client, uint32_t timeout_ms,
         const PythonCaller& caller, const BlockPolicy& policy) {
        std::optional<Key> parent_key;
        if (parent.size()) parent_key = view_keys(parent)[0];
        const WriterId writer{stream_and_client.first, stream_and_client.second};
        return to_python(self.reserve(to_id(id), view_keys(keys), unpack<uint32_t>(sizes),
                                      parent_key, writer, timeout_ms, caller.view(), policy));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
      nb::arg("policy") = BlockPolicy());
  table.def("renew_leases", [](Table& self, nb::bytes id, nb::bytes keys) {
    self.renew_leases(to_id(id), view_keys(keys));
  });
  table.def("renew_writes", [](Table& self, nb::bytes id, nb::bytes keys, nb::bytes write_ids,
                               uint32_t timeout_ms) {
    self.renew_writes(to_id(id), view_keys(keys), unpack<uint64_t>(write_ids), timeout_ms);
  });
  table.def("commit",
            [](Table& self, nb::bytes id, nb::bytes keys, nb::bytes write_ids, nb::bytes written) {
              return pack(self.commit(to_id(id), view_keys(keys), unpack<uint64_t>(write_ids),
                                      unpack<uint8_t>(written)));
            });
  table.def("drop", [](Table& self, nb::bytes id, nb::bytes keys, nb::bytes tickets) {
    self.drop(to_id(id), view_keys(keys), unpack<Ticket>(tickets));
  });
  table.def("lend_scratch", &Table::lend_scratch);
  table.def("return_scratch", &Table::return_scratch);
  table.def("abandon_writer", &Table::abandon_writer);
  table.def_prop_rw("client_cap_bytes", &Table::client_cap_bytes, &Table::set_client_cap_bytes);
}

void bind_segments(nb::class_<Table>& table) {
  table.def("is_vacant", &Table::is_vacant);
  table.def("add_segment", &Table::add_segment, nb::arg("slot"), nb::arg("capacity_bytes"),
            nb::arg("is_disk") = false, nb::arg("host") = 0);
  table.def("pair_segments", &Table::pair_segments);
  table.def("set_segment_up", &Table::set_segment_up);
  table.def("set_segment_slow", &Table::set_segment_slow);
  table.def("set_segment_open", &Table::set_segment_open);
  table.def("remove_segment", &Table::remove_segment);
  table.def("empty_segment", &Table::empty_segment);
  table.def("is_emptying", &Table::is_emptying);
  table.def("usage", [](const Table& self, SegmentSlot slot) {
    const SegmentState& segment = self.segment(slot);
    const uint64_t used_bytes = segment.allocator.capacity_bytes() - segment.allocator.free_bytes();
    return nb::make_tuple(segment.stored_blocks, used_bytes, segment.unfinished_blocks);
  });
}

void bind_ledgers(nb::class_<Table>& table) {
  table.def("open_log", &Table::open_log);
  table.def("log_size", &Table::log_size);
  table.def("take_log", [](Table& self, SegmentSlot slot, size_t max_records) {
    nb::bytes records;
    self.take_log(slot, max_records, [&](size_t bytes) {
      records = nb::bytes(static_cast<const void*>(nullptr), bytes);
      return const_cast<char*>(records.c_str());
    });
    return records;
  });
  table.def("slots_with_log", &Table::slots_with_log);
  table.def(
      "recover",
      [](Table& self, SegmentSlot slot, nb::bytes records, nb::bytes purged, nb::bytes purged_tags,
         bool is_any_tag_purged) {
        const std::vector<TagDigest> digests = unpack<TagDigest>(purged_tags);
        self.recover(slot, unpack<LedgerRecord>(records), unpack<uint8_t>(purged),
                     {digests, is_any_tag_purged});
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg("purged_tags") = nb::bytes(""),
      nb::arg("is_any_tag_purged") = false);
  table.def("trust_recovered", &Table::trust_recovered);
}

void bind_copies(nb::class_<Table>& table) {
  table.def("save_all", &Table::save_all);
  table.def("plan_copies", [](Table& self) {
    nb::list orders;
    for (const CopyOrder& order : self.plan_copies()) {
      orders.append(nb::make_tuple(order.number, order.source, order.target,
                                   pack(order.source_ranges), pack(order.target_ranges)));
    }
    return orders;
  });
  table.def("finish_copy", &Table::finish_copy);
}

void bind_namespaces(nb::class_<Table>& table) {
  table.def("purge_namespace", [](Table& self, nb::bytes id, bool wipes) {
    return self.purge_namespace(to_id(id), free_mode(wipes));
  });
  table.def("purge_keys", [](Table& self, nb::bytes id, nb::bytes keys, bool wipes) {
    return self.purge_keys(to_id(id), view_keys(keys), free_mode(wipes));
  });
  table.def_prop_ro("is_purging", &Table::is_purging);
  table.def("set_namespace",
            [](Table& self, nb::bytes id, uint64_t cap_bytes, TenantNumber tenant) {
              self.set_namespace(to_id(id), cap_bytes, tenant);
            });
  table.def("forget_namespace",
            [](Table& self, nb::bytes id) { self.forget_namespace(to_id(id)); });
  table.def("set_namespace_use", [](Table& self, nb::bytes id, NamespaceUse use) {
    self.set_namespace_use(to_id(id), use);
  });
  table.def("set_tenant", &Table::set_tenant);
  table.def("set_defaults", &Table::set_defaults);
  table.def("namespace_usage", [](const Table& self) {
    nb::dict usage;
    for (const auto& [id, ns] : self.namespaces().numbers()) {
      const NamespaceUsage memory = self.memory().caps().usage(ns);
      const NamespaceUsage disk = self.disk().caps().usage(ns);
      if (!memory.blocks && !disk.blocks) continue;
      usage[to_python(id)] = nb::make_tuple(memory.blocks, memory.bytes, disk.blocks, disk.bytes,
                                            memory.retained_bytes);
    }
    return usage;
  });
}

void bind_reports(nb::class_<Table>& table) {
  table.def_prop_ro("totals", &Table::totals);
  table.def_prop_ro("copy_totals", [](const Table& self) { return self.copy_planner().totals(); });
  table.def_prop_ro("entries", &Table::entry_count);
  table.def_prop_ro("leased_blocks",
                    [](const Table& self) { return self.memory().leases().count(); });
  table.def_prop_ro("estimated_hit_rates", [](const Table& self) {
    return self.miss_ratio_curve().hit_rates_by_memory();
  });
  table.def_prop_ro("estimated_hit_rates_by_disk",
                    [](const Table& self) { return self.miss_ratio_curve().hit_rates_by_disk(); });
  table.def("score", [](const Table& self, nb::bytes id, nb::bytes keys, nb::bytes item_id,
                        nb::bytes item_keys, const std::vector<SlotList>& hosts) {
    const HostScorer scorer(self, hosts);
    const PrefixScore prefix = scorer.score_prefix(to_id(id), view_keys(keys));
    const std::vector<uint8_t> items = scorer.score_each(to_id(item_id), view_keys(item_keys));
    return nb::make_tuple(prefix.length, prefix.host_blocks, pack(items));
  });
  table.def("diagnose",
            [](Table& self, nb::bytes id, nb::bytes keys, nb::bytes others, bool is_chain) {
              const std::vector<MissGroup> groups =
                  self.diagnose(to_id(id), view_keys(keys), unpack<NamespaceId>(others), is_chain);
              nb::list rows;
              for (const MissGroup& group : groups) {
                rows.append(nb::make_tuple(group.reason, group.key_count, group.age_s, group.slot,
                                           group.other_namespace));
              }
              return rows;
            });
  table.def("note_refused", [](Table& self, nb::bytes id, nb::bytes keys) {
    self.note_refused(to_id(id), view_keys(keys));
  });
  table.def("take_evictions", [](Table& self) {
    nb::list rows;
    for (const auto& [id, count] : self.take_evictions()) {
      rows.append(nb::make_tuple(to_python(id), count));
    }
    return rows;
  });
  table.def("record_changes", &Table::record_changes);
  table.def("take_changes", [](Table& self) { return pack(self.take_changes()); });
}

}  // namespace

NB_MODULE(_table, module) {
  nb::set_leak_warnings(false);  // Daemon threads may hold objects when Python exits.
  bind_constants(module);
  bind_enums(module);
  bind_totals(module);
  nb::class_<PythonCaller>(module, "Caller")
      .def(nb::init<SlotList, SlotList, SlotList, SlotList>(), nb::arg("local") = SlotList(),
           nb::arg("slow") = SlotList(), nb::arg("unreachable") = SlotList(),
           nb::arg("sick") = SlotList());
  nb::class_<Table> table(module, "Table");
  bind_policies(module, table);
  bind_survey(module);
  bind_upkeep(table);
  bind_client_calls(table);
  bind_segments(table);
  bind_ledgers(table);
  bind_copies(table);
  bind_namespaces(table);
  bind_reports(table);
}
