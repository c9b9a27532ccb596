"""The handle of a running transfer, and the results that its blocks can have."""

import time
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from kvpool_client import _native
from kvpool_client._transfer.traffic import TrafficLog
from kvpool_client._transfer.transports.route import Route
from kvpool_client._transfer.troubles import TroubleLog


class Result(IntEnum):
    """How one block of a transfer ended."""

    NO_TICKET = _native.RESULT_NO_TICKET  # The master gave no ticket, so nothing was tried.
    MOVED = _native.RESULT_MOVED
    CORRUPT = _native.RESULT_CORRUPT  # A get read bytes that failed their checksum.
    FAILED = _native.RESULT_FAILED  # It was cancelled, or its node, device or ticket was at fault.


class SegmentShare(NamedTuple):
    """One segment's part of a transfer that has ended."""

    node: str
    path: str
    is_disk: bool
    seconds: float
    moved_bytes: int
    failed_blocks: int


class TransferHandle:
    """A transfer that native threads are running. Its values' memory is in use until it is done."""

    def __init__(
        self,
        transfer: _native.Transfer,
        routes: Mapping[int, Route],
        traffic: TrafficLog,
        troubles: TroubleLog,
        *,
        is_portable: bool,
    ) -> None:
        self._transfer = transfer
        self._routes = routes  # By slot.
        self._traffic = traffic
        self._troubles = troubles
        self._is_portable = is_portable
        self._started_s = time.monotonic()
        self._seconds_by_slot: dict[int, float] = {}  # Of the segments that were seen to end early.

    @property
    def done(self) -> bool:
        return self._transfer.done

    @property
    def seconds(self) -> float:
        """How long it took, once it is done."""
        return self._transfer.seconds

    def cancel(self) -> None:
        """Fail every block that has not arrived yet. It is soon done, even if a node is frozen."""
        self._transfer.cancel()

    def give_up_if_stalled(self, stall_s: float) -> None:
        """For a get: cancel it if a segment that it needs has sent nothing for this long."""
        if stalled_slots := self._transfer.stalled_slots(stall_s):
            for slot in stalled_slots:
                self._troubles.on_failure(self._routes[slot].node)
            self.cancel()

    def note_progress(self) -> None:
        """Note which segments have ended. Frequent calls make the times in shares() exact."""
        if len(self._routes) < 2 or not (running := self._transfer.stalled_slots(0)):
            return
        seconds = time.monotonic() - self._started_s
        for slot in self._routes:
            if slot in running:  # It is not listed at the very moment when bytes arrive.
                self._seconds_by_slot.pop(slot, None)
            else:
                self._seconds_by_slot.setdefault(slot, seconds)

    def shares(self) -> list[SegmentShare]:
        """What each segment moved and how long that took, once the transfer is done."""
        shares, total_s = [], self.seconds
        for slot, route in self._routes.items():
            moved_bytes, _, failed_blocks = self._transfer.tally(slot)
            node, seconds = route.node, min(total_s, self._seconds_by_slot.get(slot, total_s))
            shares.append(
                SegmentShare(
                    node.name, route.path, node.is_disk, seconds, moved_bytes, failed_blocks
                )
            )
        return shares

    def wait(self, timeout_s: float) -> bool:
        """Return whether it is done."""
        return self._transfer.done or self._transfer.wait_for(timeout_s)

    def results(self) -> npt.NDArray[np.uint8]:
        """Wait for the end, and return a Result for each key. Call it once."""
        transfer = self._transfer
        if not transfer.done:
            transfer.wait()
        for slot, route in self._routes.items():
            moved_bytes, staged_bytes, failed_blocks = transfer.tally(slot)
            if failed_blocks and route.link.is_closed:
                self._troubles.on_failure(route.node)
            elif moved_bytes and route.path != "shm":
                self._troubles.on_success(route.node)
            self._traffic.add(
                route.path,
                transfer.is_put,
                transfer.seconds,
                moved_bytes=moved_bytes,
                staged_bytes=staged_bytes,
                portable_bytes=moved_bytes if self._is_portable else 0,
                failed_blocks=failed_blocks,
            )
        return np.frombuffer(transfer.results(), np.uint8)
