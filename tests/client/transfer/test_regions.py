"""Tests the choice of the ranges of the caller's memory that are registered with a NIC."""

import random

import pytest

from kvpool_client._transfer.transports.regions import new_ranges


def addresses(ranges):
    return sorted(address for start, size in ranges for address in range(start, start + size))


@pytest.mark.parametrize("seed", range(50))
def test_ranges_cover_what_is_wanted_once_and_are_aligned(seed):
    rng = random.Random(seed)
    registered = []
    wanted_so_far = set()
    alignment = rng.choice([1, 1, 16])
    for _ in range(4):
        wanted = [(rng.randrange(500), rng.randrange(60)) for _ in range(rng.randrange(5))]
        registered += new_ranges(wanted, registered, alignment)
        wanted_so_far.update(addresses(wanted))
    pages = {address // alignment for address in wanted_so_far}
    assert addresses(registered) == addresses((page * alignment, alignment) for page in pages)


def test_layers_that_interleave_are_one_range_and_those_that_only_touch_are_two():
    assert new_ranges([(0, 90), (10, 90), (100, 50)], [], 1) == [(0, 100), (100, 50)]
