"""Recent dump reports, by the id that the API client saw."""

from collections import OrderedDict

from kvpool_client._proto import kvpool_pb2 as pb

MAX_BYTES = 64 << 20
MAX_SEQUENCES = 100_000


class DumpReports:
    def __init__(self, max_bytes: int = MAX_BYTES, max_sequences: int = MAX_SEQUENCES) -> None:
        self._max_bytes, self._max_sequences = max_bytes, max_sequences
        # Serialised, since a message would keep its whole batch in memory.
        self._requests: OrderedDict[str, dict[str, bytes]] = OrderedDict()
        self._bytes = self._sequences = 0

    def add(self, report: pb.DumpReport) -> None:
        sequences = self._requests.setdefault(report.request_id, {})
        self._requests.move_to_end(report.request_id)
        old, new = sequences.get(report.sequence_id), report.SerializeToString()
        sequences[report.sequence_id] = new
        self._bytes += len(new) - len(old or b"")
        self._sequences += old is None
        while self._bytes > self._max_bytes or self._sequences > self._max_sequences:
            _, oldest = self._requests.popitem(last=False)
            self._bytes -= sum(map(len, oldest.values()))
            self._sequences -= len(oldest)

    def get(self, request_id: str) -> list[pb.DumpReport]:
        return [*map(pb.DumpReport.FromString, self._requests.get(request_id, {}).values())]

    def is_settled(self, request_id: str) -> bool:
        sequences = self.get(request_id)
        return bool(sequences) and all(s.finished and not s.pending_blocks for s in sequences)
