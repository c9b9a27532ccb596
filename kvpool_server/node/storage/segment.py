"""The memory that a node lends."""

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
    Mapping,
)
from kvpool_server.node.storage.medium import Fill, Ranges
from kvpool_server.node.storage.segment_files import SegmentFiles
from kvpool_server.sizes import format_size

logger = logging.getLogger(__name__)


class Segment:
    """Without a claim it is a nameless file, which no crash can leak and /dev/shm does not limit.

    Every page is backed before the segment is offered, so no copy can meet SIGBUS.
    """

    is_stuck = False

    def __init__(
        self, size_bytes: int, claim: SegmentFiles | None = None, name: str = "kvpool"
    ) -> None:
        self.id = secrets.randbits(64)  # New at each start, so that no old ticket finds it.
        self.size_bytes = size_bytes
        try:
            self._adopt(claim) if claim else self._create(name)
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
        fill(next(self.read(ranges, True)))

    def _create(self, name: str) -> None:
        try:
            huge_bytes = self.size_bytes + -self.size_bytes % HUGE_PAGE_BYTES
            self._back(_nameless_file(name, huge_bytes, os.MFD_HUGETLB), huge_bytes)
        except OSError:  # The host has not set aside enough huge pages.
            check_room(self.size_bytes)
            self._back(_nameless_file(name, self.size_bytes, 0), self.size_bytes)

    def _adopt(self, claim: SegmentFiles) -> None:
        page_bytes = os.statvfs(claim.blocks.parent).f_bsize
        file_bytes = self.size_bytes + -self.size_bytes % page_bytes
        # Agents may still have it mapped, so it must not shrink under them.
        if claim.blocks.exists() and claim.blocks.stat().st_size > file_bytes:
            logger.warning("starting empty, since %s is larger than --segment-size", claim.blocks)
            claim.ledger.unlink(missing_ok=True)
            claim.blocks.unlink()
        needed, free = claim.shortfall(file_bytes)
        if needed > free:
            raise ConfigError(
                f"--segment-dir {claim.blocks.parent} is too small: the segment needs {needed} "
                f"bytes ({format_size(needed)}) more, and it has {free} bytes "
                f"({format_size(free)}) free. Lower the segment size, or enlarge the mount."
            )
        if page_bytes < HUGE_PAGE_BYTES:
            check_room(needed)
        fd = claim.open_blocks()
        try:
            fcntl.fcntl(fd, fcntl.F_GET_SEALS)  # Only files in memory know of seals.
        except OSError:
            logger.warning("%s is not on tmpfs or hugetlbfs, so it will be slow", claim.blocks)
        old_bytes = os.fstat(fd).st_size
        try:
            os.ftruncate(fd, file_bytes)
            self._back(fd, file_bytes)
        except OSError:  # Give back what was taken, and keep the blocks.
            os.truncate(claim.blocks, old_bytes)
            raise

    def _back(self, fd: int, file_bytes: int) -> None:
        try:
            self.fd, self.mapping = fd, Mapping(fd, file_bytes)
        except OSError:
            os.close(fd)
            raise
        try:
            self._make_pages_huge()
            os.posix_fallocate(fd, 0, file_bytes)
        except OSError:
            self.close()
            raise
        self.mapping.advise(MADV_POPULATE_WRITE, 0, file_bytes)

    def _make_pages_huge(self) -> None:
        # Collapsing works even where shared memory gets no huge pages by default (Linux 6.1).
        # It wants one small page to be there already.
        for offset in range(0, self.mapping.size - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES):
            os.posix_fallocate(self.fd, offset, 1)
            if not self.mapping.advise(MADV_COLLAPSE, offset, HUGE_PAGE_BYTES) and not offset:
                return


def _nameless_file(name: str, size_bytes: int, flags: int) -> int:
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING | flags)
    try:
        os.ftruncate(fd, size_bytes)
        # An agent could otherwise shrink the file under the others.
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(fd)
        raise
    return fd
