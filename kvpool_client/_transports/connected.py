"""What the transports with connections of their own have in common."""

import time

from kvpool_client._native import Lane, Transfer
from kvpool_client._transports import IDLE_S


class Connected:
    def __init__(self, lane: Lane) -> None:
        self._lane, self._used_at = lane, time.monotonic()

    @property
    def alive(self) -> bool:
        return not self._lane.broken and time.monotonic() < self._used_at + IDLE_S

    def submit(self, transfer: Transfer, slot: int) -> None:
        self._used_at = time.monotonic()
        self._lane.submit(transfer, slot)

    def close(self) -> None:
        self._lane.close()
