"""A way for a caller's thread to meet another, which a KeyboardInterrupt cannot leave locked.

The standard Future, Event and Queue take their locks in Python code, so there it can.
"""

import contextlib
import queue


class Bell:
    """Each ring ends one wait, now or later."""

    def __init__(self) -> None:
        self._rings = queue.SimpleQueue[None]()

    def ring(self) -> None:
        self._rings.put(None)

    def wait(self, timeout_s: float | None = None) -> None:
        with contextlib.suppress(queue.Empty):
            self._rings.get(timeout=timeout_s)
