"""Serves ranges of a node's segments over TCP. The kernel copies straight to and from memory."""

import functools
import socket

from kvpool_client import _wire
from kvpool_server.node.medium import Medium, lie_within
from kvpool_server.node.segment import Segment
from kvpool_server.node.sockets import limit_stalls, receive_all, send_all

# A peer that stalls this long in the middle of a request is cut off.
_STALL_S = 10


def serve_ranges(media: dict[int, Medium], connection: socket.socket) -> None:
    """Returns, which closes the connection, at the first request that is not valid."""
    limit_stalls(connection, _STALL_S)
    _wire.probe_when_idle(connection)
    while True:
        try:
            header = connection.recv(_wire.REQUEST.size, socket.MSG_WAITALL)
        except BlockingIOError:  # Idle, which is no fault.
            continue
        if len(header) != _wire.REQUEST.size:
            return
        magic, operation, count, segment_id = _wire.REQUEST.unpack(header)
        medium = media.get(segment_id)
        if magic != _wire.MAGIC or not medium or count > _wire.MAX_RANGES:
            return
        table = memoryview(bytearray(count * _wire.RANGE.size))
        receive_all(connection, [table] if count else [])
        ranges = list(_wire.RANGE.iter_unpack(table))
        if not lie_within(ranges, medium):
            return
        answer = [memoryview(_wire.ACCEPTED)]
        if operation == _wire.READ:
            for pieces in medium.read(ranges, is_urgent=True):
                send_all(connection, answer + pieces)
                answer = []
        elif operation == _wire.WRITE and isinstance(medium, Segment):
            medium.write(ranges, functools.partial(receive_all, connection))
        else:
            return
        send_all(connection, answer)
