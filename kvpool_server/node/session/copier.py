"""Runs the copies that the master orders. Each fetches blocks from another segment, or wipes."""

import contextlib
import functools
import math
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from kvpool_client._common.protocol import wire
from kvpool_client._common.protocol.constants import COPY_S
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.node.serving.sockets import receive_all, set_stall_timeout
from kvpool_server.node.storage.segment import Fill, Segment, lie_within
from kvpool_server.node.storage.wipe import wipe

_STALL_TIMEOUT_S = 2
# Two threads keep a disk busy, and one still works when the other's source is frozen.
_MAX_THREADS = 2


class Copier:
    """A queue of copies into one segment, with the threads that run them.

    It lasts for one session, since the next master may give the same places to other blocks. It
    is not a ThreadPoolExecutor, whose threads would keep a node with a hung disk from exiting.
    """

    def __init__(
        self, target: Segment, segments: Mapping[int, Segment], on_end: Callable[[int, bool], None]
    ) -> None:
        """`on_end` is called with each copy's number, and whether it succeeded."""
        self._target = target
        self._segments = segments
        self._on_end = on_end
        # Each copy with its deadline. None stops a thread.
        self._queue = queue.SimpleQueue[tuple[pb.Copy, float] | None]()
        self._num_threads = 0
        self._is_closed = False

    def add(self, copy: pb.Copy) -> None:
        self._queue.put((copy, math.inf if copy.is_wipe else time.monotonic() + COPY_S))
        if self._num_threads < _MAX_THREADS:
            self._num_threads += 1
            threading.Thread(target=self._work, name="copier", daemon=True).start()

    def close(self) -> None:
        """Cancel the unfinished copies, without waiting for the threads."""
        self._is_closed = True
        for _ in range(_MAX_THREADS):
            self._queue.put(None)

    def _work(self) -> None:
        for copy, deadline in iter(self._queue.get, None):
            is_wanted = functools.partial(self._is_wanted, deadline)
            is_copied = run_copy(copy, self._target, self._segments, is_wanted)
            self._on_end(copy.number, is_copied)

    def _is_wanted(self, deadline: float) -> bool:
        return not self._is_closed and time.monotonic() < deadline


def run_copy(
    copy: pb.Copy, target: Segment, segments: Mapping[int, Segment], is_wanted: Callable[[], bool]
) -> bool:
    """Fetch the bytes into `target`, and return whether all arrived.

    The source is one of this node's `segments`, or else is read over TCP. The copy stops at the
    first batch for which `is_wanted` returns False.
    """
    ranges = list(wire.RANGE.iter_unpack(copy.target_ranges))
    if not (is_wanted() and lie_within(ranges, target)):
        return False
    if copy.is_wipe:
        return wipe(target, ranges, is_wanted)
    local_source = segments.get(copy.source.segment_id)
    reader = _read_local(local_source, copy) if local_source else _read_remote(copy)
    try:
        with reader as fill:

            def fill_if_wanted(buffers: list[memoryview]) -> None:
                if not is_wanted():  # The target ranges may belong to another block by now.
                    raise TimeoutError
                fill(buffers)

            target.write(ranges, fill_if_wanted)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _read_local(source: Segment, copy: pb.Copy) -> Iterator[Fill]:
    batches = source.read(list(wire.RANGE.iter_unpack(copy.source_ranges)), is_urgent=False)
    arrays = (np.frombuffer(view, np.uint8) for batch in batches for view in batch)
    unread = np.empty(0, np.uint8)

    def fill(buffers: list[memoryview]) -> None:
        nonlocal unread
        for buffer in buffers:
            unfilled = np.frombuffer(buffer, np.uint8)
            while len(unfilled):
                if not len(unread):
                    unread = next(arrays)
                size = min(len(unread), len(unfilled))
                unfilled[:size] = unread[:size]  # numpy releases the GIL while it copies.
                unread = unread[size:]
                unfilled = unfilled[size:]

    yield fill


@contextlib.contextmanager
def _read_remote(copy: pb.Copy) -> Iterator[Fill]:
    address = (copy.source.host, copy.source.port)
    with socket.create_connection(address, _STALL_TIMEOUT_S) as connection:
        set_stall_timeout(connection, _STALL_TIMEOUT_S)
        wire.start_read(connection, copy.source.segment_id, copy.source_ranges)
        yield functools.partial(receive_all, connection)
