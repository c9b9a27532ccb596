"""Whether loading beats recomputing, by this engine's own measurements."""

from collections import deque

_LEAST_SAMPLES = 3
# Too short a load for the choice to matter.
_QUICK_S = 0.05
# Loads that are skipped are not measured, so a bad spell has to be forgotten.
_MEMORY_S, _REST_S = 30.0, 10.0


class _Rate:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, int, float]] = deque(maxlen=32)

    def add(self, now: float, tokens: int, seconds: float) -> None:
        self._samples.append((now, tokens, seconds))

    def seconds_for(self, tokens: int, since: float) -> float | None:
        recent = [sample for sample in self._samples if sample[0] >= since]
        if len(recent) < _LEAST_SAMPLES:
            return None
        return tokens * sum(sample[2] for sample in recent) / sum(sample[1] for sample in recent)


class CostModel:
    def __init__(self) -> None:
        self.loads, self.prefills = _Rate(), _Rate()
        self._slow_failures, self._resting_until = 0, 0.0

    def add_load(self, now: float, tokens: int, seconds: float, failed: bool) -> None:
        if not failed:
            self.loads.add(now, tokens, seconds)
            self._slow_failures = 0
        elif seconds > _QUICK_S:  # Such as timeouts at a node that only this engine cannot reach.
            self._slow_failures += 1
            if self._slow_failures >= _LEAST_SAMPLES:
                self._resting_until = now + _REST_S

    def load_is_slower(self, now: float, tokens: int) -> bool:
        if tokens and now < self._resting_until:
            return True
        load_s = self.loads.seconds_for(tokens, now - _MEMORY_S)
        if load_s is None or load_s < _QUICK_S:
            return False
        prefill_s = self.prefills.seconds_for(tokens, -float("inf"))
        return prefill_s is not None and load_s > prefill_s
