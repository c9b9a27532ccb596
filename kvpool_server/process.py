"""Process set-up that every daemon needs: the limit on open files, and the stop signals."""

import asyncio
import resource
import signal


def raise_file_limit() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def stop_event() -> asyncio.Event:
    """Return an event that SIGINT or SIGTERM sets. Call it on the running loop."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
