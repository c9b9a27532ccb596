"""A node's memory or disk, over plain sockets."""

from kvpool_client._address import Address, resolve
from kvpool_client._native import Lane
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transports import COPY_THREADS, DISK_THREADS
from kvpool_client._transports.connected import Connected

_TASK_BYTES = 4 << 20
# Small enough that what a node has just read is still in its CPU's cache when it sends it. The
# odd part is for the checksums of 2 MiB.
_DISK_TASK_BYTES = 2080 << 10


class TcpTransport(Connected):
    def __init__(self, node: pb.Node, timeout_s: float) -> None:
        if node.is_disk:
            self.path, threads, task_bytes = "disk", DISK_THREADS, _DISK_TASK_BYTES
        else:
            self.path, threads, task_bytes = "tcp", COPY_THREADS, _TASK_BYTES
        _, host = resolve(Address(node.host, node.port))
        super().__init__(Lane.tcp(host, node.port, node.segment_id, timeout_s, threads, task_bytes))
