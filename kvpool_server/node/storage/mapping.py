"""Maps a memory segment's file into this process."""

import ctypes
import mmap
import os

HUGE_PAGE_BYTES = 2 << 20
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25
_PROT_NONE = 0
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _map(address: int | None, size_bytes: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, size_bytes, protection, flags, fd, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def _find_aligned_address(size_bytes: int) -> int:
    """Return a free address on a huge-page boundary, for use as a hint to mmap.

    Reserving it for MAP_FIXED would be unsafe: a MAP_FIXED that fails leaves a hole, which another
    thread may fill at once.
    """
    span_bytes = size_bytes + HUGE_PAGE_BYTES
    start = _map(None, span_bytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    _libc.munmap(start, span_bytes)
    return start + -start % HUGE_PAGE_BYTES


class SharedMapping:
    """A shared mapping of a file, at a huge-page boundary if possible.

    Huge pages need that alignment, and Python's mmap cannot ask for it.
    """

    def __init__(self, fd: int, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.address = _map(
            _find_aligned_address(size_bytes), size_bytes, _READ_WRITE, mmap.MAP_SHARED, fd
        )
        self._is_open = True
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP):
            self.advise(advice, 0, size_bytes)

    def advise(self, advice: int, offset: int, size_bytes: int) -> bool:
        """Call madvise(2) without the GIL, and return whether the kernel took the advice."""
        size_bytes = min(size_bytes, self.size_bytes - offset)
        return bool(_libc.madvise(self.address + offset, size_bytes, advice) == 0)

    def view(self) -> memoryview:
        return memoryview((ctypes.c_ubyte * self.size_bytes).from_address(self.address)).cast("B")

    def close(self) -> None:
        if self._is_open:  # A second munmap could remove a newer mapping at this address.
            self._is_open = False
            _libc.munmap(self.address, self.size_bytes)
