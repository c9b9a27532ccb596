"""The interface that a node's memory segment and its disk segment both implement."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

Ranges = Sequence[tuple[int, int]]
"""Ranges of a segment, each as its offset and size in bytes."""

Fill = Callable[[list[memoryview]], None]
"""A function that fills the given buffers, in order, with the next bytes of a write."""


class Segment(Protocol):
    """A segment is one node's memory, or its disk, as a range of bytes to read and write."""

    id: int
    size_bytes: int

    @property
    def is_stuck(self) -> bool:
        """Whether a read or a write is hanging at this moment."""

    def read(self, ranges: Ranges, is_urgent: bool) -> Iterator[list[memoryview]]:
        """Yield the bytes in order, in batches. A batch is valid until the next is asked for.

        An agent's read is urgent. A read for a copy is not, and may be delayed in its favour.
        """

    def write(self, ranges: Ranges, fill: Fill) -> None:
        """Call `fill` for the bytes in order, a batch at a time. Raises OSError on failure."""

    def written_parts(self, ranges: Ranges) -> Ranges:
        """These ranges, less any parts that are known never to have been written."""

    def flush(self) -> None:
        """Return once all that was written would survive a power cut. Raises OSError on failure."""


def lie_within(ranges: Ranges, segment: Segment) -> bool:
    """Whether every range is inside the segment, and none is empty."""
    return all(size > 0 and offset + size <= segment.size_bytes for offset, size in ranges)
