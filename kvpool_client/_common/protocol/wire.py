"""The data protocols that a node serves. All integers are little-endian.

Unix socket: the node sends SEGMENT_HANDSHAKE with the segment's descriptor attached. It then keeps
the connection open, so that the agent can tell when the node has ended.

TCP: a request is REQUEST, then its number of RANGEs. For WRITE the ranges' bytes follow, and the
node answers ACCEPTED once they are in the segment. For READ it answers ACCEPTED, then sends the
bytes. It closes the connection on any other request, such as one for another segment.
Zeros pad the ranges, ACCEPTED and the bytes, so that each ends on a multiple of 64 in its stream:
some CPUs copy into and out of a socket far more slowly unless both sides are equally aligned.

A disk's Unix socket sends a small read buffer in place of the segment, and takes READ requests. The
node fills the read buffer, then sends a uint64 count and that many RANGEs, which say where in it
the bytes lie. If more are to come, the agent sends ACCEPTED once it has copied those. Only the
request is padded.

The constants are defined in native/wire_format.h, which the agent's C++ uses too.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

from kvpool_client import _native

SEGMENT_HANDSHAKE = struct.Struct(_native.WIRE_HANDSHAKE_FORMAT)  # Segment id, size of the file.

MAGIC = _native.WIRE_MAGIC
READ = _native.WIRE_READ
WRITE = _native.WIRE_WRITE
ACCEPTED = _native.WIRE_ACCEPTED
# MAGIC, READ or WRITE, number of ranges, segment id.
REQUEST = struct.Struct(_native.WIRE_REQUEST_FORMAT)
RANGE = struct.Struct(_native.WIRE_RANGE_FORMAT)  # Offset, size.
MAX_RANGES = _native.WIRE_MAX_RANGES

PROBE_S = _native.WIRE_KEEPALIVE_INTERVAL_S  # Between the keep-alive probes of an idle connection.


def padding(size: int) -> bytes:
    """Return the zeros that follow a message of this size."""
    return bytes(-size % _native.WIRE_ALIGNMENT_BYTES)


def padded(message: bytes) -> bytes:
    return message + padding(len(message))


def start_read(connection: socket.socket, segment_id: int, ranges: bytes) -> None:
    """Send a READ of packed RANGEs, and wait until it is accepted. The bytes come next."""
    request = REQUEST.pack(MAGIC, READ, len(ranges) // RANGE.size, segment_id)
    connection.sendall(padded(request + ranges))
    awaited = padded(ACCEPTED)
    while awaited:
        received = connection.recv(len(awaited))
        if not received or not awaited.startswith(received):
            raise ConnectionError("it does not hold the segment that the master named")
        awaited = awaited.removeprefix(received)


def probe_when_idle(connection: socket.socket) -> None:
    """Turn on keep-alive probes, so that the connection ends if its peer vanishes.

    They also find a reset that was lost. Linux's own default is to wait two hours.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _native.WIRE_KEEPALIVE_PROBES)


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """Yield a name for a Unix socket that fits the kernel's 108 bytes, however deep it lies."""
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
