"""Counts what this process has moved, until that is reported to the master's metrics."""

import threading

from kvpool_client._common.protocol.constants import MAX_DURATIONS
from kvpool_client._proto import kvpool_pb2 as pb


class TrafficLog:
    """A thread-safe table of counts, with a row for each transport and direction."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, bool], pb.Traffic] = {}
        self._lock = threading.Lock()

    def add(
        self,
        path: str,
        is_put: bool,
        seconds: float,
        *,
        moved_bytes: int,
        staged_bytes: int,
        portable_bytes: int,
        failed_blocks: int,
    ) -> None:
        """Count one transfer to or from one segment. `path` is the transport's name."""
        with self._lock:
            if (path, is_put) not in self._rows:
                direction = "put" if is_put else "get"
                self._rows[path, is_put] = pb.Traffic(path=path, direction=direction)
            row = self._rows[path, is_put]
            row.moved_bytes += moved_bytes
            row.staged_bytes += staged_bytes
            row.portable_bytes += portable_bytes
            row.failed_blocks += failed_blocks
            if len(row.seconds) < MAX_DURATIONS:
                row.seconds.append(seconds)

    def drain(self) -> list[pb.Traffic]:
        """Return the rows, and start again from zero."""
        with self._lock:
            rows, self._rows = self._rows, {}
        return list(rows.values())
