"""A disk on this host: its node reads into shared memory, and bytes move in one copy."""

import contextlib

from kvpool_client._native import Lane
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transports import DISK_THREADS
from kvpool_client._transports.connected import Connected
from kvpool_client._transports.offer import take_offer


class WindowTransport(Connected):
    path = "disk"

    def __init__(self, node: pb.Node, socket_path: str, timeout_s: float) -> None:
        with contextlib.ExitStack() as stack:
            windows = []
            for _ in range(DISK_THREADS):
                connection, mapping = take_offer(node, socket_path, timeout_s)
                stack.callback(mapping.close)
                stack.enter_context(connection)
                windows.append((connection.fileno(), mapping.address, mapping.size))
            super().__init__(Lane.window(windows, node.segment_id, timeout_s))
            self._windows = stack.pop_all()

    def close(self) -> None:
        super().close()
        self._windows.close()
