"""Converts the values of a put or get to the form that the data plane takes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from kvpool_client._common.protocol.constants import MAX_BATCH_KEYS, MAX_BLOCK_BYTES
from kvpool_client._memory.paged import Blocks, Paged
from kvpool_client._memory.views import View, as_array, is_tensor
from kvpool_client._native import Values


class BlockCache:
    """A paged KV cache, from `Agent.register_cache`. Index it with block ids to name blocks.

    A block's bytes are those of `layer[block_id]` for each layer in turn.
    """

    def __init__(self, layers: Iterable[Any] | Mapping[str, Any]) -> None:
        if isinstance(layers, Mapping):
            layers = layers.values()
        views = [View.of(layer) for layer in layers]
        block_counts = {view.shape[0] if len(view.shape) > 1 else None for view in views}
        if len(block_counts) != 1 or None in block_counts:
            raise ValueError(
                "a cache needs layers with the same number of blocks on the first axis"
            )
        block_bytes = sum(int(np.prod(view.shape[1:])) for view in views)
        if block_bytes > MAX_BLOCK_BYTES:
            raise ValueError(f"a block of {block_bytes} bytes is past the limit, {MAX_BLOCK_BYTES}")
        self._paged = Paged(views)

    def __len__(self) -> int:
        return self._paged.block_count

    def __getitem__(self, block_ids: int | slice | Sequence[int] | npt.ArrayLike) -> Blocks:
        chosen: Any = range(len(self))[block_ids] if isinstance(block_ids, slice) else block_ids
        ids = np.atleast_1d(chosen.tolist() if is_tensor(chosen) else chosen)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError("block ids must be a flat list of integers")
        return Blocks(self._paged, ids)


class Batch:
    """The values of one put or get, checked and converted to the native `values`.

    A loose piece that is strided, or on a device, is replaced by a contiguous copy in host memory.
    After a get, write_back() moves the bytes from each copy to its piece. The blocks of a paged
    cache need no such copy.
    """

    def __init__(
        self, values: Blocks | Values | Iterable[Any], key_count: int, *, writable: bool
    ) -> None:
        self._writable = writable
        self._write_backs: list[Callable[[], object]] = []
        if isinstance(values, Blocks):
            if writable and not values.paged.writable:
                raise ValueError("cannot get into a read-only cache")
            self.values = values.values
        elif isinstance(values, Values):
            self.values = values
        elif isinstance(values, Mapping | set | frozenset):
            raise TypeError(
                f"values must be a list in the keys' order, not a {type(values).__name__}"
            )
        else:
            items = list(itertools.islice(values, MAX_BATCH_KEYS + 1))
            self.values = Values.of_objects(items, writable, self._adapt, MAX_BLOCK_BYTES)
        if len(self.values) != key_count:
            raise ValueError(f"{key_count} keys need {key_count} values, not {len(self.values)}")

    def write_back(self) -> None:
        """After a get, copy the bytes to each piece that was replaced by a copy."""
        for write in self._write_backs:
            write()

    def _adapt(self, piece: Any) -> tuple[int, int, object]:
        """Return the address, size and owner of contiguous host memory that stands for a piece."""
        if is_tensor(piece):
            if piece.is_cpu and piece.is_contiguous() and not (piece.is_conj() or piece.is_neg()):
                return piece.data_ptr(), piece.nbytes, piece
            _check_size(piece.nbytes)
            copy = piece.new_empty(piece.shape, device="cpu").copy_(piece.detach())
            self._write_backs.append(functools.partial(piece.detach().copy_, copy))
            return copy.data_ptr(), copy.nbytes, copy
        array = as_array(piece)
        if self._writable and not array.flags.writeable:
            raise ValueError(f"cannot get into a read-only {type(piece).__name__}; use a bytearray")
        _check_size(array.nbytes)
        dense = np.ascontiguousarray(array)
        if not array.flags.c_contiguous:
            self._write_backs.append(functools.partial(np.copyto, array, dense))
        return dense.ctypes.data, dense.nbytes, dense


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BLOCK_BYTES:
        raise ValueError(
            f"a value is {size_bytes} bytes, and the limit for a block is {MAX_BLOCK_BYTES}; "
            "split it over several keys"
        )
