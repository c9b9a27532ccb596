"""Counts a node's trouble with its files, for the master's metrics."""

import logging
import threading
import time

logger = logging.getLogger(__name__)

_QUIET_S = 10.0


class Faults:
    def __init__(self) -> None:
        self._count = 0
        self._quiet_until = 0.0
        self._lock = threading.Lock()

    def note(self, problem: str) -> None:
        with self._lock:
            self._count += 1
            if time.monotonic() < self._quiet_until:
                return
            self._quiet_until = time.monotonic() + _QUIET_S
        logger.warning("%s", problem)

    def take(self) -> int:
        """How many there were since the last call."""
        with self._lock:
            count, self._count = self._count, 0
        return min(count, 1 << 31)
