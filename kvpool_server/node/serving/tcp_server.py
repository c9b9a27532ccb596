"""Serves ranges of a node's segments over TCP. The kernel copies straight to and from memory."""

import functools
import socket
from collections.abc import Mapping

from kvpool_client._common.protocol import wire
from kvpool_server.node.serving.requests import read_requests
from kvpool_server.node.serving.sockets import receive_all, send_all
from kvpool_server.node.storage.memory import MemorySegment
from kvpool_server.node.storage.segment import Segment


def serve_ranges(segments: Mapping[int, Segment], connection: socket.socket) -> None:
    """Answer reads and writes until a request is not valid. Only memory can be written."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    wire.probe_when_idle(connection)
    for operation, segment, ranges in read_requests(segments, connection):
        # A read sends ACCEPTED with its first batch, which saves a system call.
        accepted = [memoryview(wire.padded(wire.ACCEPTED))]
        padding = memoryview(bytearray(wire.padding(sum(size for _, size in ranges))))
        end_padding = [padding] if padding else []
        if operation == wire.READ:
            for buffers in segment.read(ranges, is_urgent=True):
                send_all(connection, accepted + buffers)
                accepted = []
            send_all(connection, accepted + end_padding)
        elif operation == wire.WRITE and isinstance(segment, MemorySegment):
            segment.write(ranges, functools.partial(receive_all, connection))
            receive_all(connection, end_padding)
            send_all(connection, accepted)
        else:
            return
