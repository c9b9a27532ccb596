"""Decides whether to load a hit or to recompute it, from this engine's own measurements."""

import math
from collections import deque
from typing import NamedTuple

from kvpool_client._common.system.backoff import Backoff

_MIN_SAMPLES = 3
_MAX_SAMPLES = 32
# A skipped load is not measured, so old measurements must expire for loading to resume.
_LOAD_SAMPLE_AGE_S = 30.0
_BACKOFF_S = 10.0
_ASSUMED_TOKEN_S = 0.001  # A slow prefill's time for each token, until some have been measured.


class _Sample(NamedTuple):
    """One load or prefill: when it ended, its size and how long it took."""

    at_s: float
    tokens: int
    seconds: float


class TokenRate:
    """The speed of loads or of prefills, from their latest samples."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)

    def add(self, now_s: float, tokens: int, seconds: float) -> None:
        self._samples.append(_Sample(now_s, tokens, seconds))

    def seconds_for(self, tokens: int, since_s: float = -math.inf) -> float | None:
        """The expected time for so many tokens, or None if there are too few samples."""
        recent = [sample for sample in self._samples if sample.at_s >= since_s]
        if len(recent) < _MIN_SAMPLES:
            return None
        return tokens * sum(s.seconds for s in recent) / sum(s.tokens for s in recent)


class CostModel:
    """Compares the measured speed of loads with that of prefills."""

    def __init__(self, quick_load_s: float) -> None:
        self.loads = TokenRate()
        self.prefills = TokenRate()
        self._quick_load_s = quick_load_s
        self._slow_failures = 0  # In a row.
        self._backoff = Backoff(_BACKOFF_S)

    def add_load(self, now_s: float, tokens: int, seconds: float, has_failed: bool) -> None:
        if not has_failed:
            self.loads.add(now_s, tokens, seconds)
            self._slow_failures = 0
        elif seconds > self._quick_load_s:  # Such as a timeout at a node that only we cannot reach.
            self._slow_failures += 1
            if self._slow_failures >= _MIN_SAMPLES:
                self._backoff.start(now_s)

    def is_overdue(self, tokens: int, seconds: float) -> bool:
        """Whether a load that is still running has taken twice as long as a prefill would have."""
        return seconds > 2 * (self.prefills.seconds_for(tokens) or tokens * _ASSUMED_TOKEN_S)

    def load_is_slower(self, now_s: float, tokens: int) -> bool:
        if tokens and self._backoff.is_active(now_s):
            return True
        load_s = self.loads.seconds_for(tokens, since_s=now_s - _LOAD_SAMPLE_AGE_S)
        if load_s is None or load_s < self._quick_load_s:
            return False
        prefill_s = self.prefills.seconds_for(tokens)
        return prefill_s is not None and load_s > prefill_s
