"""The data protocols that a node serves. All integers are little-endian.

Unix socket: the node sends SEGMENT_OFFER with the segment's descriptor attached, then keeps the
connection open so that the agent sees it end.

TCP: a request is REQUEST, then its number of RANGEs. For WRITE the ranges' bytes follow, and the
node answers ACCEPTED once they are in the segment. For READ it answers ACCEPTED, then sends the
bytes. It closes the connection on any other request, such as one for another segment.
Zeros pad the ranges, ACCEPTED and the bytes, so that each ends on a multiple of 64 in its stream:
some CPUs copy into and out of a socket far more slowly unless both sides are equally aligned.

A disk's Unix socket offers a small window in place of the segment, and takes READ requests. The
node fills the window, then sends a uint64 count and that many RANGEs, which say where in it the
bytes lie. If more are to come, the agent sends ACCEPTED once it has copied those. Only the request
is padded.
"""

import contextlib
import os
import select
import socket
import struct
from collections.abc import Iterator

SEGMENT_OFFER = struct.Struct("<QQ")  # Segment id, size of the file.

MAGIC, READ, WRITE, ACCEPTED = b"KV1", b"R", b"W", b"Y"
REQUEST = struct.Struct("<3scIQ")  # MAGIC, READ or WRITE, number of ranges, segment id.
RANGE = struct.Struct("<QQ")  # Offset, size.
MAX_RANGES = 1 << 20

PROBE_S, _PROBES = 5, 4


def padding(size: int) -> bytes:
    return bytes(-size % 64)


def padded(message: bytes) -> bytes:
    return message + padding(len(message))


def start_read(connection: socket.socket, segment_id: int, ranges: bytes) -> None:
    request = REQUEST.pack(MAGIC, READ, len(ranges) // RANGE.size, segment_id)
    connection.sendall(padded(request + ranges))
    awaited = padded(ACCEPTED)
    while awaited:
        if not (more := connection.recv(len(awaited))) or not awaited.startswith(more):
            raise ConnectionError("it does not hold the segment that the master named")
        awaited = awaited.removeprefix(more)


def probe_when_idle(connection: socket.socket) -> None:
    """End a TCP connection whose peer vanished, or whose reset was lost. Linux waits two hours."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)


def has_ended(connection: socket.socket) -> bool:
    """For a connection on which the node has nothing more to send."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """Yield a name for a Unix socket that fits the kernel's 108 bytes, however deep it lies."""
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
