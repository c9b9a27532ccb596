"""A disk on this host: its node reads into shared memory, and bytes move in one copy."""

import contextlib
import time

from kvpool_client._native import Lane, Transfer
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transports import DISK_THREADS, IDLE_S
from kvpool_client._transports.offer import take_offer


class WindowTransport:
    path = "disk"

    def __init__(self, node: pb.Node, socket_path: str, timeout_s: float) -> None:
        with contextlib.ExitStack() as stack:
            windows = []
            for _ in range(DISK_THREADS):
                connection, mapping = take_offer(node, socket_path, timeout_s)
                stack.callback(mapping.close)
                stack.enter_context(connection)
                windows.append((connection.fileno(), mapping.address, mapping.size))
            self._lane = Lane.window(windows, node.segment_id, timeout_s)
            stack.callback(self._lane.close)
            self._stack = stack.pop_all()
        self._used_at = time.monotonic()

    @property
    def alive(self) -> bool:
        return not self._lane.broken and time.monotonic() < self._used_at + IDLE_S

    def submit(self, transfer: Transfer, slot: int) -> None:
        self._used_at = time.monotonic()
        self._lane.submit(transfer, slot)

    def close(self) -> None:
        self._stack.close()
