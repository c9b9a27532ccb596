"""Moves blocks to and from a private segment in this process, with no master or node."""

import ctypes
import time
from collections.abc import Sequence

import numpy as np

from kvpool_client._common.protocol.constants import KEY_BYTES, TICKET
from kvpool_client._native import DataPlane, Transfer, Values
from kvpool_client._transfer.device.path import DevicePath

_PATIENCE_S = 60.0


class DeviceHangs(RuntimeError):
    """A transfer did not end, so the device's buffers must not be freed."""


class Loopback:
    """A segment that holds blocks of one size, end to end. It lasts until close()."""

    def __init__(
        self,
        plane: DataPlane,
        block_bytes: int,
        block_count: int,
        only_summed: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Of the ranges `only_summed`, a device's put stores the checksums and not the bytes."""
        self._plane, self._block_bytes = plane, block_bytes
        self.size_bytes = block_bytes * block_count
        self.link = plane.add_link("loopback", 0)
        address = self.link.open_memory(self.size_bytes, [*only_summed])
        memory = (ctypes.c_uint8 * self.size_bytes).from_address(address)
        self.blocks = np.ctypeslib.as_array(memory).reshape(block_count, block_bytes)

    def move(
        self, is_put: bool, values: Values, path: DevicePath | None = None, *, times: int = 1
    ) -> bytes:
        """Put or get the segment's first blocks, and return a Result for each block and time.

        The transfers are all queued at once, so that a device is not idle between them.
        """
        tickets = np.zeros(len(values), TICKET)
        tickets["write_id"], tickets["size"], tickets["extents"] = 1, self._block_bytes, 1
        tickets["offset"] = np.arange(len(values)) * self._block_bytes
        keys = np.arange(len(values), dtype=np.uint64).repeat(KEY_BYTES // 8).tobytes()
        transfers = [
            Transfer(is_put, 0, keys, tickets.tobytes(), b"", values) for _ in range(times)
        ]
        for transfer in transfers:
            device, queued_work = (path.native, path.queued_work()) if path else (None, None)
            self._plane.start(transfer, {0: self.link}, device, queued_work)
        deadline = time.monotonic() + _PATIENCE_S
        while not all(transfer.done for transfer in transfers):
            if time.monotonic() > deadline:
                raise DeviceHangs(f"a transfer did not end within {_PATIENCE_S:.0f} s")
            time.sleep(0.0002)
        return b"".join(transfer.results() for transfer in transfers)

    def close(self) -> None:
        self.link.close()
