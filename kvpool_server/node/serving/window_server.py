"""Serves a disk to an agent on this host, through memory that the two share."""

import contextlib
import socket

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol import wire
from kvpool_server.node.serving.requests import read_requests
from kvpool_server.node.serving.unix_server import offer
from kvpool_server.node.storage.disk import BUFFER_BYTES, Disk
from kvpool_server.node.storage.segment import Segment


def serve_window(disk: Disk, connection: socket.socket) -> None:
    try:
        window = Segment(BUFFER_BYTES, name="window")
    except ConfigError:  # There is no memory for it, so the agent will use TCP.
        return
    with contextlib.closing(window):
        offer(connection, disk.id, window)
        for operation, _, ranges in read_requests({disk.id: disk}, connection):
            if operation != wire.READ:
                return
            bytes_left = sum(size for _, size in ranges)
            for places in disk.read_into(window.mapping.view(), ranges, is_urgent=True):
                table = (wire.RANGE.pack(place.start, place.stop - place.start) for place in places)
                connection.sendall(len(places).to_bytes(8, "little") + b"".join(table))
                bytes_left -= sum(place.stop - place.start for place in places)
                if bytes_left and connection.recv(1) != wire.ACCEPTED:
                    return
