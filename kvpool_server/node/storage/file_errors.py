"""Counts and logs the errors that a node meets in its files."""

import logging
import threading
import time

logger = logging.getLogger(__name__)

_LOG_INTERVAL_S = 10.0


class FileErrors:
    """A thread-safe count of file errors, which the node sends to the master for its metrics."""

    def __init__(self) -> None:
        self._count = 0
        self._next_log_at = 0.0
        self._lock = threading.Lock()

    def record(self, message: str, always_logs: bool = False) -> None:
        """Count one error, and log it unless another was logged a moment ago."""
        with self._lock:
            self._count += 1
            if time.monotonic() < self._next_log_at and not always_logs:
                return
            self._next_log_at = time.monotonic() + _LOG_INTERVAL_S
        logger.warning("%s", message)

    def take_count(self) -> int:
        """Return the number of errors since the last call."""
        with self._lock:
            count, self._count = self._count, 0
        return min(count, 1 << 31)  # It must fit the message's uint32.
