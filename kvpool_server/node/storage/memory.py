"""A node's memory segment: a file in memory that the node and its local agents all map."""

import fcntl
import logging
import os
import secrets
from collections.abc import Iterator

from kvpool_client._common.errors import ConfigError
from kvpool_server.node.storage.limits import check_room
from kvpool_server.node.storage.mapping import (
    HUGE_PAGE_BYTES,
    MADV_COLLAPSE,
    MADV_POPULATE_WRITE,
    SharedMapping,
)
from kvpool_server.node.storage.segment import Fill, Ranges
from kvpool_server.node.storage.segment_files import SegmentFiles
from kvpool_server.sizes import format_size

logger = logging.getLogger(__name__)

# While the kernel maps one range, no other thread of this process can map memory or start a thread.
_POPULATE_BYTES = 64 << 20


class MemorySegment:
    """A segment that is stored in shared memory.

    With `files`, it is their blocks file, which outlives the node. Without, it is a memfd, which no
    crash can leak and the size of /dev/shm does not limit. Every page is allocated before any agent
    gets the segment, so no access can cause SIGBUS.
    """

    is_stuck = False

    def __init__(
        self, size_bytes: int, files: SegmentFiles | None = None, memfd_name: str = "kvpool"
    ) -> None:
        self.id = secrets.randbits(64)  # New at each start, so that no old ticket matches it.
        self.size_bytes = size_bytes
        try:
            if files:
                self._open_file(files)
            else:
                self._create_memfd(memfd_name)
        except OSError as error:
            raise ConfigError(
                f"not enough memory for a segment of {size_bytes} bytes: {error.strerror}. "
                "Lower the segment size, or raise this process's limits."
            ) from error
        self._memory = self.mapping.view()

    def __str__(self) -> str:
        return "memory"

    def close(self) -> None:
        self.mapping.close()
        os.close(self.fd)

    def read(self, ranges: Ranges, is_urgent: bool) -> Iterator[list[memoryview]]:
        yield [self._memory[offset : offset + size] for offset, size in ranges]

    def write(self, ranges: Ranges, fill: Fill) -> None:
        fill(next(self.read(ranges, is_urgent=True)))

    def written_parts(self, ranges: Ranges) -> Ranges:
        return ranges

    def flush(self) -> None:
        """Memory survives no power cut."""

    def _create_memfd(self, memfd_name: str) -> None:
        try:
            huge_bytes = self.size_bytes + -self.size_bytes % HUGE_PAGE_BYTES
            self._map_and_allocate(
                _sealed_memfd(memfd_name, huge_bytes, os.MFD_HUGETLB), huge_bytes
            )
        except OSError:  # The host has not set aside enough huge pages.
            check_room(self.size_bytes)
            self._map_and_allocate(_sealed_memfd(memfd_name, self.size_bytes, 0), self.size_bytes)

    def _open_file(self, files: SegmentFiles) -> None:
        page_bytes = os.statvfs(files.blocks_path.parent).f_bsize
        file_bytes = self.size_bytes + -self.size_bytes % page_bytes
        # Agents may still have it mapped, so it must not shrink under them.
        if files.blocks_path.exists() and files.blocks_path.stat().st_size > file_bytes:
            logger.warning(
                "starting empty, since %s is larger than --segment-size", files.blocks_path
            )
            files.ledger_path.unlink(missing_ok=True)
            files.blocks_path.unlink()
        needed, free = files.needed_and_free_bytes(file_bytes)
        if needed > free:
            raise ConfigError(
                f"--segment-dir {files.blocks_path.parent} is too small: the segment needs "
                f"{needed} bytes ({format_size(needed)}) more, and it has {free} bytes "
                f"({format_size(free)}) free. Lower the segment size, or enlarge the mount."
            )
        if page_bytes < HUGE_PAGE_BYTES:
            check_room(needed)
        fd = files.open_blocks()
        try:
            fcntl.fcntl(fd, fcntl.F_GET_SEALS)  # This works only for files in memory.
        except OSError:
            logger.warning("%s is not on tmpfs or hugetlbfs, so it will be slow", files.blocks_path)
        old_bytes = os.fstat(fd).st_size
        try:
            os.ftruncate(fd, file_bytes)
            self._map_and_allocate(fd, file_bytes)
        except OSError:  # Free the pages that were just added, and keep the old blocks.
            os.truncate(files.blocks_path, old_bytes)
            raise

    def _map_and_allocate(self, fd: int, file_bytes: int) -> None:
        """Map the file and allocate all of its pages. Closes `fd` on failure."""
        try:
            self.mapping = SharedMapping(fd, file_bytes)
        except OSError:
            os.close(fd)
            raise
        self.fd = fd
        try:
            self._make_pages_huge()
            os.posix_fallocate(fd, 0, file_bytes)
        except OSError:
            self.close()
            raise
        for offset in range(0, file_bytes, _POPULATE_BYTES):
            self.mapping.advise(MADV_POPULATE_WRITE, offset, _POPULATE_BYTES)

    def _make_pages_huge(self) -> None:
        # MADV_COLLAPSE (Linux 6.1) works even where shared memory gets no huge pages by default.
        # It needs one small page of the range to be allocated already.
        for offset in range(0, self.mapping.size_bytes - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES):
            os.posix_fallocate(self.fd, offset, 1)
            is_collapsed = self.mapping.advise(MADV_COLLAPSE, offset, HUGE_PAGE_BYTES)
            if offset == 0 and not is_collapsed:  # The kernel cannot do it, so try no further.
                return


def _sealed_memfd(memfd_name: str, size_bytes: int, flags: int) -> int:
    """Create an anonymous file whose size cannot change, and return its descriptor."""
    fd = os.memfd_create(memfd_name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING | flags)
    try:
        os.ftruncate(fd, size_bytes)
        # An agent could otherwise shrink the file under the others.
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(fd)
        raise
    return fd
