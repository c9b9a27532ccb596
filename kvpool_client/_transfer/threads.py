"""The Python threads of the data plane. None of them keeps the process from exiting."""

import logging
import queue
import threading
from collections.abc import Callable

from kvpool_client._native import Call, CallQueue

logger = logging.getLogger(__name__)


class DaemonThreads:
    """A fixed number of threads that run functions from a queue.

    Unlike ThreadPoolExecutor's, they are not waited for at exit, and a KeyboardInterrupt in
    submit() leaves no lock held.
    """

    def __init__(self, name: str, count: int) -> None:
        self._functions = queue.SimpleQueue[Callable[[], None] | None]()
        self._count = count
        for _ in range(count):
            threading.Thread(
                target=_run_functions, args=[self._functions], name=name, daemon=True
            ).start()

    def submit(self, function: Callable[[], None]) -> None:
        self._functions.put(function)

    def close(self) -> None:
        for _ in range(self._count):
            self._functions.put(None)


def _run_functions(functions: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while function := functions.get():
        function()
        del function  # Otherwise it would keep its owner alive until the next one comes.


def serve_call(calls: CallQueue, run: Callable[[Call], bool], timeout_s: float) -> None:
    """Wait up to `timeout_s` for a call from a native worker, run it, and report its success."""
    call = calls.take(timeout_s)
    if not call:
        return
    succeeded = False
    try:
        succeeded = run(call)
    except Exception:
        logger.exception("kvpool failed in a transfer")
    finally:
        call.finish(succeeded)
