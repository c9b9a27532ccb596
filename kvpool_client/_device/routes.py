"""The ways from a device buffer to a segment on which no CPU touches the bytes."""

import logging
import threading
from typing import Protocol

import torch

from kvpool_client._background import in_background
from kvpool_client._device.streams import wait_for_stream
from kvpool_client._transports.engine import EngineTransport
from kvpool_client._transports.shm import ShmTransport

logger = logging.getLogger(__name__)

# Offset in the buffer, offset in the segment, size.
Piece = tuple[int, int, int]
# Pinning holds a driver lock, so it goes in steps between which the engine can launch kernels.
PIN_BYTES = 256 << 20
_PORTABLE = 1


class Route(Protocol):
    def carry(self, is_put: bool, buffer: torch.Tensor, pieces: list[Piece]) -> bool:
        """Move the pieces, after the current stream's work, and say whether they all arrived."""


class PinnedSegment:
    """DMA to and from a segment on this host."""

    def __init__(self, transport: ShmTransport, device: torch.device) -> None:
        self._device = device
        self._segment = torch.frombuffer(transport.mapping.view(), dtype=torch.uint8)
        self._pinned: list[int] = []
        self._open = True
        self._lock = threading.Lock()  # Keeps the mapping in place.
        self.ready = False
        if transport.before_unmap(self._close):
            in_background(self._pin, "kvpool-pin")

    def carry(self, is_put: bool, buffer: torch.Tensor, pieces: list[Piece]) -> bool:
        with self._lock:
            if not self._open or any(at + size > len(self._segment) for _, at, size in pieces):
                return False
            try:
                for start, at, size in pieces:
                    while size:  # One copy cannot span two pinned ranges.
                        count = min(size, PIN_BYTES - at % PIN_BYTES)
                        near, far = buffer[start : start + count], self._segment[at : at + count]
                        target, source = (far, near) if is_put else (near, far)
                        target.copy_(source, non_blocking=True)
                        start, at, size = start + count, at + count, size - count
            finally:
                wait_for_stream(self._device)
        return True

    def _pin(self) -> None:
        for chunk in self._segment.split(PIN_BYTES) if self._device.type == "cuda" else ():
            with self._lock, torch.cuda.device(self._device):
                if not self._open:
                    return
                error = torch.cuda.cudart().cudaHostRegister(
                    chunk.data_ptr(), len(chunk), _PORTABLE
                )
                if int(error):
                    logger.warning("cannot pin a segment (%s); using a small pinned buffer", error)
                    return
                self._pinned.append(chunk.data_ptr())
        self.ready = True

    def _close(self) -> None:
        with self._lock:
            self._open = False
            for address in self._pinned:
                with torch.cuda.device(self._device):
                    torch.cuda.cudart().cudaHostUnregister(address)


class NicRoute:
    """GPUDirect: the NIC reads and writes `window`, device memory that is registered with it.

    A failed get may write there at any later time, so bytes are verified only in a copy.
    """

    def __init__(self, transport: EngineTransport, window: torch.Tensor) -> None:
        self._transport, self._window = transport, window

    def carry(self, is_put: bool, buffer: torch.Tensor, pieces: list[Piece]) -> bool:
        window = self._window[: len(buffer)]
        if is_put:
            window.copy_(buffer)
        wait_for_stream(window.device)
        starts, offsets, sizes = map(list, zip(*pieces, strict=True))
        addresses = [window.data_ptr() + start for start in starts]
        delivered = self._transport.carry(is_put, addresses, offsets, sizes)
        if not is_put:
            buffer.copy_(window)
        return delivered
