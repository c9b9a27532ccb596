"""Back-off: after a failure, a client does not try again for a fixed time."""

import math


class Backoff:
    """The end of the current back-off, if any. Callers pass in the time, on any one clock."""

    def __init__(self, duration_s: float) -> None:
        self._duration_s = duration_s
        self._ends_at_s = -math.inf

    def start(self, now_s: float) -> None:
        self._ends_at_s = now_s + self._duration_s

    def is_active(self, now_s: float) -> bool:
        return now_s < self._ends_at_s

    def remaining_s(self, now_s: float) -> float:
        return max(0.0, self._ends_at_s - now_s)
