"""Serves ranges of a node's segments over TCP. The kernel copies straight to and from memory."""

import functools
import socket

from kvpool_client import _wire
from kvpool_server.node.medium import Medium
from kvpool_server.node.requests import read_requests
from kvpool_server.node.segment import Segment
from kvpool_server.node.sockets import receive_all, send_all


def serve_ranges(media: dict[int, Medium], connection: socket.socket) -> None:
    """Returns, which closes the connection, at the first request that is not valid."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _wire.probe_when_idle(connection)
    for operation, medium, ranges in read_requests(media, connection):
        answer = [memoryview(_wire.padded(_wire.ACCEPTED))]
        padding = memoryview(bytearray(_wire.padding(sum(size for _, size in ranges))))
        tail = [padding] if padding else []
        if operation == _wire.READ:
            for pieces in medium.read(ranges, is_urgent=True):
                send_all(connection, answer + pieces)
                answer = []
            send_all(connection, answer + tail)
        elif operation == _wire.WRITE and isinstance(medium, Segment):
            medium.write(ranges, functools.partial(receive_all, connection))
            receive_all(connection, tail)
            send_all(connection, answer)
        else:
            return
