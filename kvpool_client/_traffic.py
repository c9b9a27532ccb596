"""What this process has moved, kept until it is reported to the master's metrics."""

import threading

from kvpool_client._contract import MAX_DURATIONS
from kvpool_client._proto import kvpool_pb2 as pb


class TrafficLog:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, bool], pb.Traffic] = {}
        self._lock = threading.Lock()

    def add(self, path: str, is_put: bool, moved_bytes: int, failed: int, seconds: float) -> None:
        with self._lock:
            row = self._row(path, is_put)
            row.moved_bytes += moved_bytes
            row.failed_blocks += failed
            if len(row.seconds) < MAX_DURATIONS:
                row.seconds.append(seconds)

    def add_staged(self, path: str, is_put: bool, staged_bytes: int) -> None:
        with self._lock:
            self._row(path, is_put).staged_bytes += staged_bytes

    def drain(self) -> list[pb.Traffic]:
        with self._lock:
            rows, self._rows = self._rows, {}
        return list(rows.values())

    def _row(self, path: str, is_put: bool) -> pb.Traffic:
        if (path, is_put) not in self._rows:
            self._rows[path, is_put] = pb.Traffic(path=path, direction="put" if is_put else "get")
        return self._rows[path, is_put]
