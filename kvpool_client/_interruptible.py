"""Ways for a caller's thread to meet another, which a KeyboardInterrupt cannot leave locked.

The standard Future, Event and Queue take their locks in Python code, so there it can.
"""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Promise(Generic[T]):
    def __init__(self) -> None:
        self.done = False
        self._uses: list[Callable[[T], None]] = []
        self._lock, self._unkept = threading.Lock(), threading.Lock()
        self._unkept.acquire()

    def keep(self, value: T) -> None:
        with self._lock:
            self._value, self.done = value, True
        self._unkept.release()
        while self._uses:
            try:
                self._uses.pop(0)(value)
            except Exception:
                logger.exception("kvpool failed in the background")

    def result(self) -> T:
        if not self.done:
            with self._unkept:
                pass
        return self._value

    def then(self, use: Callable[[T], None]) -> None:
        with self._lock:
            if not self.done:
                return self._uses.append(use)
        use(self._value)


class Bell:
    """Each ring ends one wait, now or later."""

    def __init__(self) -> None:
        self._rings = queue.SimpleQueue[None]()

    def ring(self) -> None:
        self._rings.put(None)

    def wait(self, timeout_s: float | None = None) -> None:
        with contextlib.suppress(queue.Empty):
            self._rings.get(timeout=timeout_s)
