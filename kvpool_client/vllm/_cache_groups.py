"""The engine's cache groups, and vLLM's rule for which blocks a hit needs from each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kvpool_client._common.protocol.identifiers import BlockHash
from kvpool_client._engine.block_format import Unsupported
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import (
    KVCacheManager,
    Request,
    SingleTypeKVCacheManager,
    VllmConfig,
)
from kvpool_client.vllm._parallel import launcher_problem

# Saved block by block, generated tokens would be most of a large cluster's calls on the master.
_SAVE_BATCH_TOKENS = 256
_LONG_PROMPT_TOKENS = 1 << 30
_ABSENT = bytes([pb.ABSENT])

GroupKind = Literal["full", "window", "chunked", "state"]  # "state" is Mamba and the like.

_KIND_OF_MANAGER: dict[str, GroupKind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunked",
    "MambaManager": "state",
}


@dataclass(frozen=True)
class CacheGroup:
    """One of vLLM's KV cache groups: the layers that share a table of blocks."""

    number: int
    kind: GroupKind
    manager: SingleTypeKVCacheManager
    block_tokens: int
    hash_tokens: int  # How many tokens each of a request's block hashes adds.

    def hashes(self, request: Request, blocks: range) -> list[BlockHash]:
        """The hashes of these blocks. A block that spans several hashes is named by the last."""
        step = self.block_tokens // self.hash_tokens
        return list(request.block_hashes[(blocks.start + 1) * step - 1 : blocks.stop * step : step])

    def save_batch_tokens(self) -> int:
        """How many generated tokens to save together. Their blocks must not be freed meanwhile."""
        if self.kind == "window":
            window = _LONG_PROMPT_TOKENS - self.manager.get_num_skipped_tokens(_LONG_PROMPT_TOKENS)
            return max(1, min(_SAVE_BATCH_TOKENS, int(window) - self.block_tokens))
        return 1 if self.kind == "chunked" else _SAVE_BATCH_TOKENS

    def needed_blocks(self, local_tokens: int, hit_tokens: int) -> range:
        """The blocks that a request with `local_tokens` must load to go on from `hit_tokens`."""
        first_token = max(local_tokens, self.manager.get_num_skipped_tokens(hit_tokens))
        return range(first_token // self.block_tokens, hit_tokens // self.block_tokens)


def read_groups(config: VllmConfig, cache_manager: KVCacheManager) -> list[CacheGroup]:
    """Raises Unsupported if this engine's KV cannot be restored from blocks."""
    model, cache_config = config.model_config, cache_manager.kv_cache_config
    if problem := launcher_problem(config):
        raise Unsupported(problem)
    if not cache_config.kv_cache_groups or getattr(model, "is_diffusion", False):
        raise Unsupported("the model has no causal KV cache")
    if model.pooler_config and not model.is_prefix_caching_supported:
        raise Unsupported("this pooling model cannot reuse a prefix")
    groups = []
    for number, manager in enumerate(cache_manager.coordinator.single_type_managers):
        name = type(manager).__name__
        kind = _KIND_OF_MANAGER.get(name.removeprefix("Ascend"))
        if kind == "state" and not versions.keeps_states(manager):
            raise Unsupported("Mamba states are kept only with --enable-prefix-caching")
        if not kind or number not in cache_config.prefix_cacheable_group_ids:
            raise Unsupported(f"cache group {number} ({name}) cannot be restored from its blocks")
        hash_tokens = cache_manager.block_pool.hash_block_size
        if manager.block_size % hash_tokens:
            raise Unsupported(f"the blocks of cache group {number} do not end where hashes do")
        groups.append(CacheGroup(number, kind, manager, manager.block_size, hash_tokens))
    return groups


def first_absent(outcomes: bytes, blocks: range) -> int | None:
    """The first of these blocks that a lookup did not find, if any."""
    position = outcomes.find(pb.ABSENT, blocks.start, blocks.stop)
    return position if position >= 0 else None


def longest_hit(
    groups: Sequence[CacheGroup],
    outcomes: Sequence[bytes],
    tokens: range,
    drop_last_block: bool = False,
) -> int:
    """The longest prefix, in tokens, for which the pool has what every group needs.

    `outcomes` are each group's from a lookup. `tokens` runs from what the engine's own cache has to
    the most that the request may load.
    """
    step = math.lcm(*(group.block_tokens for group in groups))
    hit = min(
        tokens.stop, *(len(o) * g.block_tokens for g, o in zip(groups, outcomes, strict=True))
    )
    while (hit := hit - hit % step) > tokens.start:
        for group, present in zip(groups, outcomes, strict=True):
            needed = group.needed_blocks(tokens.start, hit)
            extra = 1 if drop_last_block and group.kind != "state" else 0
            # A block past those that were looked up counts as absent.
            gap = first_absent(present + _ABSENT, range(needed.start, needed.stop + extra))
            if gap is not None:
                # Every shorter hit that still includes this block needs it too.
                hit = (gap - extra) * group.block_tokens
                break
        else:
            return hit
    return tokens.start
