"""The disk that a node lends: one file, read and written in large direct transfers."""

import contextlib
import errno
import mmap
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvpool_server.master.sizes import format_size
from kvpool_server.node.faults import Faults
from kvpool_server.node.folder import Claim
from kvpool_server.node.medium import Fill, Ranges

_ALIGNMENT = 4096
_BUFFER_BYTES = 4 << 20
_BUFFERS = 64  # Only those that are used take memory.
_STUCK_S = 0.75
# Background work waits for a lull in the agents' reads, but no longer than this for each batch.
_LULL_S, _COURTESY_S = 0.01, 0.1


@dataclass
class _Run:
    offset: int  # In the file.
    at: int  # In the buffer.
    size: int = 0


class Disk:
    def __init__(self, claim: Claim, size_bytes: int, faults: Faults) -> None:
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
        self._buffers = queue.LifoQueue[memoryview]()
        for _ in range(_BUFFERS):
            pages = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._buffers.put(memoryview(pages))
        self._busy_since: dict[int, float] = {}  # By thread.
        self._urgent_at = 0.0

    def __str__(self) -> str:
        return "disk"

    @property
    def is_stuck(self) -> bool:
        now = time.monotonic()
        return now - min(self._busy_since.copy().values(), default=now) > _STUCK_S

    def read(self, ranges: Ranges, is_urgent: bool) -> Iterator[list[memoryview]]:
        """What cannot be read comes as zeros, so that only the blocks there fail their checksum."""
        with self._buffer() as buffer:
            for runs, places in _batches(ranges):
                self._take_turn(is_urgent)
                for run in runs:
                    span = buffer[run.at : run.at + run.size]
                    try:
                        self._move(os.preadv, span, run.offset)
                    except OSError:
                        span[:] = bytes(run.size)
                self._take_turn(is_urgent)
                yield [buffer[place] for place in places]

    def write(self, ranges: Ranges, fill: Fill) -> None:
        """Each range starts on a 4 KiB boundary, and owns the rest of its last 4 KiB."""
        with self._buffer() as buffer:
            for runs, places in _batches(ranges):
                self._take_turn(is_urgent=False)
                fill([buffer[place] for place in places])
                for run in runs:
                    self._move(os.pwritev, buffer[run.at : run.at + run.size], run.offset)

    @contextlib.contextmanager
    def _buffer(self) -> Iterator[memoryview]:
        try:
            buffer = self._buffers.get(timeout=2)
        except queue.Empty:
            raise TimeoutError from None
        try:
            yield buffer
        finally:
            self._buffers.put(buffer)

    def _take_turn(self, is_urgent: bool) -> None:
        if is_urgent:
            self._urgent_at = time.monotonic()
            return
        latest = time.monotonic() + _COURTESY_S
        while time.monotonic() < min(self._urgent_at + _LULL_S, latest):
            time.sleep(_LULL_S)

    def _move(
        self, move: Callable[[int, list[memoryview], int], int], span: memoryview, offset: int
    ) -> None:
        self._busy_since[thread := threading.get_ident()] = time.monotonic()
        try:
            if move(self._fd, [span], offset) < len(span):
                raise OSError(errno.EIO, "the file is cut short, or the disk is full")
        except OSError as error:
            self._faults.note(f"{self._path} failed at byte {offset}: {error.strerror}")
            raise
        finally:
            del self._busy_since[thread]


def _batches(ranges: Ranges) -> Iterator[tuple[list[_Run], list[slice]]]:
    """Aligned runs that fill a buffer, and where in it the ranges lie. Neighbours share a run."""
    runs: list[_Run] = []
    places: list[slice] = []
    for offset, size in ranges:
        while size:
            start, run = offset & -_ALIGNMENT, runs[-1] if runs else None
            if not run or not run.offset <= start <= run.offset + run.size:
                run = _Run(start, run.at + run.size if run else 0)
            at = run.at + offset - run.offset
            if at >= _BUFFER_BYTES:
                yield runs, places
                runs, places = [], []
                continue
            if not run.size:
                runs.append(run)
            taken = min(size, _BUFFER_BYTES - at)
            places.append(slice(at, at + taken))
            offset, size = offset + taken, size - taken
            run.size = max(run.size, offset + -offset % _ALIGNMENT - run.offset)
    if runs:
        yield runs, places
