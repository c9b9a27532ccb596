// The bindings of Transfer, and of its tasks for a caller that moves their bytes itself.
#pragma once

#include "../data_plane.h"
#include "../transports/nic_transport.h"
#include "values.h"

namespace kvpool {

// What Python's Transfer holds: the transfer, the Values that keep its memory alive, and its links.
struct PythonTransfer {
  ProcessLocal<Transfer> transfer;
  nb::object values;
  ProcessLocal<LinksBySlot> links{std::make_shared<LinksBySlot>()};
  bool is_started = false;

  void cancel() const {
    transfer->cancel();
    for (const auto& [slot, link] : *links.shared()) link->drop_unwanted();
  }

  // For a get: the segments that it still needs, and that have sent nothing for `stall_s`. Time in
  // which it waits for the caller's own work on the device does not count.
  std::vector<uint16_t> stalled_slots(double stall_s) const {
    std::vector<uint16_t> slots;
    const Clock::time_point cutoff = Clock::now() - duration(stall_s);
    if (transfer->queued_work == WorkState::kRunning || transfer->ready_at.load() > cutoff)
      return slots;
    for (const auto& [slot, link] : *links.shared())
      if (transfer->has_unfinished_slices(slot) && link->last_get_progress() <= cutoff)
        slots.push_back(slot);
    return slots;
  }

  // A KeyboardInterrupt can leave a running transfer that nothing waits for. Its values are then
  // leaked, since their memory must outlive it.
  ~PythonTransfer() {
    if (!is_started || transfer->done() || !transfer.is_ours()) return;
    cancel();
    values.release();
  }
};

// What Python's Task holds. It has the steps of NicTransport without the threads or the NIC, so
// that the simulation can run them one by one.
struct PythonTask {
  std::shared_ptr<Transfer> transfer;
  Slices slices;

  Task task() const { return {*transfer, slices}; }

  std::vector<std::tuple<uint64_t, uint64_t, uint64_t>> plan(uint64_t staging,
                                                             uint64_t segment) const {
    if (transfer->is_put) stage_from_host(task(), pointer(staging), kNoRegions);
    std::vector<std::tuple<uint64_t, uint64_t, uint64_t>> pieces;
    for (NicPiece piece : plan_pieces(task(), pointer(staging), segment, kNoRegions))
      pieces.emplace_back(piece.local, piece.remote, piece.size);
    return pieces;
  }
};

inline void bind_transfer(nb::module_& m) {
  nb::class_<PythonTask>(m, "Task")
      .def_prop_ro("staging_bytes", [](PythonTask& self) { return total_bytes(self.slices); })
      .def("plan", &PythonTask::plan)
      .def("scatter", [](PythonTask& self,
                         uint64_t staging) { unstage_to_host(self.task(), pointer(staging)); })
      .def("finish",
           [](PythonTask& self, bool delivered) { self.transfer->finish(self.slices, delivered); });

  using Self = PythonTransfer;
  nb::class_<Self>(m, "Transfer")
      .def("__init__",
           [](Self* self, bool is_put, uint64_t seed, nb::bytes keys, nb::bytes tickets,
              nb::bytes extents, nb::object values) {
             auto transfer = std::make_shared<Transfer>(
                 is_put, seed, view_keys(keys), unpack<Ticket>(tickets), unpack<Extent>(extents),
                 nb::cast<Values&>(values).values());
             new (self) Self{ProcessLocal(std::move(transfer)), values};
           })
      .def_prop_ro("is_put", [](Self& self) { return self.transfer->is_put; })
      .def_prop_ro("done", [](Self& self) { return self.transfer->done(); })
      .def_prop_ro("seconds", [](Self& self) { return self.transfer->seconds(); })
      .def("nodes",
           [](Self& self) {
             std::vector<uint16_t> slots;
             for (const auto& [slot, _] : self.transfer->slices_by_node()) slots.push_back(slot);
             return slots;
           })
      .def("cancel", &Self::cancel)
      .def(
          "wait", [](Self& self) { self.transfer->wait(); }, NoGil())
      .def(
          "wait_for",
          [](Self& self, double timeout_s) { return self.transfer->wait_for(duration(timeout_s)); },
          NoGil())
      .def("stalled_slots", &Self::stalled_slots)
      .def("results", [](Self& self) { return pack(self.transfer->results()); })
      .def("tally",
           [](Self& self, uint16_t slot) {
             const Tally tally = self.transfer->tally(slot);
             return std::tuple(tally.moved_bytes, tally.staged_bytes, tally.failed_blocks);
           })
      .def("split",
           [](Self& self, uint16_t slot, uint64_t task_bytes) {
             std::vector<PythonTask> tasks;
             for (Slices rest = self.transfer->slices_by_node().at(slot); !rest.empty();)
               tasks.push_back({self.transfer.shared(), take(rest, task_bytes)});
             return tasks;
           })
      .def("seal", [](Self& self) { self.transfer->seal(); });
}

}  // namespace kvpool
