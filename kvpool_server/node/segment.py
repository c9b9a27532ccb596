"""The memory that a node lends."""

import fcntl
import os
import secrets

from kvpool_client._errors import ConfigError
from kvpool_client._mapping import HUGE_PAGE_BYTES, MADV_COLLAPSE, MADV_POPULATE_WRITE, Mapping
from kvpool_server.node.limits import check_room


class Segment:
    """A nameless file, so no crash can leak it and the size of /dev/shm does not limit it.

    Every page is backed before the segment is offered, so no copy can meet SIGBUS.
    """

    def __init__(self, size_bytes: int) -> None:
        self.id = secrets.randbits(64)
        self.size_bytes = size_bytes
        try:
            try:
                self._create(size_bytes + -size_bytes % HUGE_PAGE_BYTES, os.MFD_HUGETLB)
            except OSError:  # The host has not set aside enough huge pages.
                check_room(size_bytes)
                self._create(size_bytes, 0)
        except OSError as error:
            raise ConfigError(
                f"not enough memory for a segment of {size_bytes} bytes: {error.strerror}. "
                "Lower the segment size, or raise this process's limits."
            ) from error

    def _create(self, file_bytes: int, flags: int) -> None:
        self.fd = os.memfd_create("kvpool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING | flags)
        try:
            os.ftruncate(self.fd, file_bytes)
            # An agent could otherwise shrink the file under the others.
            fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            self.mapping = Mapping(self.fd, file_bytes)
        except OSError:
            os.close(self.fd)
            raise
        try:
            self._make_pages_huge()
            os.posix_fallocate(self.fd, 0, file_bytes)
        except OSError:
            self.mapping.close()
            os.close(self.fd)
            raise
        self.mapping.advise(MADV_POPULATE_WRITE, 0, file_bytes)

    def _make_pages_huge(self) -> None:
        # Collapsing works even where shared memory gets no huge pages by default (Linux 6.1).
        # It wants one small page to be there already.
        for offset in range(0, self.mapping.size - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES):
            os.posix_fallocate(self.fd, offset, 1)
            if not self.mapping.advise(MADV_COLLAPSE, offset, HUGE_PAGE_BYTES) and not offset:
                return
