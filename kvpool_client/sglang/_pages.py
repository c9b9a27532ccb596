"""Describes where the pages of one of HiCache's host pools lie, and cuts them into shards.

A shard is the part of a page that is stored as one block: some KV heads, a rank's Mamba state, or
a whole MLA page. SGLang's ranks call their backends separately, so they cannot share a block.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from kvpool_client._common.protocol.constants import MAX_BLOCK_BYTES
from kvpool_client._engine.block_format import Unsupported
from kvpool_client._memory.paged import Paged
from kvpool_client._memory.views import Span, View

KV = "kv"
"""SGLang's name for the host pool of full attention."""

_MHA_POOLS = ("MHATokenToKVPoolHost", "AsymmetricMHATokenToKVPoolHost")
_MAMBA_POOL = "MambaPoolHost"
_POOLS = (*_MHA_POOLS, "MLATokenToKVPoolHost", "DSAIndexerPoolHost", _MAMBA_POOL)
# The axes of an MHA pool's K or V in each layout. The last is always the head's own dimension.
_MHA_AXES = {
    "layer_first": ("layer", "page", "token", "head"),
    "page_first": ("page", "token", "layer", "head"),
    "page_first_direct": ("page", "layer", "token", "head"),
    "page_head": ("page", "head", "token", "layer"),
}


@dataclass(frozen=True)
class Shard:
    """One of the blocks that each page of a host pool is stored as."""

    paged: Paged
    fields: dict[str, str]  # For its namespace.


