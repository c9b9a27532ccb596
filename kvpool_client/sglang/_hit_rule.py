"""Decides which lengths of a prompt can be loaded, from the pages that the pool has."""

import numpy as np
import numpy.typing as npt

Flags = npt.NDArray[np.bool_]


def usable_lengths(is_present: Flags, window_pages: int | None) -> Flags:
    """For each length from 0 pages to all, whether one host pool has what a hit of it needs.

    A sliding window or a state needs only the last `window_pages`. With None, it needs every page.
    """
    lengths = np.arange(len(is_present) + 1)
    starts = np.maximum(0, lengths - window_pages) if window_pages else 0
    absent_before = np.concatenate([[0], np.cumsum(~is_present)])
    is_usable: Flags = absent_before == absent_before[starts]
    return is_usable


def longest(is_usable: Flags) -> int:
    return int(np.flatnonzero(is_usable)[-1])
