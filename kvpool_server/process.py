"""Process set-up that every daemon needs: open files, garbage collection and the stop signals."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
from collections.abc import Iterator

logger = logging.getLogger(__name__)

_CHECK_INTERVAL_S = 1.0
_LOG_INTERVAL_S = 30.0
_YOUNGER_COLLECTIONS_PER_FULL_ONE = 500  # Python's default is 10.


def raise_file_limit() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def shorten_collections() -> None:
    """Keep Python's full garbage collections short and rare, since each one holds up every call.

    What exists now is never examined again, so call it before anything is made that must be freed.
    A stream's objects live just long enough to count as old, so many streams would otherwise cause
    full collections all the time.
    """
    gc.freeze()
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _YOUNGER_COLLECTIONS_PER_FULL_ONE)


@contextlib.contextmanager
def watching_descriptors() -> Iterator[None]:
    """Log when the process has no descriptor left. Call it on the running loop.

    gRPC and libuv report nothing when they cannot accept a connection.
    """
    task = asyncio.create_task(_watch_descriptors())
    try:
        yield
    finally:
        task.cancel()


async def _watch_descriptors() -> None:
    while True:
        await asyncio.sleep(_CHECK_INTERVAL_S)
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            logger.error(
                "out of file descriptors, so new connections fail: %s. The limit is %d. Raise it "
                "with 'ulimit -n' or LimitNOFILE, and restart.",
                error.strerror,
                resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            )
            await asyncio.sleep(_LOG_INTERVAL_S)


def stop_event() -> asyncio.Event:
    """Return an event that SIGINT or SIGTERM sets. Call it on the running loop."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
