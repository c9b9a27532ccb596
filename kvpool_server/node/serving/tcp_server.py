"""Serves ranges of a node's segments over TCP. The kernel copies straight to and from memory."""

import functools
import socket

from kvpool_client._common.protocol import wire
from kvpool_server.node.serving.requests import read_requests
from kvpool_server.node.serving.sockets import receive_all, send_all
from kvpool_server.node.storage.medium import Medium
from kvpool_server.node.storage.segment import Segment


def serve_ranges(media: dict[int, Medium], connection: socket.socket) -> None:
    """Returns, which closes the connection, at the first request that is not valid."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    wire.probe_when_idle(connection)
    for operation, medium, ranges in read_requests(media, connection):
        answer = [memoryview(wire.padded(wire.ACCEPTED))]
        padding = memoryview(bytearray(wire.padding(sum(size for _, size in ranges))))
        tail = [padding] if padding else []
        if operation == wire.READ:
            for pieces in medium.read(ranges, is_urgent=True):
                send_all(connection, answer + pieces)
                answer = []
            send_all(connection, answer + tail)
        elif operation == wire.WRITE and isinstance(medium, Segment):
            medium.write(ranges, functools.partial(receive_all, connection))
            receive_all(connection, tail)
            send_all(connection, answer)
        else:
            return
