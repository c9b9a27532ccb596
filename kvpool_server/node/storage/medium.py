"""What memory and disk have in common."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

Ranges = Sequence[tuple[int, int]]  # Offset, size.
Fill = Callable[[list[memoryview]], None]


class Medium(Protocol):
    id: int
    size_bytes: int

    @property
    def is_stuck(self) -> bool: ...

    def read(self, ranges: Ranges, is_urgent: bool) -> Iterator[list[memoryview]]:
        """The bytes in order, a batch at a time. A batch is valid until the next is asked for."""

    def write(self, ranges: Ranges, fill: Fill) -> None:
        """Have `fill` give the bytes in order, a batch at a time. Raises OSError."""


def lie_within(ranges: Ranges, medium: Medium) -> bool:
    return all(size and offset + size <= medium.size_bytes for offset, size in ranges)
