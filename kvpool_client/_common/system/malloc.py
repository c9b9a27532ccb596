"""Tunes glibc's malloc for a process that handles large messages on several threads."""

import ctypes

_M_ARENA_MAX = -8


def keep_freed_pages() -> None:
    """Stop malloc from returning a large message's pages, only to fault them in for the next.

    glibc sets its thresholds by the largest block that has been freed, so freeing one is enough.
    """
    bytes(8 << 20)


def share_heaps() -> None:
    """Make all threads share two heaps, to limit the process's memory.

    By default glibc gives new threads their own heaps, and each heap stays at its peak size.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 2)


def return_freed_pages() -> None:
    """Give the system every page that malloc keeps free, as after a peak that will not recur."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
