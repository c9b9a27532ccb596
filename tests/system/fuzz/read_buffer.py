"""Fuzzes both ends of a disk's read buffer.

The node's end is compared with a model of the protocol, and the agent's end gets any answer.
"""

import contextlib
import ctypes
import io
import mmap
import os
import socket

import atheris
import numpy as np

from kvpool_client._common.protocol import wire
from kvpool_client._common.protocol.constants import TICKET
from kvpool_client._memory.batches import Batch
from kvpool_client._native import DataPlane, Transfer
from kvpool_client._transfer.handle import Result
from kvpool_server.node.serving.read_buffer_server import serve_read_buffer
from system.fuzz import tcp

BUFFER_BYTES = 16384  # Small, so that a request takes several batches.
DISK = tcp.make_disk(buffer_bytes=BUFFER_BYTES)

VALUE = tcp.CONTENTS[:1000]
BUFFER_FD = os.memfd_create("read_buffer")
PLANE = DataPlane(1, 60)
SOCKET_PATH = f"{tcp.folder}/node.sock"
LISTENER = socket.create_server(SOCKET_PATH, family=socket.AF_UNIX)
TICKETS = np.array([(1, 0, len(VALUE) + 8, 0, 1)], TICKET).tobytes()


class Connection(tcp.Connection):
    """A stand-in for the agent. It copies each batch, and replies with the next of `answers`."""

    def __init__(self, incoming, answers):
        super().__init__(incoming, 700)
        self._answers = iter(answers)
        self.is_refused = False

    def sendmsg(self, pieces, ancillary):
        assert wire.SEGMENT_HANDSHAKE.unpack(pieces[0])[0] == tcp.DISK
        self._read_buffer = mmap.mmap(ancillary[0][2][0], BUFFER_BYTES)

    def sendall(self, answer):
        assert not self.is_refused
        ranges = [*wire.RANGE.iter_unpack(answer[8:])]
        assert 0 < len(ranges) == int.from_bytes(answer[:8], "little")
        for at, size in ranges:
            assert 0 < size <= BUFFER_BYTES - at
            self.sent += self._read_buffer[at : at + size]

    def recv(self, size, flags=0):
        if size > 1:
            return super().recv(size, flags)
        answer = next(self._answers, wire.ACCEPTED)
        self.is_refused = answer != wire.ACCEPTED
        return answer


def check(data):
    source = atheris.FuzzedDataProvider(data)
    if source.ConsumeBool():
        _check_node(source)
    else:
        _check_agent(source)


def _check_node(source):
    answers = [source.PickValueInList([b"Y"] * 6 + [b"", b"N"]) for _ in range(2)]
    incoming = tcp.requests(source, [tcp.DISK] * 7 + [tcp.MEMORY], [b"R"] * 6 + [b"W", b"?"])
    connection = Connection(incoming, answers)
    with contextlib.suppress(ConnectionResetError):
        serve_read_buffer(DISK, connection)
    expected = tcp.model(io.BytesIO(incoming), {tcp.DISK: tcp.CONTENTS}, answer=bytes)
    assert connection.sent == expected[: len(connection.sent) if connection.is_refused else None]


def _check_agent(source):
    """The block is at the read buffer's start. An answer that points elsewhere must give a miss."""
    answers, at = b"", 0
    while at < len(VALUE) + 8 and source.remaining_bytes():
        count = source.ConsumeIntInRange(0, 3)
        answers += tcp.number(source, count).to_bytes(8, "little")
        for _ in range(count):
            size = source.ConsumeIntInRange(0, len(VALUE))
            answers += wire.RANGE.pack(tcp.number(source, at), tcp.number(source, size))
            at += size
    link = PLANE.add_link("node", tcp.DISK)
    link.open_disk("", 0, SOCKET_PATH)
    into = bytearray(b"x" * len(VALUE))
    get = _start(link, False, into)
    with LISTENER.accept()[0] as node:
        socket.send_fds(node, [wire.SEGMENT_HANDSHAKE.pack(tcp.DISK, BUFFER_BYTES)], [BUFFER_FD])
        with contextlib.suppress(ConnectionError):
            node.sendall(answers)
        node.shutdown(socket.SHUT_WR)
        get.wait()
    link.close()
    assert into == (VALUE if get.results()[0] == Result.MOVED else bytes(len(VALUE)))


def _start(link, is_put, value):
    values = Batch([value], 1, writable=not is_put).values
    transfer = Transfer(is_put, 0, bytes(32), TICKETS, b"", values)
    PLANE.start(transfer, {0: link}, None, None)
    return transfer


def _fill_read_buffer():
    """Put VALUE and its checksum at the start of the read buffer, by way of a real put."""
    link = PLANE.add_link("writer", 0)
    address = link.open_memory(BUFFER_BYTES, [])
    put = _start(link, True, VALUE)
    put.wait()
    assert put.results()[0] == Result.MOVED
    os.write(BUFFER_FD, ctypes.string_at(address, BUFFER_BYTES))


_fill_read_buffer()
