"""Checks on the real device that a path gives the same bytes and checksums as the host."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kvpool_client._memory.paged import Blocks, Paged
from kvpool_client._memory.views import Span, View
from kvpool_client._native import DataPlane, Values
from kvpool_client._transfer.device import runtime
from kvpool_client._transfer.device.loopback import DeviceHangError, Loopback
from kvpool_client._transfer.device.path import DevicePath
from kvpool_client._transfer.handle import Result

logger = logging.getLogger(__name__)

_BLOCKS = 3
_ROW_BYTES = 24 << 10
# A function that cuts layers out of two arrays or tensors, each with a row for each block.
_Layers = Callable[[Any, Any], list[Any]]


def _every_kind_of_piece(first: Any, second: Any) -> list[Any]:
    """Return four layers: large and aligned, small and strided, misaligned, and of odd size."""
    strided = second[:, :4096].reshape(_BLOCKS, 16, 256)[:, :, :64]
    return [first[:, :20480], strided, second[:, 4099:8200], first[:, 20500:20513]]


def _pieces_for_a_nic(first: Any, second: Any) -> list[Any]:
    """Return layers whose pieces are large enough for a NIC to read in place."""
    return [first[:, :20480], second[:, :8192]]


def run_self_test(plane: DataPlane, device: torch.device, path: DevicePath) -> None:
    """Test a path's puts and gets, or raise a RuntimeError that says what was wrong.

    It uses blocks of its own, never the cache's.
    """
    on_host = np.random.default_rng(0).integers(0, 256, (2, _BLOCKS, _ROW_BYTES), np.uint8)
    on_device = [torch.from_numpy(rows).to(device, copy=True) for rows in on_host]
    _compare_puts(plane, path, on_host, on_device, checksum_only=False)
    try:
        _compare_puts(plane, path, on_host, on_device, checksum_only=True)
    except RuntimeError as error:
        if isinstance(error, DeviceHangError) or not path.is_portable:
            raise
        # Not every device has exact 64-bit arithmetic, and only zero-copy puts need that.
        path.sums_in_place = False
        logger.warning("kvpool will stage any puts from %s to a NIC: %s", device, error)
    _compare_gets(plane, path, on_host, on_device)


def check_table(device: torch.device, cache: Sequence[Span]) -> None:
    """Check that torch can index a table as large as the portable path's, which spans the cache.

    A real cache makes a table of more than 2**31 elements, with holes that must not be touched. The
    check writes only a cell of its own.
    """
    cell_bytes = 64
    own = torch.zeros(cell_bytes // 4, dtype=torch.int32, device=device)
    pattern = torch.arange(1, len(own) + 1, dtype=torch.int32, device=device)
    spans = [*(span for span in cache if span.size), View.of(own).span()]
    first = min(span.address for span in spans) // cell_bytes
    last = max(span.address + span.size - 1 for span in spans) // cell_bytes
    table = runtime.bytes_at(first * cell_bytes, (last - first + 1) * cell_bytes, device)
    table = table.view(torch.int32).view(-1, len(own))
    row = torch.tensor([spans[-1].address // cell_bytes - first], device=device)
    table.index_copy_(0, row, pattern[None])
    is_exact = torch.equal(own, pattern) and torch.equal(table.index_select(0, row)[0], pattern)
    _check(is_exact, "a table that spans the cache was indexed wrongly")


def _compare_puts(
    plane: DataPlane, path: DevicePath, on_host: Any, on_device: Any, *, checksum_only: bool
) -> None:
    """Put one block from the host and from the device, and compare what each stored."""
    layers = _pieces_for_a_nic if checksum_only else _every_kind_of_piece
    from_host = _values(layers, on_host, [1])
    from_device = _values(layers, on_device, [1])
    spans = [View.of(rows).span() for rows in on_device] if checksum_only else []
    not_copied = [(span.address, span.size) for span in spans]
    with (
        contextlib.closing(Loopback(plane, from_host.stored_bytes, 1)) as expected,
        contextlib.closing(Loopback(plane, from_host.stored_bytes, 1, not_copied)) as stored,
    ):
        expected.transfer(True, from_host)
        results = stored.transfer(True, from_device, path)
        _check(results == bytes([Result.MOVED]), "a put failed")
        end = from_host.payload_bytes(0)
        is_exact = np.array_equal(stored.blocks[:, :end], expected.blocks[:, :end])
        _check(is_exact or checksum_only, "a put stored wrong bytes")
        sums_agree = np.array_equal(stored.blocks[:, end:], expected.blocks[:, end:])
        _check(sums_agree, "a put's checksum differs from the host's")


def _compare_gets(plane: DataPlane, path: DevicePath, on_host: Any, on_device: Any) -> None:
    """Get block 1 into block 0, and a damaged copy of it into block 2, which must be zeroed."""
    layers = _every_kind_of_piece
    twice = _values(layers, on_host, [1, 1])
    with contextlib.closing(Loopback(plane, twice.stored_bytes // 2, 2)) as segment:
        segment.transfer(True, twice)
        segment.blocks[1, 100] ^= 1
        results = segment.transfer(False, _values(layers, on_device, [0, 2]), path)
    _check(results[0] == Result.MOVED, "a get failed, or its checksum differs from the host's")
    _check(results[1] == Result.CORRUPT, "a get did not notice a damaged byte")
    for layer in layers(*on_host):
        layer[0] = layer[1]
        layer[2] = 0
    is_exact = np.array_equal([rows.cpu().numpy() for rows in on_device], on_host)
    _check(is_exact, "a get left wrong bytes")


def _values(layers: _Layers, allocations: Any, block_ids: list[int]) -> Values:
    return Blocks(Paged([View.of(layer) for layer in layers(*allocations)]), block_ids).values


def _check(holds: bool, problem: str) -> None:
    if not holds:
        raise RuntimeError(f"in its self-test, {problem}")
