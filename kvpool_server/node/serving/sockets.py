"""Scatter-gather transfers that go on until every byte has moved."""

import socket
import struct
from collections.abc import Callable

_IOV_MAX = 1024


def limit_stalls(connection: socket.socket, seconds: int) -> None:
    """Python's own timeouts would make the socket non-blocking, and every receive short."""
    connection.settimeout(None)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def send_all(connection: socket.socket, pieces: list[memoryview]) -> None:
    _move_all(connection.sendmsg, pieces)


def receive_all(connection: socket.socket, pieces: list[memoryview]) -> None:
    _move_all(lambda some: connection.recvmsg_into(some, 0, socket.MSG_WAITALL)[0], pieces)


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
