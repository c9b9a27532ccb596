"""Reads the requests of a data connection."""

import socket
from collections.abc import Iterator, Mapping

from kvpool_client._common.protocol import wire
from kvpool_server.node.serving.sockets import limit_stalls, receive_all
from kvpool_server.node.storage.medium import Medium, Ranges, lie_within

# A peer that stalls this long in the middle of a request is cut off.
_STALL_S = 10


def read_requests(
    media: Mapping[int, Medium], connection: socket.socket
) -> Iterator[tuple[bytes, Medium, Ranges]]:
    """Each one's operation, segment and ranges, up to the first that is not valid."""
    limit_stalls(connection, _STALL_S)
    while True:
        try:
            header = connection.recv(wire.REQUEST.size, socket.MSG_WAITALL)
        except BlockingIOError:  # Idle, which is no fault.
            continue
        if len(header) != wire.REQUEST.size:
            return
        magic, operation, count, segment_id = wire.REQUEST.unpack(header)
        medium = media.get(segment_id)
        if magic != wire.MAGIC or not medium or count > wire.MAX_RANGES:
            return
        size = count * wire.RANGE.size
        table = memoryview(bytearray(size) + wire.padding(len(header) + size))
        receive_all(connection, [table])
        ranges = list(wire.RANGE.iter_unpack(table[:size]))
        if not lie_within(ranges, medium):
            return
        yield operation, medium, ranges
