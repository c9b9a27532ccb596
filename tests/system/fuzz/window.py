"""Both ends of a disk's window: the node's beside a plain model, and the agent's on any answer."""

import contextlib
import ctypes
import io
import mmap
import os
import socket
from unittest import mock

import atheris
import numpy as np

from kvpool_client._common.protocol import wire
from kvpool_client._common.protocol.constants import TICKET
from kvpool_client._memory.batches import Batch
from kvpool_client._native import DataPlane, Transfer
from kvpool_client._transfer.handle import Result
from kvpool_server.node.serving.window_server import serve_window
from system.fuzz import tcp

WINDOW_BYTES = 16384  # Small, so that a request takes several fillings.
for module in ("storage.disk", "serving.window_server"):
    mock.patch(f"kvpool_server.node.{module}.BUFFER_BYTES", WINDOW_BYTES).start()

VALUE, WINDOW = tcp.CONTENTS[:1000], os.memfd_create("window")
PLANE, SOCKET_PATH = DataPlane(1, 60), f"{tcp.folder}/node.sock"
LISTENER = socket.create_server(SOCKET_PATH, family=socket.AF_UNIX)
TICKETS = np.array([(1, 0, len(VALUE) + 8, 0, 1)], TICKET).tobytes()


class Connection(tcp.Connection):
    """It copies what the node points to, and answers each filling with the next of `answers`."""

    def __init__(self, incoming, answers):
        super().__init__(incoming, 700)
        self._answers, self.is_refused = iter(answers), False

    def sendmsg(self, pieces, ancillary):
        assert wire.SEGMENT_OFFER.unpack(pieces[0])[0] == tcp.DISK
        self._window = mmap.mmap(ancillary[0][2][0], WINDOW_BYTES)

    def sendall(self, answer):
        assert not self.is_refused
        places = [*wire.RANGE.iter_unpack(answer[8:])]
        assert 0 < len(places) == int.from_bytes(answer[:8], "little")
        for at, size in places:
            assert 0 < size <= WINDOW_BYTES - at
            self.sent += self._window[at : at + size]

    def recv(self, size, flags=0):
        if size > 1:
            return super().recv(size, flags)
        self.is_refused = (answer := next(self._answers, wire.ACCEPTED)) != wire.ACCEPTED
        return answer


def check(data):
    source = atheris.FuzzedDataProvider(data)
    (_check_node if source.ConsumeBool() else _check_agent)(source)


def _check_node(source):
    answers = [source.PickValueInList([b"Y"] * 6 + [b"", b"N"]) for _ in range(2)]
    incoming = tcp.requests(source, [tcp.DISK] * 7 + [tcp.MEMORY], [b"R"] * 6 + [b"W", b"?"])
    connection = Connection(incoming, answers)
    with contextlib.suppress(ConnectionResetError):
        serve_window(tcp.MEDIA[tcp.DISK], connection)
    expected = tcp.model(io.BytesIO(incoming), {tcp.DISK: tcp.CONTENTS}, answer=bytes)
    assert connection.sent == expected[: len(connection.sent) if connection.is_refused else None]


def _check_agent(source):
    """The block lies at the window's start. An answer that goes astray must give a miss."""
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
    get = _start(link, False, into := bytearray(b"x" * len(VALUE)))
    with LISTENER.accept()[0] as node:
        socket.send_fds(node, [wire.SEGMENT_OFFER.pack(tcp.DISK, WINDOW_BYTES)], [WINDOW])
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


def _fill_window():
    link = PLANE.add_link("writer", 0)
    address = link.open_memory(WINDOW_BYTES, [])
    (put := _start(link, True, VALUE)).wait()
    assert put.results()[0] == Result.MOVED
    os.write(WINDOW, ctypes.string_at(address, WINDOW_BYTES))


_fill_window()
