"""A transfer under way."""

from enum import IntEnum
from typing import Protocol

import numpy as np
import numpy.typing as npt


class Result(IntEnum):
    NO_TICKET = 0
    MOVED = 1
    CORRUPT = 2
    FAILED = 3


class Move(Protocol):
    """Its values' memory is in use until it is done, which it is in bounded time."""

    @property
    def done(self) -> bool: ...

    @property
    def seconds(self) -> float:
        """How long it took, once it is done."""

    def cancel(self) -> None:
        """Fail what has not started."""

    def results(self) -> npt.NDArray[np.uint8]:
        """Wait for the end, and return a Result for each key. Call it once."""
