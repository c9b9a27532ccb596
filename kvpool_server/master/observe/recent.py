"""A bounded store of what is known of recent requests, by the id that the API client saw."""

from collections import OrderedDict


class RecentRequests:
    def __init__(self, max_bytes: int, max_sequences: int) -> None:
        self._max_bytes, self._max_sequences = max_bytes, max_sequences
        self._requests: OrderedDict[str, dict[str, bytes]] = OrderedDict()
        self._bytes = self._sequences = 0

    def put(self, request_id: str, sequence_id: str, value: bytes) -> None:
        sequences = self._requests.setdefault(request_id, {})
        self._requests.move_to_end(request_id)
        old, sequences[sequence_id] = sequences.get(sequence_id), value
        self._bytes += len(value) - len(old or b"")
        self._sequences += old is None
        while self._bytes > self._max_bytes or self._sequences > self._max_sequences:
            _, oldest = self._requests.popitem(last=False)
            self._bytes -= sum(map(len, oldest.values()))
            self._sequences -= len(oldest)

    def get(self, request_id: str) -> list[bytes]:
        """A value for each sequence."""
        return [*self._requests.get(request_id, {}).values()]
