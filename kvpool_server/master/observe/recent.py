"""A bounded store of data about recent requests, for dump reports and miss reasons."""

from collections import OrderedDict
from collections.abc import Callable


class RecentRequests:
    """One value for each sequence of each request, by the request id that the API client saw.

    When it is full, the request that was written least recently is removed, with all its sequences.
    """

    def __init__(
        self,
        max_bytes: int,
        max_sequences: int,
        on_evicted: Callable[[str, list[bytes]], None] | None = None,
    ) -> None:
        self._on_evicted = on_evicted
        self._max_bytes, self._max_sequences = max_bytes, max_sequences
        self._requests: OrderedDict[str, dict[str, bytes]] = OrderedDict()
        self._size_bytes = 0
        self._sequence_count = 0

    def put(self, request_id: str, sequence_id: str, value: bytes) -> None:
        sequences = self._requests.setdefault(request_id, {})
        self._requests.move_to_end(request_id)
        if sequence_id in sequences:
            self._size_bytes -= len(sequences[sequence_id])
        else:
            self._sequence_count += 1
        sequences[sequence_id] = value
        self._size_bytes += len(value)
        while self._size_bytes > self._max_bytes or self._sequence_count > self._max_sequences:
            oldest_id, oldest = self._requests.popitem(last=False)
            self._size_bytes -= sum(map(len, oldest.values()))
            self._sequence_count -= len(oldest)
            if self._on_evicted:
                self._on_evicted(oldest_id, [*oldest.values()])

    def get(self, request_id: str) -> list[bytes]:
        """The value of each of the request's sequences. Empty if the request is not known."""
        return [*self._requests.get(request_id, {}).values()]
