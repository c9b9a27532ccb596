"""The engine's cache groups, and vLLM's rule for which blocks a hit needs from each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvpool_client._engine.block_format import Unsupported
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat import versions
from kvpool_client.vllm._parallel import launcher_problem

# Block by block, the decoding of a large cluster would be most of the master's work.
_DELAY_TOKENS = 256
_FAR = 1 << 30
_ABSENT = bytes([pb.ABSENT])
_MANAGERS = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunked",
    "MambaManager": "state",
}


@dataclass(frozen=True)
class Group:
    number: int
    kind: str
    manager: Any
    block_tokens: int
    hash_tokens: int

    def hashes(self, request: Any, blocks: range) -> list[bytes]:
        """A block that spans several of the request's hashes goes by the last."""
        step = self.block_tokens // self.hash_tokens
        return list(request.block_hashes[(blocks.start + 1) * step - 1 : blocks.stop * step : step])

    def delay_tokens(self) -> int:
        """How many generated tokens may wait to be offered together, and still be in the cache."""
        if self.kind == "window":
            reach = _FAR - self.manager.get_num_skipped_tokens(_FAR)
            return max(1, min(_DELAY_TOKENS, int(reach) - self.block_tokens))
        return 1 if self.kind == "chunked" else _DELAY_TOKENS

    def needed(self, held_tokens: int, hit_tokens: int) -> range:
        """The blocks to load, for a request that has some tokens, to go on from more."""
        first_token = max(held_tokens, self.manager.get_num_skipped_tokens(hit_tokens))
        return range(first_token // self.block_tokens, hit_tokens // self.block_tokens)


def read_groups(config: Any, cache_manager: Any) -> list[Group]:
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
        kind = _MANAGERS.get(name.removeprefix("Ascend"))
        if kind == "state" and not versions.keeps_states(manager):
            raise Unsupported("Mamba states are kept only with --enable-prefix-caching")
        if not kind or number not in cache_config.prefix_cacheable_group_ids:
            raise Unsupported(f"cache group {number} ({name}) cannot be restored from its blocks")
        hash_tokens = cache_manager.block_pool.hash_block_size
        if manager.block_size % hash_tokens:
            raise Unsupported(f"the blocks of cache group {number} do not end where hashes do")
        groups.append(Group(number, kind, manager, manager.block_size, hash_tokens))
    return groups


def longest_hit(
    groups: Sequence[Group],
    outcomes: Sequence[bytes],
    tokens: range,
    drop_last_block: bool = False,
) -> int:
    """The most tokens, from those held (`tokens.start`) up to a limit, that every group serves."""
    step = math.lcm(*(group.block_tokens for group in groups))
    hit = min(
        tokens.stop, *(len(o) * g.block_tokens for g, o in zip(groups, outcomes, strict=True))
    )
    while (hit := hit - hit % step) > tokens.start:
        for group, present in zip(groups, outcomes, strict=True):
            needed = group.needed(tokens.start, hit)
            extra = int(drop_last_block and group.kind != "state")
            if (gap := (present + _ABSENT).find(_ABSENT, needed.start, needed.stop + extra)) >= 0:
                # Every length that reaches this block, down from here, needs it too.
                hit = (gap - extra) * group.block_tokens
                break
        else:
            return hit
    return tokens.start
