"""A segment mapped into this process."""

import ctypes
import mmap
import os

HUGE_PAGE_BYTES = 2 << 20
MADV_POPULATE_WRITE, MADV_COLLAPSE = 23, 25
_PROT_NONE, _READ_WRITE = 0, mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _map(address: int | None, size: int, protection: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, fd, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def _free_boundary(size: int) -> int:
    """Only a hint. A MAP_FIXED that fails leaves a hole, which another thread may fill at once."""
    span = size + HUGE_PAGE_BYTES
    start = _map(None, span, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    _libc.munmap(start, span)
    return start + -start % HUGE_PAGE_BYTES


class Mapping:
    """Asks for a huge-page boundary, which huge pages need and Python's mmap cannot ask for."""

    def __init__(self, fd: int, size: int) -> None:
        self.size = size
        self.address = _map(_free_boundary(size), size, _READ_WRITE, mmap.MAP_SHARED, fd)
        self._is_open = True
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP):
            self.advise(advice, 0, size)

    def advise(self, advice: int, offset: int, size: int) -> bool:
        """Whether the kernel took the advice. The GIL is free meanwhile."""
        size = min(size, self.size - offset)
        return bool(_libc.madvise(self.address + offset, size, advice) == 0)

    def view(self) -> memoryview:
        return memoryview((ctypes.c_ubyte * self.size).from_address(self.address)).cast("B")

    def close(self) -> None:
        was_open, self._is_open = self._is_open, False
        if was_open:
            _libc.munmap(self.address, self.size)
