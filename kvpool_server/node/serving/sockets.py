"""Scatter-gather sends and receives that repeat until every byte has moved."""

import socket
import struct
from collections.abc import Callable

_IOV_MAX = 1024


def set_stall_timeout(connection: socket.socket, timeout_s: int) -> None:
    """Make a send or receive fail if it blocks for this long.

    Python's own timeouts would make the socket non-blocking, and so every receive short.
    """
    connection.settimeout(None)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", timeout_s, 0))


def send_all(connection: socket.socket, buffers: list[memoryview]) -> None:
    _move_all(connection.sendmsg, buffers)


def receive_all(connection: socket.socket, buffers: list[memoryview]) -> None:
    _move_all(lambda some: connection.recvmsg_into(some, 0, socket.MSG_WAITALL)[0], buffers)


def _move_all(move: Callable[[list[memoryview]], int], buffers: list[memoryview]) -> None:
    """Call `move` until every buffer is done. It trims the list's items as it goes."""
    first = 0
    while first < len(buffers):
        moved_bytes = move(buffers[first : first + _IOV_MAX])
        if not moved_bytes:
            raise ConnectionResetError
        while first < len(buffers) and moved_bytes >= len(buffers[first]):
            moved_bytes -= len(buffers[first])
            first += 1
        if moved_bytes:
            buffers[first] = buffers[first][moved_bytes:]
