"""The start of a connection to a node's Unix socket."""

import os
import socket

from kvpool_client._mapping import Mapping
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._wire import SEGMENT_OFFER, short_path


def take_offer(node: pb.Node, socket_path: str, timeout_s: float) -> tuple[socket.socket, Mapping]:
    connection, fds = socket.socket(socket.AF_UNIX), list[int]()
    try:
        connection.settimeout(timeout_s)
        with short_path(socket_path) as name:
            connection.connect(name)
        offer, fds, _, _ = socket.recv_fds(connection, SEGMENT_OFFER.size, 1)
        size = os.fstat(fds[0]).st_size if fds else 0
        if not size or offer != SEGMENT_OFFER.pack(node.segment_id, size):
            raise ConnectionError("its socket did not offer the segment that the master named")
        return connection, Mapping(fds[0], size)
    except BaseException:
        connection.close()
        raise
    finally:
        for fd in fds:
            os.close(fd)
