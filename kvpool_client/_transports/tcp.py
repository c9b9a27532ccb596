"""A node's memory or disk, over plain sockets."""

import time

from kvpool_client._address import Address, resolve
from kvpool_client._native import Lane, Transfer
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transports import COPY_THREADS, DISK_THREADS, IDLE_S


class TcpTransport:
    def __init__(self, node: pb.Node, timeout_s: float) -> None:
        self.path = "disk" if node.is_disk else "tcp"
        _, host = resolve(Address(node.host, node.port))
        threads = DISK_THREADS if node.is_disk else COPY_THREADS
        self._lane = Lane.tcp(host, node.port, node.segment_id, timeout_s, threads)
        self._used_at = time.monotonic()

    @property
    def alive(self) -> bool:
        return not self._lane.broken and time.monotonic() < self._used_at + IDLE_S

    def submit(self, transfer: Transfer, slot: int) -> None:
        self._used_at = time.monotonic()
        self._lane.submit(transfer, slot)

    def close(self) -> None:
        self._lane.close()
