"""The disk that a node lends: one file, read and written in large direct transfers."""

import collections
import contextlib
import errno
import mmap
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvpool_server.node.storage.faults import Faults
from kvpool_server.node.storage.medium import Fill, Ranges
from kvpool_server.node.storage.segment_files import SegmentFiles
from kvpool_server.sizes import format_size

_ALIGNMENT = 4096
BUFFER_BYTES = 8 << 20
# A reader that has frozen holds a buffer until it is cut off, so many must be possible.
_KEPT_BUFFERS, _MOST_BUFFERS = 24, 512
_STUCK_S = 0.75
# Background work waits for a lull in the agents' reads, but no longer than this for each batch.
_LULL_S, _COURTESY_S = 0.01, 0.1


@dataclass
class _Run:
    offset: int  # In the file.
    at: int  # In the buffer.
    size: int = 0


class Disk:
    def __init__(self, claim: SegmentFiles, size_bytes: int, faults: Faults) -> None:
        """Raises OSError if the disk cannot hold the file."""
        self.id = secrets.randbits(64)
        self.size_bytes = size_bytes - size_bytes % _ALIGNMENT
        self._path, self._faults = claim.blocks, faults
        needed, free = claim.shortfall(self.size_bytes)
        if needed > free:
            shortage = f"it needs {format_size(needed)} more, and has {format_size(free)} free"
            raise OSError(errno.ENOSPC, shortage)
        self._fd = claim.open_blocks()
        os.ftruncate(self._fd, self.size_bytes)
        os.posix_fallocate(self._fd, 0, self.size_bytes)
        with contextlib.suppress(OSError):  # Some file systems have no direct I/O.
            buffered, self._fd = self._fd, claim.open_blocks(os.O_DIRECT)
            os.close(buffered)
        buffers = (_new_buffer() for _ in range(_KEPT_BUFFERS))  # They take memory once used.
        self._spare_buffers = collections.deque(buffers, _KEPT_BUFFERS)
        self._buffers_left = threading.Semaphore(_MOST_BUFFERS)
        self._busy_since: dict[int, float] = {}  # By thread.
        self._urgent_at = 0.0

    def __str__(self) -> str:
        return "disk"

    @property
    def is_stuck(self) -> bool:
        now = time.monotonic()
        return now - min(self._busy_since.copy().values(), default=now) > _STUCK_S

    def read(self, ranges: Ranges, is_urgent: bool) -> Iterator[list[memoryview]]:
        with self._buffer() as buffer:
            for places in self.read_into(buffer, ranges, is_urgent):
                yield [buffer[place] for place in places]

    def read_into(
        self, buffer: memoryview, ranges: Ranges, is_urgent: bool
    ) -> Iterator[list[slice]]:
        """What cannot be read comes as zeros, so that only the blocks there fail their checksum."""
        for runs, places in _batches(ranges):
            self._take_turn(is_urgent)
            for run in runs:
                span = buffer[run.at : run.at + run.size]
                moved = self._move(os.preadv, span, run.offset)
                span[moved:] = bytes(run.size - moved)
            self._take_turn(is_urgent)
            yield places

    def write(self, ranges: Ranges, fill: Fill) -> None:
        """Each range starts on a 4 KiB boundary, and owns the rest of its last 4 KiB."""
        with self._buffer() as buffer:
            for runs, places in _batches(ranges):
                self._take_turn(is_urgent=False)
                fill([buffer[place] for place in places])
                for run in runs:
                    span = buffer[run.at : run.at + run.size]
                    if self._move(os.pwritev, span, run.offset) < run.size:
                        raise OSError(errno.EIO, "the disk took only part of it")

    @contextlib.contextmanager
    def _buffer(self) -> Iterator[memoryview]:
        if not self._buffers_left.acquire(blocking=False):
            raise BlockingIOError
        with contextlib.ExitStack() as stack:
            stack.callback(self._buffers_left.release)
            try:
                buffer = self._spare_buffers.pop()
            except IndexError:
                buffer = _new_buffer()
            stack.callback(self._spare_buffers.append, buffer)
            yield buffer

    def _take_turn(self, is_urgent: bool) -> None:
        if is_urgent:
            self._urgent_at = time.monotonic()
            return
        latest = time.monotonic() + _COURTESY_S
        while time.monotonic() < min(self._urgent_at + _LULL_S, latest):
            time.sleep(_LULL_S)

    def _move(
        self, move: Callable[[int, list[memoryview], int], int], span: memoryview, offset: int
    ) -> int:
        """How many bytes moved."""
        self._busy_since[thread := threading.get_ident()] = time.monotonic()
        moved, why = 0, "the file is cut short, or the disk is full"
        try:
            moved = move(self._fd, [span], offset)
        except OSError as error:
            why = str(error)
        del self._busy_since[thread]
        if moved < len(span):
            self._faults.note(f"{self._path} failed at byte {offset + moved}: {why}")
        return moved


def _new_buffer() -> memoryview:
    pages = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


def _batches(ranges: Ranges) -> Iterator[tuple[list[_Run], list[slice]]]:
    """Aligned runs that fit in a buffer, and where in it the ranges lie."""
    batch: list[tuple[int, int]] = []
    room = BUFFER_BYTES
    for offset, size in ranges:
        while size:
            if room <= 2 * _ALIGNMENT:
                yield _lay_out(batch)
                batch, room = [], BUFFER_BYTES
            # A range is cut only at a boundary, so that no page is written twice.
            taken = min(size, room - _ALIGNMENT - offset % _ALIGNMENT)
            batch.append((offset, taken))
            room -= _round_up(offset + taken) - (offset & -_ALIGNMENT)
            offset, size = offset + taken, size - taken
    if batch:
        yield _lay_out(batch)


def _lay_out(ranges: Ranges) -> tuple[list[_Run], list[slice]]:
    """In the file's order, since a reader asks for its blocks first and their checksums last."""
    runs: list[_Run] = []
    starts = {}
    for offset, size in sorted(ranges):
        start = offset & -_ALIGNMENT
        if not runs or start > runs[-1].offset + runs[-1].size:
            runs.append(_Run(start, runs[-1].at + runs[-1].size if runs else 0))
        run = runs[-1]
        run.size = max(run.size, _round_up(offset + size) - run.offset)
        starts[offset] = run.at + offset - run.offset
    return runs, [slice(starts[offset], starts[offset] + size) for offset, size in ranges]


def _round_up(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
