"""What this process has moved, kept until it is reported to the master's metrics."""

import threading

from kvpool_client._common.protocol.constants import MAX_DURATIONS
from kvpool_client._proto import kvpool_pb2 as pb


class TrafficLog:
    """A row of counts for each path and direction. Thread-safe."""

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
        with self._lock:
            rows, self._rows = self._rows, {}
        return list(rows.values())
