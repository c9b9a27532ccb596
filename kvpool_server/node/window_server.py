"""Serves a disk to an agent on this host, through memory that the two share."""

import contextlib
import socket

from kvpool_client import _wire
from kvpool_client._errors import ConfigError
from kvpool_server.node.disk import BUFFER_BYTES, Disk
from kvpool_server.node.requests import read_requests
from kvpool_server.node.segment import Segment
from kvpool_server.node.unix_server import offer


def serve_window(disk: Disk, connection: socket.socket) -> None:
    try:
        window = Segment(BUFFER_BYTES, name="window")
    except ConfigError:  # There is no memory for it, so the agent will use TCP.
        return
    with contextlib.closing(window):
        offer(connection, disk.id, window)
        for operation, _, ranges in read_requests({disk.id: disk}, connection):
            if operation != _wire.READ:
                return
            bytes_left = sum(size for _, size in ranges)
            for places in disk.read_into(window.mapping.view(), ranges, is_urgent=True):
                table = (
                    _wire.RANGE.pack(place.start, place.stop - place.start) for place in places
                )
                connection.sendall(len(places).to_bytes(8, "little") + b"".join(table))
                bytes_left -= sum(place.stop - place.start for place in places)
                if bytes_left and connection.recv(1) != _wire.ACCEPTED:
                    return
