"""A way to wake a thread that is safe against KeyboardInterrupt.

The standard Future, Event and Queue take their locks in Python code, so an interrupt at the wrong
moment leaves them locked. SimpleQueue is written in C, and has no such moment.
"""

import contextlib
import queue


class Wakeup:
    """A counting signal between threads. Each `notify` ends one `wait`, now or later."""

    def __init__(self) -> None:
        self._notifications = queue.SimpleQueue[None]()

    def notify(self) -> None:
        self._notifications.put(None)

    def wait(self, timeout_s: float | None = None) -> None:
        """Return after a notification or the timeout, whichever comes first."""
        with contextlib.suppress(queue.Empty):
            self._notifications.get(timeout=timeout_s)
