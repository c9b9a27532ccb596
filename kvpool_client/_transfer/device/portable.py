"""The portable path to any device that torch can drive: ROCm, an NPU, or a GPU as a fallback.

The native half, native/device/portable_device.h, cuts blocks into equal cells. This half sees all
device memory as one table with a cell in each row. So a call takes the same few torch operations
whatever the number of blocks, layers or storages, and none of them waits for a node.
"""

import logging
import threading
from collections import deque
from typing import NamedTuple

import torch

from kvpool_client._native import (
    CHECKSUM_HALF_BITS,
    CHECKSUM_WORD_BYTES,
    Call,
    CallQueue,
    DataPlane,
    Pending,
    PortableDevice,
)
from kvpool_client._transfer.device import runtime
from kvpool_client._transfer.device.path import DevicePath
from kvpool_client._transfer.threads import serve_call

logger = logging.getLogger(__name__)

_DATA_BYTES = PortableDevice.DATA_BYTES
_MAX_CELLS = PortableDevice.MAX_CELLS
# A host buffer's data is followed by these columns, each with a 64-bit number for every cell.
_ROWS = PortableDevice.ROWS_COLUMN
_MASKS = PortableDevice.MASKS_COLUMN
_STEPS = PortableDevice.STEPS_COLUMN
_PRODUCTS = PortableDevice.PRODUCTS_COLUMN
_WORDS = PortableDevice.WORDS_COLUMN

_LOW_HALF = (1 << CHECKSUM_HALF_BITS) - 1
_EVENT_POLL_S = 0.0005
_IDLE_WAIT_S = 60.0


class _CellBatch(NamedTuple):
    """The cells that one call from the native half works on."""

    buffer: int  # The number of its host buffer.
    address: int  # Of the table's first row.
    row_count: int
    cell_bytes: int
    cell_count: int


