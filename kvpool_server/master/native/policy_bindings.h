// The Python bindings of the table's policies, wipes and survey.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "kvpool_client/_common/protocol/native/packed.h"
#include "kvpool_server/master/native/observe/survey.h"
#include "kvpool_server/master/native/table.h"

namespace kvpool {

namespace nb = nanobind;

using SlotList = std::vector<SegmentSlot>;

inline NamespaceId to_id(const nb::bytes& id) { return unpack<NamespaceId>(id).at(0); }
inline TagDigest to_digest(const nb::bytes& digest) { return unpack<TagDigest>(digest).at(0); }
inline nb::bytes to_python(const NamespaceId& id) { return nb::bytes(id.data(), id.size()); }
inline nb::bytes to_python(const Tag& tag) { return nb::bytes(tag.data(), tag.size()); }
inline FreeMode free_mode(bool wipes) { return wipes ? FreeMode::kWipe : FreeMode::kPlain; }

inline BlockPolicy make_policy(const std::vector<nb::bytes>& tags, uint64_t ttl_ms,
                               bool is_searchable) {
  BlockPolicy policy{{}, ttl_ms, is_searchable};
  size_t total_bytes = 0;
  for (const nb::bytes& tag : tags) {
    total_bytes += 1 + tag.size();
    if (tag.size() < sizeof(TagDigest) || tag.size() > UINT8_MAX || tags.size() > INT8_MAX ||
        2 * total_bytes > Label::kMaxEncodedBytes) {
      throw std::invalid_argument("the tags do not fit in a label");
    }
    policy.tags.emplace_back(tag.c_str(), tag.size());
  }
  return policy;
}

inline void bind_policies(nb::module_& module, nb::class_<Table>& table) {
  nb::class_<BlockPolicy>(module, "BlockPolicy")
      .def("__init__", [](BlockPolicy* self, const std::vector<nb::bytes>& tags, uint64_t ttl_ms,
                          bool is_searchable) {
        new (self) BlockPolicy(make_policy(tags, ttl_ms, is_searchable));
      });
  table.def("supply", [](Table& self, nb::bytes id, nb::bytes keys, const BlockPolicy& policy) {
    self.supply(to_id(id), view_keys(keys), policy);
  });
  table.def("retain", [](Table& self, nb::bytes id, nb::bytes keys, uint64_t ms, bool may_skip) {
    const KeyCounts counts = self.retain(to_id(id), view_keys(keys), ms, may_skip);
    return nb::make_tuple(counts.done, counts.refused);
  });
  table.def("release", [](Table& self, nb::bytes id, nb::bytes keys, uint64_t within_ms) {
    return self.release(to_id(id), view_keys(keys), within_ms);
  });
  table.def("prefetch", [](Table& self, nb::bytes id, nb::bytes keys, const SlotList& local) {
    return self.prefetch(to_id(id), view_keys(keys), local);
  });
  table.def("withdraw_supplier", [](Table& self, nb::bytes id, nb::bytes keys, bool is_first_try) {
    return pack(self.withdraw_supplier(to_id(id), view_keys(keys), is_first_try));
  });
  table.def("purge_tag", [](Table& self, nb::bytes digest, bool wipes) {
    return self.purge_tag(to_digest(digest), free_mode(wipes));
  });
  table.def("retain_tag", [](Table& self, nb::bytes digest, uint64_t duration_ms) {
    return self.retain_tag(to_digest(digest), duration_ms);
  });
  table.def("prefetch_tag", [](Table& self, nb::bytes digest, const SlotList& local) {
    return self.prefetch_tag(to_digest(digest), local);
  });
  table.def("has_job_ended", &Table::has_job_ended);
  table.def("take_job_results", [](Table& self) {
    nb::list rows;
    for (const auto& [number, done, refused, spared] : self.take_job_results()) {
      rows.append(nb::make_tuple(number, done, refused, spared));
    }
    return rows;
  });
  table.def_prop_ro("has_long_log", &Table::has_long_log);
  table.def_prop_ro("label_count", [](const Table& self) { return self.labels().size(); });
  table.def_prop_ro("retained_bytes",
                    [](const Table& self) { return self.memory().caps().retained_bytes(); });
  table.def_prop_ro("unsearchable_blocks", [](const Table& self) {
    return std::max(self.memory().unsearchable_blocks(), self.disk().unsearchable_blocks());
  });

  table.def("enable_wipes", &Table::enable_wipes);
  table.def("wipe_free_space", &Table::wipe_free_space);
  table.def("is_wiping", &Table::is_wiping);
  table.def("finish_wipe", &Table::finish_wipe);
  table.def("plan_wipes", [](Table& self) {
    nb::list orders;
    for (const auto& [slot, ranges] : self.plan_wipes()) {
      orders.append(nb::make_tuple(slot, pack(ranges)));
    }
    return orders;
  });
}

inline nb::list to_python(const std::vector<PrefixSummary>& prefixes) {
  nb::list rows;
  for (const PrefixSummary& each : prefixes) {
    nb::list tags;
    for (const Tag& tag : each.label.tags()) tags.append(to_python(tag));
    const uint64_t expires_ms = each.label.expires_ms == Label::kNever ? 0 : each.label.expires_ms;
    rows.append(nb::make_tuple(to_python(each.namespace_id), nb::bytes(&each.last_key, sizeof(Key)),
                               each.blocks, each.bytes, each.reads, each.idle_ms, each.is_in_memory,
                               each.is_on_disk, expires_ms, each.label.retained_until_ms, tags));
  }
  return rows;
}

inline void bind_survey(nb::module_& module) {
  nb::class_<Survey>(module, "Survey")
      .def(nb::init<const Table&, size_t>(), nb::keep_alive<1, 2>())
      .def("step", &Survey::step)
      .def_prop_ro("tag_count", &Survey::tag_count)
      .def("tags",
           [](const Survey& self) {
             nb::list rows;
             for (const TagUsage& each : self.tags()) {
               rows.append(nb::make_tuple(to_python(each.tag), each.blocks, each.bytes,
                                          each.disk_blocks, each.disk_bytes, each.retained_blocks));
             }
             return rows;
           })
      .def("largest", [](const Survey& self) { return to_python(self.largest()); })
      .def("most_read", [](const Survey& self) { return to_python(self.most_read()); });
}

}  // namespace kvpool
