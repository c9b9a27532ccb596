"""Reads and checks the requests on an agent's connection, whether TCP or a Unix socket."""

import socket
from collections.abc import Iterator, Mapping

from kvpool_client._common.protocol import wire
from kvpool_server.node.serving.sockets import receive_all, set_stall_timeout
from kvpool_server.node.storage.segment import Ranges, Segment, lie_within

# A peer that stalls this long in the middle of a request is disconnected.
_STALL_TIMEOUT_S = 10


def read_requests(
    segments: Mapping[int, Segment], connection: socket.socket
) -> Iterator[tuple[bytes, Segment, Ranges]]:
    """Yield each request's operation, segment and ranges. Stop at the first that is not valid."""
    set_stall_timeout(connection, _STALL_TIMEOUT_S)
    while True:
        try:
            header = connection.recv(wire.REQUEST.size, socket.MSG_WAITALL)
        except BlockingIOError:  # The timeout passed between requests, which is allowed.
            continue
        if len(header) != wire.REQUEST.size:
            return
        magic, operation, num_ranges, segment_id = wire.REQUEST.unpack(header)
        segment = segments.get(segment_id)
        if magic != wire.MAGIC or not segment or num_ranges > wire.MAX_RANGES:
            return
        table_bytes = num_ranges * wire.RANGE.size
        table = memoryview(bytearray(table_bytes) + wire.padding(len(header) + table_bytes))
        receive_all(connection, [table])
        ranges = list(wire.RANGE.iter_unpack(table[:table_bytes]))
        if not lie_within(ranges, segment):
            return
        yield operation, segment, ranges
