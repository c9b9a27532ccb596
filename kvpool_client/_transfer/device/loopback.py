"""Moves blocks to and from a private segment in this process, with no master or node."""

import ctypes
import time
from collections.abc import Sequence

import numpy as np

from kvpool_client._common.protocol.constants import KEY_BYTES, TICKET
from kvpool_client._native import DataPlane, Transfer, Values
from kvpool_client._transfer.device.path import DevicePath

_HANG_TIMEOUT_S = 60.0


class DeviceHangError(RuntimeError):
    """Raised when a transfer does not end. The device's buffers must then never be freed."""


class Loopback:
    """A segment in this process that holds blocks of one size, end to end, until close().

    For device memory in the ranges `checksum_only`, a put stores the checksums and not the bytes.
    """

    def __init__(
        self,
        plane: DataPlane,
        block_bytes: int,
        block_count: int,
        checksum_only: Sequence[tuple[int, int]] = (),
    ) -> None:
        self._plane = plane
        self._block_bytes = block_bytes
        self.size_bytes = block_bytes * block_count
        self.link = plane.add_link("loopback", 0)
        address = self.link.open_memory(self.size_bytes, [*checksum_only])
        memory = (ctypes.c_uint8 * self.size_bytes).from_address(address)
        self.blocks = np.ctypeslib.as_array(memory).reshape(block_count, block_bytes)

    def transfer(
        self, is_put: bool, values: Values, path: DevicePath | None = None, *, times: int = 1
    ) -> bytes:
        """Put or get the segment's first blocks, and return a Result for each block, `times` over.

        The transfers are all queued at once, so that a device is not idle between them.
        """
        tickets = np.zeros(len(values), TICKET)
        tickets["write_id"] = 1
        tickets["size"] = self._block_bytes
        tickets["extents"] = 1
        tickets["offset"] = np.arange(len(values)) * self._block_bytes
        keys = np.arange(len(values), dtype=np.uint64).repeat(KEY_BYTES // 8).tobytes()
        transfers = [
            Transfer(is_put, 0, keys, tickets.tobytes(), b"", values) for _ in range(times)
        ]
        for transfer in transfers:
            if path:
                self._plane.start(transfer, {0: self.link}, path.native, path.queued_work())
            else:
                self._plane.start(transfer, {0: self.link}, None, None)
        deadline = time.monotonic() + _HANG_TIMEOUT_S
        while not all(transfer.done for transfer in transfers):
            if time.monotonic() > deadline:
                raise DeviceHangError(f"a transfer did not end within {_HANG_TIMEOUT_S:.0f} s")
            time.sleep(0.0002)
        return b"".join(transfer.results() for transfer in transfers)

    def close(self) -> None:
        self.link.close()
