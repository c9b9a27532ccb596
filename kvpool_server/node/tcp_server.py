"""Serves ranges of the segment over TCP. The kernel copies straight to and from it."""

import socket
import struct
from collections.abc import Callable

from kvpool_client import _wire
from kvpool_server.node.segment import Segment

_IOV_MAX = 1024
# A peer that stalls this long in the middle of a request is cut off.
_STALL = struct.pack("ll", 10, 0)


def serve_ranges(segment: Segment, connection: socket.socket) -> None:
    """Returns, which closes the connection, at the first request that is not valid."""
    memory = segment.mapping.view()[: segment.size_bytes]
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _STALL)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _STALL)

    def receive(pieces: list[memoryview]) -> int:
        return connection.recvmsg_into(pieces, 0, socket.MSG_WAITALL)[0]

    while True:
        try:
            header = connection.recv(_wire.REQUEST.size, socket.MSG_WAITALL)
        except BlockingIOError:  # Idle, which is no fault.
            continue
        if len(header) != _wire.REQUEST.size:
            return
        magic, operation, count, segment_id = _wire.REQUEST.unpack(header)
        if magic != _wire.MAGIC or segment_id != segment.id or count > _wire.MAX_RANGES:
            return
        table = memoryview(bytearray(count * _wire.RANGE.size))
        _move_all(receive, [table] if count else [])
        pieces = []
        for offset, size in _wire.RANGE.iter_unpack(table):
            if not size or offset + size > segment.size_bytes:
                return
            pieces.append(memory[offset : offset + size])
        if operation == _wire.READ:
            _move_all(connection.sendmsg, [memoryview(_wire.ACCEPTED), *pieces])
        elif operation == _wire.WRITE:
            _move_all(receive, pieces)
            connection.sendall(_wire.ACCEPTED)
        else:
            return


def _move_all(move: Callable[[list[memoryview]], int], pieces: list[memoryview]) -> None:
    first = 0
    while first < len(pieces):
        moved = move(pieces[first : first + _IOV_MAX])
        if not moved:
            raise ConnectionResetError
        while first < len(pieces) and moved >= len(pieces[first]):
            moved -= len(pieces[first])
            first += 1
        if moved:
            pieces[first] = pieces[first][moved:]
