"""The entry point for moving blocks between this process and the segments, given their tickets."""

import logging
import os
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import KEY_BYTES, TICKET
from kvpool_client._memory.views import Span
from kvpool_client._native import DataPlane, Transfer, Values
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import TransferHandle
from kvpool_client._transfer.traffic import TrafficLog
from kvpool_client._transfer.transports.pool import TransportPool
from kvpool_client._transfer.transports.route import Route
from kvpool_client._transfer.troubles import TroubleLog

if TYPE_CHECKING:
    from kvpool_client._transfer.device.path import DevicePath

logger = logging.getLogger(__name__)

# Past four, memory bandwidth is the limit and the engine needs the cores.
_MAX_WORKERS = 4
# A connection or link that is unused for this long is closed, with its thread on the node.
IDLE_S = 60.0


class TransferManager:
    """The owner of a process's data plane, transports and device paths. It starts every transfer.

    Each transfer is handed whole to the native threads, whatever its memory and transport.
    Thread-safe. Its owner calls prune() about twice a second.
    """

    def __init__(self, settings: Settings) -> None:
        worker_count = max(2, min(_MAX_WORKERS, len(os.sched_getaffinity(0))))
        self._plane = DataPlane(worker_count, settings.timeout_s)
        self.traffic = TrafficLog()
        self.troubles = TroubleLog()
        self.transports = TransportPool(settings, self._plane)
        self._devices: dict[Any, DevicePath] = {}
        self._device_errors: dict[Any, str] = {}  # For each device that has no path, the reason.
        self._devices_lock = threading.Lock()
        self._is_pinning = False
        self._is_closed = False
        self._last_problems: list[str] = []

    def register(self, spans: Iterable[Span]) -> None:
        """Prepare to move this memory: set up its device, and let any NIC read it in place.

        Raises ConfigError if its device cannot move blocks correctly.
        """
        spans = list(spans)
        for device in {span.device for span in spans} - {None}:
            path = self.device_path(device, [span for span in spans if span.device == device])
            if not path.sums_in_place:  # Then no NIC may read it in place.
                spans = [span._replace(size=0) if span.device == device else span for span in spans]
        self.transports.nics.register(spans)

    def device_path(self, device: Any, cache: Sequence[Span] = ()) -> "DevicePath":
        """Return the path to a torch device's memory. The first call allocates and tests it."""
        if path := self._devices.get(device):
            return path
        from kvpool_client._transfer.device.choice import choose_path  # It needs torch.

        with self._devices_lock:
            if device in self._device_errors:
                raise ConfigError(self._device_errors[device])
            if device not in self._devices:
                try:
                    self._devices[device] = choose_path(self._plane, device, cache)
                except ConfigError as error:
                    self._device_errors[device] = str(error)
                    raise
            return self._devices[device]

    def start_pinning(self) -> None:
        """Pin this host's segments in the background, without waiting for the first transfer."""
        for path in [*self._devices.values()]:
            if not path.is_portable:
                self._is_pinning = True
                self.transports.pin_for(path.native)

    def start(self, request: pb.Request, reply: pb.Reply, values: Values) -> TransferHandle:
        """Write the blocks that a reserve granted, or read those that a locate found.

        It never waits. On a device, the copies follow what the caller's current stream holds now.
        """
        is_put = request.HasField("reserve")
        # The checksums are seeded with the namespace, the key and the write id.
        seed = int.from_bytes(request.namespace_id[:8], "little")
        transfer = Transfer(is_put, seed, request.keys, reply.tickets, reply.extents, values)
        segments = {segment.slot: segment for segment in reply.nodes}
        for segment in segments.values():
            if segment.is_in_doubt:
                self.troubles.on_doubt(segment)
        routes = {slot: self.transports.get(segments[slot]) for slot in transfer.nodes()}
        links = {slot: route.link for slot, route in routes.items()}
        if values.device is None:
            self._plane.start(transfer, links, None, None)
            return TransferHandle(transfer, routes, self.traffic, self.troubles, is_portable=False)
        path = self.device_path(values.device)
        if not (self._is_pinning or path.is_portable):
            self.start_pinning()
        self._plane.start(transfer, links, path.native, path.queued_work())
        if self._is_closed and transfer.done:  # No worker was left to zero a get's blocks.
            raise RuntimeError("this Agent is closed")
        return TransferHandle(
            transfer, routes, self.traffic, self.troubles, is_portable=path.is_portable
        )

    def start_probe(self, route: Route, scratch: Values) -> Transfer:
        """Read the start of a segment into one scratch value, to time the way there.

        The ticket is made up, so the bytes that arrive fail their checksum. A read therefore ends
        as CORRUPT if it went well, and as FAILED if not. It counts in no metric.
        """
        slot = route.node.slot
        ticket = np.array([(1, 0, scratch.stored_bytes, slot, 1)], TICKET).tobytes()
        transfer = Transfer(False, 0, bytes(KEY_BYTES), ticket, b"", scratch)
        self._plane.start(transfer, {slot: route.link}, None, None)
        return transfer

    def prune(self, idle_s: float = IDLE_S) -> None:
        """Close links that have failed or are idle, and log what has gone wrong."""
        self._plane.prune(idle_s)
        self.transports.prune(idle_s)
        self._log_problems()

    def close(self) -> None:
        """Fail what is under way. Afterwards nothing writes to the caller's memory."""
        self._is_closed = True
        self.troubles.close()
        self._plane.close()
        self.transports.close()
        for path in self._devices.values():
            path.close()
        self._log_problems()

    def _log_problems(self) -> None:
        """Log the data plane's new errors.

        A node that stays down fails again at each try, which is logged only once.
        """
        if problems := self._plane.take_problems():
            for problem in problems:
                if problem not in self._last_problems:
                    logger.error("%s", problem)
            self._last_problems = problems
