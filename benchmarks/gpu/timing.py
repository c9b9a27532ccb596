"""Times passes, each of which moves one batch of blocks in the background."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

Direction = Literal["put", "get", "both"]
POLL_S = 0.0005


class Pass(Protocol):
    """A pass that has been started."""

    @property
    def done(self) -> bool: ...


StartPass = Callable[[], Pass]


class Copier(Protocol):
    """A way to move a batch: one of kvpool's paths, or a plain copy."""

    def moving(self, direction: Direction) -> AbstractContextManager[Sequence[StartPass]]:
        """Prepares a trial and gives a starter for each direction. Afterwards it checks the bytes.

        A get reads what the last put wrote.
        """


def time_passes(starters: Sequence[StartPass], pass_count: int) -> float:
    """Returns the seconds from the first start to the poll that sees every pass done.

    All are queued at once. So a busy thread delays one last poll, however many passes there are.
    """
    started = time.perf_counter()
    wait_for(deque(start() for _ in range(pass_count) for start in starters))
    return time.perf_counter() - started


def wait_for(passes: deque[Pass]) -> None:
    while passes:
        if passes[0].done:
            passes.popleft()
        else:
            time.sleep(POLL_S)


def count_lasting(seconds: float, time_of: Callable[[int], float]) -> int:
    """Returns how many repeats last about `seconds`. The first try also warms up."""
    count = 1
    for _ in range(3):
        count = max(1, round(count * seconds / time_of(count)))
    return count
