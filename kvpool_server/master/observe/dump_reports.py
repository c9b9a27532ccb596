"""The dump reports that engines have sent for recent requests."""

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.observe.recent import RecentRequests

MAX_BYTES = 64 << 20
MAX_SEQUENCES = 100_000


class DumpReports:
    """The latest dump report of each sequence, by the request id that the API client saw."""

    def __init__(self, max_bytes: int = MAX_BYTES, max_sequences: int = MAX_SEQUENCES) -> None:
        self._recent = RecentRequests(max_bytes, max_sequences)

    def add(self, report: pb.DumpReport) -> None:
        # Serialised, since a message would keep its whole batch in memory.
        self._recent.put(report.request_id, report.sequence_id, report.SerializeToString())

    def get(self, request_id: str) -> list[pb.DumpReport]:
        return [pb.DumpReport.FromString(report) for report in self._recent.get(request_id)]

    def is_final(self, request_id: str) -> bool:
        """Whether the request is known, and every sequence is finished with no save pending."""
        sequences = self.get(request_id)
        return bool(sequences) and all(s.finished and not s.pending_blocks for s in sequences)
