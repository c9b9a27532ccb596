"""The ways to reach a node's segment, one class each."""

import os
from typing import Protocol

from kvpool_client._native import Transfer

# Past four threads, memory bandwidth is the limit and the engine needs the cores.
COPY_THREADS = min(4, len(os.sched_getaffinity(0)))
DISK_THREADS = 4  # Whatever the cores, since some are always waiting for the disk.
# An unused connection is given up, with its threads here and on the node.
IDLE_S = 300.0


class Transport(Protocol):
    """The way from this process to one node."""

    path: str

    @property
    def alive(self) -> bool:
        """False once the transport should be closed, and opened anew if it is needed again."""

    def submit(self, transfer: Transfer, slot: int) -> None:
        """Start moving the node's share. Never waits, and ends in bounded time whatever fails."""

    def close(self) -> None:
        """Fail what is queued. Afterwards nothing writes to the caller's memory."""
