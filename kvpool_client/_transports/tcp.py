"""A node's memory or disk, over plain sockets."""

from kvpool_client._address import Address, resolve
from kvpool_client._native import Lane
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transports import COPY_THREADS, DISK_THREADS
from kvpool_client._transports.connected import Connected


class TcpTransport(Connected):
    def __init__(self, node: pb.Node, timeout_s: float) -> None:
        self.path, threads = ("disk", DISK_THREADS) if node.is_disk else ("tcp", COPY_THREADS)
        _, host = resolve(Address(node.host, node.port))
        super().__init__(Lane.tcp(host, node.port, node.segment_id, timeout_s, threads))
