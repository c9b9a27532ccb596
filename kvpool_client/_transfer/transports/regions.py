"""Turns the caller's memory into the ranges that a NIC can register."""

from collections.abc import Iterable

# An address, and a size in bytes.
Range = tuple[int, int]


def new_ranges(wanted: Iterable[Range], registered: Iterable[Range], alignment: int) -> list[Range]:
    """Return ranges that cover `wanted`, and overlap neither each other nor `registered`.

    Wanted ranges that overlap are joined, since a piece cannot span two registrations. Those that
    merely touch are not, since one registration cannot span two of a GPU's allocations.
    """
    taken = sorted(registered)
    ranges = []
    for start, end in _align_and_join(wanted, alignment):
        # Each gap before a taken range is new. The empty range at the end closes the last gap.
        for address, size in [*taken, (end, 0)]:
            gap_end = min(address, end)
            if start < gap_end:
                ranges.append((start, gap_end - start))
            start = max(start, address + size)
    return ranges


def _align_and_join(ranges: Iterable[Range], alignment: int) -> list[tuple[int, int]]:
    """Round ranges outwards, join those that overlap, and return their starts and ends."""
    joined: list[tuple[int, int]] = []
    for address, size in sorted(ranges):
        start = address - address % alignment
        end = address + size
        end += -end % alignment
        if joined and start < joined[-1][1]:
            last_start, last_end = joined[-1]
            joined[-1] = (last_start, max(last_end, end))
        elif size:
            joined.append((start, end))
    return joined
