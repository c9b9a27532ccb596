"""A node on this host: its segment is mapped here, and bytes move in one copy."""

import threading
from collections.abc import Callable

from kvpool_client._mapping import MADV_POPULATE_WRITE
from kvpool_client._native import Lane, Transfer
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transports import COPY_THREADS
from kvpool_client._transports.offer import take_offer
from kvpool_client._wire import has_ended

_POPULATE_BYTES = 64 << 20


class ShmTransport:
    path = "shm"

    def __init__(self, node: pb.Node, socket_path: str, timeout_s: float) -> None:
        self._socket, self.mapping = take_offer(node, socket_path, timeout_s)
        self._lane = Lane.shm(self.mapping.address, self.mapping.size, COPY_THREADS)
        self._closing = False
        self._lock = threading.Lock()
        self._before_unmap: list[Callable[[], None]] = []
        self._populating = threading.Thread(target=self._populate, name="kvpool-map", daemon=True)
        self._populating.start()

    @property
    def alive(self) -> bool:
        return not has_ended(self._socket)

    def submit(self, transfer: Transfer, slot: int) -> None:
        self._lane.submit(transfer, slot)

    def before_unmap(self, let_go: Callable[[], None]) -> bool:
        """Keep the mapping until `let_go` has returned. False if it is too late for that."""
        with self._lock:
            self._before_unmap.append(let_go)
            return not self._closing

    def close(self) -> None:
        with self._lock:
            self._closing = True
        for let_go in self._before_unmap:
            let_go()
        self._lane.close()
        self._populating.join()
        self.mapping.close()
        self._socket.close()

    def _populate(self) -> None:
        # Page tables are per process: without this, first copies run at a fifth of the speed.
        for offset in range(0, self.mapping.size, _POPULATE_BYTES):
            if self._closing:
                return
            self.mapping.advise(MADV_POPULATE_WRITE, offset, _POPULATE_BYTES)
