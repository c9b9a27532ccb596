"""The dump reports that engines have sent for recent requests."""

from kvpool_client._common.protocol.constants import KEY_BYTES, NAMESPACE_ID_BYTES
from kvpool_client._common.protocol.messages import split_keys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.observe.recent import RecentRequests
from kvpool_server.master.observe.spill import Spill

MAX_BYTES = 64 << 20
MAX_SEQUENCES = 100_000
KEPT_S = 900  # After a report has left memory.
_MAX_SPILLED_BYTES = 16 << 30
_MAX_SPILLED_REQUESTS = 1 << 20
_MAX_ITEMS = 1 << 18


class DumpReports:
    """The latest dump report of each sequence, by the request id that the API client saw.

    The newest are in memory, and the rest in temporary files.
    """

    def __init__(self, max_bytes: int = MAX_BYTES, max_sequences: int = MAX_SEQUENCES) -> None:
        self._spill = Spill(KEPT_S, _MAX_SPILLED_BYTES, _MAX_SPILLED_REQUESTS)
        self._recent = RecentRequests(max_bytes, max_sequences, self._on_evicted)
        self._item_spill = Spill(KEPT_S, _MAX_SPILLED_BYTES, _MAX_SPILLED_REQUESTS)
        self._items = RecentRequests(MAX_BYTES, _MAX_ITEMS, self._on_items_evicted)

    def advance(self, now_s: float) -> None:
        self._spill.advance(now_s)
        self._item_spill.advance(now_s)

    def add(self, report: pb.DumpReport) -> None:
        # Serialised, since a message would keep its whole batch in memory.
        self._recent.put(report.request_id, report.sequence_id, report.SerializeToString())

    def get(self, request_id: str) -> list[pb.DumpReport]:
        return self._after_spilled(request_id, self._recent.get(request_id))

    def is_final(self, request_id: str) -> bool:
        """Whether the request is known, and every sequence is finished with no save pending."""
        sequences = self.get(request_id)
        return bool(sequences) and all(s.finished and not s.pending_blocks for s in sequences)

    def add_items(self, request: pb.Request) -> None:
        """Notes keys that a request has supplied outside its reports, as encoder outputs are."""
        policy = request.policy
        for key in split_keys(request.keys):
            name = f"{policy.sequence_id} {key.hex()}"
            self._items.put(policy.request_id, name, request.namespace_id + key)

    def items_of(self, request_id: str) -> list[bytes]:
        """Each is a namespace id and a key."""
        spilled, size = self._item_spill.get(request_id), NAMESPACE_ID_BYTES + KEY_BYTES
        return [spilled[at : at + size] for at in range(0, len(spilled), size)] + self._items.get(
            request_id
        )

    def _on_items_evicted(self, request_id: str, items: list[bytes]) -> None:
        self._item_spill.put(request_id, self._item_spill.get(request_id) + b"".join(items))

    def _after_spilled(self, request_id: str, values: list[bytes]) -> list[pb.DumpReport]:
        """The request's spilled reports, with these in place of those of the same sequences."""
        spilled = pb.GetDumpReportReply.FromString(self._spill.get(request_id)).sequences
        reports = (*spilled, *map(pb.DumpReport.FromString, values))
        return [*{report.sequence_id: report for report in reports}.values()]

    def _on_evicted(self, request_id: str, values: list[bytes]) -> None:
        reports = self._after_spilled(request_id, values)
        self._spill.put(request_id, pb.GetDumpReportReply(sequences=reports).SerializeToString())
