"""Tunes glibc's allocator."""

import ctypes

_M_ARENA_MAX = -8


def keep_freed_pages() -> None:
    """Stop malloc from returning a large message's pages, only to fault them in for the next.

    glibc sets its thresholds by the largest block that has been freed, so freeing one is enough.
    """
    bytes(8 << 20)


def share_heaps() -> None:
    """glibc gives new threads heaps of their own, and each keeps the most that it ever held."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 2)
