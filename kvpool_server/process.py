"""What every daemon asks of the operating system."""

import asyncio
import resource
import signal


def raise_file_limit() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def stop_event() -> asyncio.Event:
    """Set by SIGINT or SIGTERM. Call it on the running loop."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
