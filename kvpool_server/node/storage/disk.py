"""A node's disk segment: one file, read and written in large batches with direct I/O."""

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

from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.segment import Fill, Ranges
from kvpool_server.node.storage.segment_files import SegmentFiles
from kvpool_server.sizes import format_size

DEFAULT_BUFFER_BYTES = 8 << 20

_PAGE_BYTES = 4096  # Direct I/O needs offsets and sizes that are multiples of this.
_MAX_SPARE_BUFFERS = 24
# A frozen reader holds a buffer until its connection times out, so many must be allowed.
_MAX_BUFFERS = 512
_STUCK_AFTER_S = 0.75
# Each batch of background work waits until no agent has read for _IDLE_S, up to _MAX_DELAY_S.
_IDLE_S = 0.01
_MAX_DELAY_S = 0.1


@dataclass
class _PageRun:
    """Consecutive pages of the file, which one system call moves to or from a buffer."""

    file_offset: int
    buffer_offset: int
    size_bytes: int = 0

    def view_in(self, buffer: memoryview) -> memoryview:
        return buffer[self.buffer_offset : self.buffer_offset + self.size_bytes]


class DiskSegment:
    """A segment that is stored in a file on disk. Any number of threads may use it at once."""

    def __init__(
        self,
        files: SegmentFiles,
        size_bytes: int,
        errors: FileErrors,
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> None:
        """`buffer_bytes` is the size of a batch. Raises OSError if the file does not fit."""
        self.id = secrets.randbits(64)
        self.size_bytes = _round_down(size_bytes)
        self.buffer_bytes = buffer_bytes
        self._path = files.blocks_path
        self.folder = self._path.parent.absolute()
        self._errors = errors
        needed, free = files.needed_and_free_bytes(self.size_bytes)
        if needed > free:
            shortage = f"it needs {format_size(needed)} more, and has {format_size(free)} free"
            raise OSError(errno.ENOSPC, shortage)
        self._fd = files.open_blocks()
        os.ftruncate(self._fd, self.size_bytes)
        os.posix_fallocate(self._fd, 0, self.size_bytes)
        with contextlib.suppress(OSError):  # Some file systems have no direct I/O.
            buffered_fd = self._fd
            self._fd = files.open_blocks(os.O_DIRECT)
            os.close(buffered_fd)
        # A buffer takes no memory until it is first used.
        buffers = (_new_buffer(buffer_bytes) for _ in range(_MAX_SPARE_BUFFERS))
        self._spare_buffers = collections.deque(buffers, _MAX_SPARE_BUFFERS)
        self._buffers_left = threading.Semaphore(_MAX_BUFFERS)
        self._io_started_at: dict[int, float] = {}  # For each thread that is in a read or write.
        self._last_urgent_read_at = 0.0

    def __str__(self) -> str:
        return f"the disk at {self._path.parent}"

    @property
    def is_stuck(self) -> bool:
        now = time.monotonic()
        return now - min(self._io_started_at.copy().values(), default=now) > _STUCK_AFTER_S

    def read(self, ranges: Ranges, is_urgent: bool) -> Iterator[list[memoryview]]:
        with self._borrow_buffer() as buffer:
            for slices in self.read_into(buffer, ranges, is_urgent):
                yield [buffer[where] for where in slices]

    def read_into(
        self, buffer: memoryview, ranges: Ranges, is_urgent: bool
    ) -> Iterator[list[slice]]:
        """Fill the buffer with one batch after another, and yield where each one's bytes lie.

        The buffer must hold `buffer_bytes`. Bytes that cannot be read come as zeros, so that only
        the blocks there fail their checksum.
        """
        for runs, slices in _batches(ranges, self.buffer_bytes):
            self._give_priority_to_agents(is_urgent)
            for run in runs:
                view = run.view_in(buffer)
                read_bytes = self._timed_io(os.preadv, view, run.file_offset)
                view[read_bytes:] = bytes(run.size_bytes - read_bytes)
            self._give_priority_to_agents(is_urgent)
            yield slices

    def write(self, ranges: Ranges, fill: Fill) -> None:
        """Each range must start on a 4 KiB boundary. The rest of its last 4 KiB becomes zeros."""
        with self._borrow_buffer() as buffer:
            for runs, slices in _batches(ranges, self.buffer_bytes):
                self._give_priority_to_agents(is_urgent=False)
                for where in slices:  # The buffer still holds other blocks, perhaps purged ones.
                    padding = buffer[where.stop : _round_up(where.stop)]
                    padding[:] = bytes(len(padding))
                fill([buffer[where] for where in slices])
                for run in runs:
                    written_bytes = self._timed_io(os.pwritev, run.view_in(buffer), run.file_offset)
                    if written_bytes < run.size_bytes:
                        raise OSError(errno.EIO, "the disk took only part of it")

    def written_parts(self, ranges: Ranges) -> Ranges:
        """A file system takes space that is allocated, but was never written, for a hole."""
        parts = []
        for offset, size in ranges:
            end = offset + size
            while offset < end and (data := self._next_data(offset)) < end:
                start = _round_down(data)
                offset = min(end, _round_up(os.lseek(self._fd, data, os.SEEK_HOLE)))
                parts.append((start, offset - start))
        return parts

    def flush(self) -> None:
        """Ends a wipe. The spare buffers are replaced, since they hold the last blocks moved."""
        os.fdatasync(self._fd)
        self._spare_buffers.extend(
            [_new_buffer(self.buffer_bytes) for _ in range(_MAX_SPARE_BUFFERS)]
        )

    def _next_data(self, offset: int) -> int:
        try:
            return os.lseek(self._fd, offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return self.size_bytes

    @contextlib.contextmanager
    def _borrow_buffer(self) -> Iterator[memoryview]:
        """Raises BlockingIOError if every buffer is in use."""
        if not self._buffers_left.acquire(blocking=False):
            raise BlockingIOError
        with contextlib.ExitStack() as stack:
            stack.callback(self._buffers_left.release)
            try:
                buffer = self._spare_buffers.pop()
            except IndexError:
                buffer = _new_buffer(self.buffer_bytes)
            stack.callback(self._spare_buffers.append, buffer)
            yield buffer

    def _give_priority_to_agents(self, is_urgent: bool) -> None:
        """Note the time of an urgent read. Delay other work while urgent reads keep coming."""
        if is_urgent:
            self._last_urgent_read_at = time.monotonic()
            return
        deadline = time.monotonic() + _MAX_DELAY_S
        while time.monotonic() < min(self._last_urgent_read_at + _IDLE_S, deadline):
            time.sleep(_IDLE_S)

    def _timed_io(
        self, call: Callable[[int, list[memoryview], int], int], view: memoryview, offset: int
    ) -> int:
        """Call os.preadv or os.pwritev, timed for `is_stuck`, and return the bytes it moved.

        A failure or a short count is recorded, not raised.
        """
        thread_id = threading.get_ident()
        self._io_started_at[thread_id] = time.monotonic()
        moved_bytes = 0
        cause = "the file is cut short, or the disk is full"
        try:
            moved_bytes = call(self._fd, [view], offset)
        except OSError as error:
            cause = str(error)
        del self._io_started_at[thread_id]
        if moved_bytes < len(view):
            self._errors.record(f"{self._path} failed at byte {offset + moved_bytes}: {cause}")
        return moved_bytes


def _new_buffer(size_bytes: int) -> memoryview:
    pages = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


def _batches(ranges: Ranges, buffer_bytes: int) -> Iterator[tuple[list[_PageRun], list[slice]]]:
    """Split the ranges into batches that each fit in a buffer, and yield each one's layout."""
    batch: list[tuple[int, int]] = []
    free_bytes = buffer_bytes
    for offset, size in ranges:
        while size:
            if free_bytes <= 2 * _PAGE_BYTES:
                yield _lay_out(batch)
                batch = []
                free_bytes = buffer_bytes
            # A range is cut only at a page boundary, so that no page is written twice.
            taken = min(size, free_bytes - _PAGE_BYTES - offset % _PAGE_BYTES)
            batch.append((offset, taken))
            free_bytes -= _round_up(offset + taken) - _round_down(offset)
            offset += taken
            size -= taken
    if batch:
        yield _lay_out(batch)


def _lay_out(ranges: Ranges) -> tuple[list[_PageRun], list[slice]]:
    """Return the runs of pages that cover the ranges, and each range's slice of the buffer.

    The runs are in the file's order. A reader asks for its blocks first and their checksums last,
    and sorting lets one run cover both.
    """
    runs: list[_PageRun] = []
    starts = {}  # From a range's offset in the file to its offset in the buffer.
    for offset, size in sorted(ranges):
        page_offset = _round_down(offset)
        if not runs:
            runs.append(_PageRun(page_offset, 0))
        run = runs[-1]
        if page_offset > run.file_offset + run.size_bytes:
            run = _PageRun(page_offset, run.buffer_offset + run.size_bytes)
            runs.append(run)
        run.size_bytes = max(run.size_bytes, _round_up(offset + size) - run.file_offset)
        starts[offset] = run.buffer_offset + offset - run.file_offset
    return runs, [slice(starts[offset], starts[offset] + size) for offset, size in ranges]


def _round_down(offset: int) -> int:
    return offset - offset % _PAGE_BYTES


def _round_up(offset: int) -> int:
    return offset + -offset % _PAGE_BYTES
