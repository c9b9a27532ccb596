"""Fetches the blocks that the master wants in a segment, from this node or another."""

import contextlib
import functools
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from kvpool_client._common.protocol import wire
from kvpool_client._common.protocol.constants import COPY_S
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.node.serving.sockets import limit_stalls, receive_all
from kvpool_server.node.storage.medium import Fill, Medium, lie_within

_STALL_S = 2
# Two keep a disk busy, and leave one at work when a source is frozen.
_THREADS = 2


class Copier:
    """It serves one stream, since another master may have other plans for the same places."""

    def __init__(
        self, target: Medium, media: dict[int, Medium], report: Callable[[int, bool], None]
    ) -> None:
        self._target, self._media, self._report = target, media, report
        self._jobs = queue.SimpleQueue[tuple[pb.Copy, float] | None]()
        self._threads = 0
        self._is_closed = False

    def add(self, copy: pb.Copy) -> None:
        self._jobs.put((copy, time.monotonic() + COPY_S))
        if self._threads < _THREADS:
            self._threads += 1
            threading.Thread(target=self._work, name="copier", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        for _ in range(_THREADS):
            self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            copy, deadline = job
            is_wanted = functools.partial(self._is_wanted, deadline)
            self._report(copy.number, carry_out(copy, self._target, self._media, is_wanted))

    def _is_wanted(self, deadline: float) -> bool:
        return not self._is_closed and time.monotonic() < deadline


def carry_out(
    copy: pb.Copy, target: Medium, media: dict[int, Medium], is_wanted: Callable[[], bool]
) -> bool:
    ranges = list(wire.RANGE.iter_unpack(copy.target_ranges))
    if not (is_wanted() and lie_within(ranges, target)):
        return False
    source = media.get(copy.source.segment_id)
    try:
        with _from_here(source, copy) if source else _from_afar(copy) as fill:

            def fill_if_wanted(pieces: list[memoryview]) -> None:
                if not is_wanted():  # Its places may be another block's by now.
                    raise TimeoutError
                fill(pieces)

            target.write(ranges, fill_if_wanted)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _from_here(source: Medium, copy: pb.Copy) -> Iterator[Fill]:
    batches = source.read(list(wire.RANGE.iter_unpack(copy.source_ranges)), is_urgent=False)
    arrays = (np.frombuffer(piece, np.uint8) for batch in batches for piece in batch)
    rest = np.empty(0, np.uint8)

    def fill(pieces: list[memoryview]) -> None:
        nonlocal rest
        for piece in pieces:
            unfilled = np.frombuffer(piece, np.uint8)
            while len(unfilled):
                rest = rest if len(rest) else next(arrays)
                size = min(len(rest), len(unfilled))
                unfilled[:size] = rest[:size]  # numpy lets go of the GIL for it.
                rest, unfilled = rest[size:], unfilled[size:]

    yield fill


@contextlib.contextmanager
def _from_afar(copy: pb.Copy) -> Iterator[Fill]:
    with socket.create_connection((copy.source.host, copy.source.port), _STALL_S) as connection:
        limit_stalls(connection, _STALL_S)
        wire.start_read(connection, copy.source.segment_id, copy.source_ranges)
        yield functools.partial(receive_all, connection)