class HostPool:
    """One of HiCache's host pools, with the shards of it that this rank holds."""

    def __init__(self, name: str, pool: Any, config: Any, model_config: Any) -> None:
        """`config` is the rank's HiCacheStorageConfig. Raises Unsupported, with the reason."""
        _check_supported(name, pool)
        self.name = name
        is_state = type(pool).__name__ == _MAMBA_POOL
        is_window = "swa" in name or name.startswith("window")
        # A window or a state is stored only at checkpoints. The master evicts those differently.
        self.kind = "state" if is_state else "window" if is_window else "full"
        self.page_slots: int = pool.page_size  # How many of the pool's indices one page has.
        self.spans: list[Span] = [
            View.of(buffer).span() for buffer in pool.get_hybrid_pool_buffer() if buffer.numel()
        ]
        if type(pool).__name__ in _MHA_POOLS:
            shard_count, views = _mha_shards(name, pool, config, model_config)
        elif config.is_rank_replicated and not is_state:
            shard_count, views = 1, {0: _whole_page(name, pool)}
        else:
            shard_count, views = config.tp_size, {config.tp_rank: _whole_page(name, pool)}
        self.shards = [
            self._make_shard(pool, config, number, shard_count, pieces)
            for number, pieces in views.items()
        ]

    def page_ids(self, host_indices: Any, key_count: int) -> npt.NDArray[np.int64]:
        """The pages that these indices of the pool make up."""
        # In lists, since NumPy would let go of the GIL, and the scheduler's thread would keep it.
        indices, size = host_indices.tolist(), self.page_slots
        ids = [index // size for index in indices[::size]]
        slots: list[int] = []
        for page in ids:
            slots += range(page * size, (page + 1) * size)
        if len(ids) != key_count or slots != indices:
            raise ValueError(f"the indices for pool {self.name!r} are not {key_count} whole pages")
        return np.array(ids, np.int64)

    def _make_shard(
        self, pool: Any, config: Any, number: int, shard_count: int, views: list[View]
    ) -> Shard:
        page_bytes = sum(int(np.prod(view.shape[1:])) for view in views)
        if page_bytes > MAX_BLOCK_BYTES:
            raise Unsupported(
                f"a page of pool {self.name!r} takes {page_bytes} bytes, and the limit is "
                f"{MAX_BLOCK_BYTES}. Lower --page-size"
            )
        stage = f"stage{config.pp_rank}." if config.pp_size > 1 else ""
        dtypes = {str(buffer.dtype) for buffer in pool.get_hybrid_pool_buffer()}
        notes = [type(pool).__name__, *sorted(dtypes), pool.storage_format_tag]
        fields = {
            "cache_group": f"{stage}{self.name}.{number} {self.kind}",
            "shards": str(shard_count),
            "layout": pool.layout,
            "block_format": ", ".join([f"{page_bytes} bytes", *filter(None, notes)]),
        }
        return Shard(Paged(views), fields)


def _check_supported(name: str, pool: Any) -> None:
    cls = type(pool)
    if cls.__name__ not in _POOLS or not cls.__module__.startswith("sglang."):
        raise Unsupported(
            f"its host pool {name!r} is a {cls.__name__}, whose pages kvpool does not know. "
            f"It knows {', '.join(_POOLS)}"
        )
    if pool.layout not in _MHA_AXES:
        raise Unsupported(
            f"its host pool {name!r} has the layout {pool.layout}. "
            f"Set --hicache-mem-layout to one of {', '.join(_MHA_AXES)}"
        )
    if getattr(pool, "_is_dummy", False):
        raise Unsupported(f"this rank keeps no bytes in its host pool {name!r}")


def _whole_page(name: str, pool: Any) -> list[View]:
    """The ranges that SGLang lists for a page, each as a view with the pages on its first axis."""
    page_count = pool.size // pool.page_size

    def ranges_of(page: int) -> npt.NDArray[np.int64]:
        indices = torch.arange(page * pool.page_size, (page + 1) * pool.page_size)
        return np.array(pool.get_page_buffer_meta(indices), np.int64)

    try:
        first, second, last = ranges_of(0), ranges_of(1), ranges_of(page_count - 1)
    except (NotImplementedError, ValueError) as error:
        raise Unsupported(
            f"SGLang gives no addresses for the pages of its host pool {name!r} ({error}). "
            "Try another --hicache-mem-layout"
        ) from None
    if not np.array_equal(last, first + (page_count - 1) * (second - first)):
        raise Unsupported(f"the pages of its host pool {name!r} are not evenly spaced")
    strides = (second - first)[0].tolist()
    return [
        View(address, (page_count, size), (stride, 1), True, pool)
        for address, size, stride in zip(*first.tolist(), strides, strict=True)
    ]


def _mha_shards(
    name: str, pool: Any, config: Any, model_config: Any
) -> tuple[int, dict[int, list[View]]]:
    """The number of shards in a page, and the K and V of each that this rank holds."""
    head_count = _model_head_count(name, pool, config.tp_size, model_config)
    first_head = config.tp_rank * head_count // config.tp_size
    # A head is contiguous only in page_head. Elsewhere a split is slower, so it must be asked for.
    wanted = head_count if pool.layout == "page_head" else config.tp_lcm_size or config.tp_size
    shard_count = min(wanted, head_count)
    if head_count % shard_count:
        raise Unsupported(
            f"tp_lcm_size={wanted} does not divide the {head_count} KV heads of its host pool "
            f"{name!r}. Set it to {head_count}"
        )
    shard_heads = head_count // shard_count
    device_layout = pool._buffer_infos[0].buffers.layout.value
    if shard_heads < pool.head_num and device_layout not in ("nhd", "paged_nhd"):
        raise Unsupported(
            f"heads cannot be split in the device's KV layout {device_layout}. Remove tp_lcm_size"
        )

    axes = _MHA_AXES[pool.layout]
    sizes = {"layer": pool.layer_num, "token": pool.page_size, "head": pool.head_num}
    shape = [sizes.get(axis, pool.size // pool.page_size) for axis in axes]
    tensors = [buffer.view(*shape, -1) for buffer in (pool.k_buffer, pool.v_buffer)]
    return shard_count, {
        (first_head + head) // shard_heads: [
            View.of(x.narrow(axes.index("head"), head, shard_heads).movedim(axes.index("page"), 0))
            for x in tensors
        ]
        for head in range(0, pool.head_num, shard_heads)
    }


def _model_head_count(name: str, pool: Any, tp_size: int, model_config: Any) -> int:
    """How many different KV heads the ranks have between them.

    With more ranks than heads, several ranks hold each. That is known only of the model's own
    layers. For any others, each rank's head counts as a different one.
    """
    if pool.head_num == 1 and pool.layer_num == pool.target_layer_num and name in (KV, "swa"):
        count = model_config.get_num_kv_heads if name == KV else model_config.get_swa_num_kv_heads
        if (head_count := count(1)) and tp_size % head_count == 0:
            return int(head_count)
    return int(pool.head_num * tp_size)
