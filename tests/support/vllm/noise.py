"""The bytes that a made-up model writes to its cache."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def bytes_for(numbers, width):
    """For each number of an array, `width` random bytes that depend only on it."""
    runs = _runs(width)
    return runs[numbers % len(runs)]


@functools.cache
def _runs(width):
    return sliding_window_view(_noise(), width)


@functools.cache
def _noise():
    return np.frombuffer(np.random.default_rng(0).bytes(4 << 20), np.uint8)
