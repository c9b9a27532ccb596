"""Serves a disk segment to an agent on this host, through a read buffer that the two share.

kvpool_client/_common/protocol/wire.py describes the protocol.
"""

import contextlib
import socket

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol import wire
from kvpool_server.node.serving.requests import read_requests
from kvpool_server.node.serving.unix_server import send_handshake
from kvpool_server.node.storage.disk import DiskSegment
from kvpool_server.node.storage.memory import MemorySegment


def serve_read_buffer(disk: DiskSegment, connection: socket.socket) -> None:
    """Give the connection a read buffer of its own, and answer its reads until it ends."""
    try:
        read_buffer = MemorySegment(disk.buffer_bytes, memfd_name="read_buffer")
    except ConfigError:  # There is no memory for it, so the agent will use TCP.
        return
    with contextlib.closing(read_buffer):
        send_handshake(connection, disk.id, read_buffer)
        for operation, _, ranges in read_requests({disk.id: disk}, connection):
            if operation != wire.READ:
                return
            bytes_left = sum(size for _, size in ranges)
            for slices in disk.read_into(read_buffer.mapping.view(), ranges, is_urgent=True):
                filled = [(where.start, where.stop - where.start) for where in slices]
                table = b"".join(wire.RANGE.pack(offset, size) for offset, size in filled)
                connection.sendall(len(filled).to_bytes(8, "little") + table)
                bytes_left -= sum(size for _, size in filled)
                # The agent must have copied this batch before the next one overwrites it.
                if bytes_left and connection.recv(1) != wire.ACCEPTED:
                    return
