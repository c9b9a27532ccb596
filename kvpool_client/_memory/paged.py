"""Describes a paged cache: where each block's bytes lie, and how they divide into parts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from kvpool_client._memory.views import View
from kvpool_client._native import Layout, Values

Ints = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Share:
    """The parts of a block that one process holds, when it does not hold them all."""

    parts: Sequence[tuple[int, int, int]]  # Index, offset, size.
    part_count: int  # Of the whole block.
    payload_bytes: int  # Of the whole block, without its checksums.


class Paged:
    """A paged cache, as a list of views that each have the blocks on their first axis.

    A block's bytes are `view[block_id]` of each view, end to end. With a `share`, they are the
    bytes of its parts. Without one they are the whole block, which is cut into parts of one size.
    """

    def __init__(self, views: Sequence[View], share: Share | None = None) -> None:
        self.views = views
        self.block_count = min(view.shape[0] for view in views)
        self.writable = all(view.writable for view in views)
        devices = {view.device for view in views}
        if len(devices) != 1:
            raise ValueError("a cache needs all of its layers on one device")
        self.device = devices.pop()
        packed = np.concatenate([_runs(view) for view in views]).tobytes()
        if share is None:
            self.layout = Layout.even(packed)
        else:
            parts = np.array(share.parts, np.int64).tobytes()
            self.layout = Layout.of_parts(packed, parts, share.payload_bytes, share.part_count)


class Blocks:
    """A selection of a paged cache's blocks, to put or get. `cache[block_ids]` makes one."""

    def __init__(self, paged: Paged, ids: npt.ArrayLike) -> None:
        self.paged = paged
        self.ids = np.array(ids, np.int64)
        self.values = Values.of_blocks(
            paged.layout, self.ids.tobytes(), paged.block_count, paged, paged.device
        )

    def __len__(self) -> int:
        return len(self.ids)


def _runs(view: View) -> Ints:
    """Return a row for each contiguous range of block 0: address, block stride and size."""
    offsets, size = view.runs(1)
    runs = np.empty((len(offsets), 3), np.int64)
    runs[:, 0] = view.address + offsets
    runs[:, 1] = view.strides[0]
    runs[:, 2] = size
    return runs