class _Buffers:
    """The portable path's host and device memory, and the torch operations on it.

    The native half calls the public methods by name. None of them allocates device memory.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        shape = (PortableDevice.HOST_BUFFER_COUNT, PortableDevice.HOST_BUFFER_BYTES)
        is_pinned = device.type != "cpu"
        self.host_buffers = torch.empty(
            shape, dtype=torch.uint8, device="cpu", pin_memory=is_pinned
        )
        self._cells = torch.empty(_DATA_BYTES, dtype=torch.uint8, device=device)
        self._masked = torch.empty(
            _DATA_BYTES // CHECKSUM_WORD_BYTES, dtype=torch.int64, device=device
        )
        self._columns = torch.empty(
            PortableDevice.COLUMN_COUNT, _MAX_CELLS, dtype=torch.int64, device=device
        )
        self._positions = torch.arange(
            PortableDevice.MAX_CELL_BYTES // CHECKSUM_WORD_BYTES, device=device
        )
        on_device = (self._cells, self._masked, self._columns, self._positions)
        self.device_bytes = sum(tensor.nbytes for tensor in on_device)

    def gather(self, batch: _CellBatch) -> None:
        """Copy cells from the cache to the host buffer."""
        cells = self._read_cells(batch)
        self._host_bytes(batch).copy_(cells, non_blocking=True)

    def scatter(self, batch: _CellBatch) -> None:
        """Copy cells from the host buffer to the cache."""
        cells = self._cells[: batch.cell_count * batch.cell_bytes]
        cells.copy_(self._host_bytes(batch), non_blocking=True)
        self._write_cells(batch, cells)

    def zero(self, batch: _CellBatch) -> None:
        """Zero cells of the cache. It avoids index_fill_, which on an NPU rewrites the table."""
        cells = self._cells[: batch.cell_count * batch.cell_bytes]
        cells.zero_()
        self._write_cells(batch, cells)

    def sum(self, batch: _CellBatch) -> None:
        """Compute the two sums of native/blocks/checksum.h for each cell, on the device."""
        words = self._read_cells(batch).view(torch.int64).view(batch.cell_count, -1)
        masked = self._masked[: words.numel()].view(words.shape)
        results = self._columns[:, : batch.cell_count]
        masks = self._upload(batch, _MASKS)[:, None]
        steps = self._upload(batch, _STEPS)[:, None]
        torch.mul(steps, self._positions[: words.shape[1]], out=masked)
        masked += masks
        masked ^= words
        torch.sum(words, 1, out=results[_WORDS])
        # The words have been summed, so their memory is reused for the products.
        products = torch.bitwise_and(masked, _LOW_HALF, out=words)
        masked >>= CHECKSUM_HALF_BITS
        masked &= _LOW_HALF
        products *= masked
        torch.sum(products, 1, out=results[_PRODUCTS])
        for column in (_PRODUCTS, _WORDS):
            self._host_column(batch, column).copy_(results[column], non_blocking=True)

    def _read_cells(self, batch: _CellBatch) -> torch.Tensor:
        cells = self._cells[: batch.cell_count * batch.cell_bytes]
        rows = self._upload(batch, _ROWS)
        torch.index_select(self._table(batch), 0, rows, out=_as_rows(cells, batch))
        return cells

    def _write_cells(self, batch: _CellBatch, cells: torch.Tensor) -> None:
        self._table(batch).index_copy_(0, self._upload(batch, _ROWS), _as_rows(cells, batch))

    def _table(self, batch: _CellBatch) -> torch.Tensor:
        size = batch.row_count * batch.cell_bytes
        return _as_rows(runtime.bytes_at(batch.address, size, self._device), batch)

    def _upload(self, batch: _CellBatch, column: int) -> torch.Tensor:
        """Copy a column of the host buffer to the device, and return the copy."""
        on_device = self._columns[column, : batch.cell_count]
        return on_device.copy_(self._host_column(batch, column), non_blocking=True)

    def _host_bytes(self, batch: _CellBatch) -> torch.Tensor:
        return self.host_buffers[batch.buffer, : batch.cell_count * batch.cell_bytes]

    def _host_column(self, batch: _CellBatch, column: int) -> torch.Tensor:
        columns = (
            self.host_buffers[batch.buffer, _DATA_BYTES:].view(torch.int64).view(-1, _MAX_CELLS)
        )
        return columns[column, : batch.cell_count]


def _as_rows(data: torch.Tensor, batch: _CellBatch) -> torch.Tensor:
    """View bytes as a table with a cell in each row.

    Wide elements are quicker to index, and every device has 32-bit ones.
    """
    dtype = torch.int32 if batch.cell_bytes >= 4 else torch.uint8
    return data.view(dtype).view(-1, batch.cell_bytes // dtype.itemsize)


class PortablePath(DevicePath):
    """The portable path to one device.

    One thread, with a stream of its own, runs the torch operations that the native half asks for.
    """

    def __init__(self, plane: DataPlane, device: torch.device, why_portable: str) -> None:
        self._device = device
        self.why_portable = why_portable
        self._buffers: _Buffers | None = _Buffers(device)
        runtime.record_event(device).synchronize()  # The thread's stream does not follow this one.
        self.device_bytes = self._buffers.device_bytes
        self._calls = CallQueue()
        # Each event of a caller's, and the marker to finish once it has happened.
        self._events: deque[tuple[torch.Event, Call]] = deque()
        self.native = plane.add_portable_device(self._buffers.host_buffers.data_ptr(), self._calls)
        threading.Thread(target=self._run, name="kvpool-device", daemon=True).start()

    def queued_work(self) -> Pending:
        work = Call()
        self._events.append((runtime.record_event(self._device), work))
        self._calls.add("wake")  # So that the thread starts to poll the event.
        if self._calls.is_closed:  # The thread has ended, and will not see it.
            work.finish(False)
        return work

    def close(self) -> None:
        self._calls.close()
        self._buffers = None

    def _run(self) -> None:
        try:
            module = torch.get_device_module(self._device)
            module.set_device(self._device)
            with torch.inference_mode(), module.stream(module.Stream()):
                while not self._calls.is_closed:
                    self._finish_queued_work()
                    timeout_s = _EVENT_POLL_S if self._events else _IDLE_WAIT_S
                    serve_call(self._calls, self._run_call, timeout_s)
        except Exception:
            logger.exception("kvpool can no longer move blocks on %s", self._device)
        finally:
            self._calls.close()
            for _, work in self._events.copy():
                work.finish(False)

    def _finish_queued_work(self) -> None:
        for event, work in self._events.copy():
            if event.query():
                work.finish(True)
                self._events.remove((event, work))

    def _run_call(self, call: Call) -> bool:
        if call.name == "wake":
            return True
        try:
            getattr(self._buffers, call.name)(_CellBatch(*call.arguments[0]))
        finally:  # Even after a failure, the caller may reuse the memory as soon as this returns.
            runtime.record_event(self._device).synchronize()
        return True
