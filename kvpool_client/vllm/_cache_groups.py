"""The engine's cache groups that a hit restores, and which blocks of each a request reads."""

from dataclasses import dataclass
from typing import Literal

from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from kvpool_client._common.protocol.identifiers import BlockHash
from kvpool_client._engine.block_format import Unsupported
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import (
    KVCacheManager,
    Request,
    SingleTypeKVCacheManager,
    VllmConfig,
)
from kvpool_client.vllm._parallel import launcher_problem

_LONG_PROMPT_TOKENS = 1 << 30

GroupKind = Literal["full", "window", "chunked", "state"]  # "state" is Mamba and the like.


@dataclass(frozen=True)
class CacheGroup:
    """One of vLLM's KV cache groups: the layers that share a table of blocks."""

    number: int  # vLLM's, which also counts the groups that a hit does not restore.
    kind: GroupKind
    manager: SingleTypeKVCacheManager
    block_tokens: int
    hash_tokens: int  # How many tokens each of a request's block hashes adds.
    reads_only_last_window: bool  # Its layers skip the rest of a prompt, as a DFlash draft's do.

    def hashes(self, request: Request, blocks: range) -> list[BlockHash]:
        """The hashes of these blocks. A block that spans several hashes is named by the last."""
        step = self.block_tokens // self.hash_tokens
        return list(request.block_hashes[(blocks.start + 1) * step - 1 : blocks.stop * step : step])

    def first_block_read(self, computed_tokens: int) -> int:
        """The first block that a request still reads once it has computed so many tokens."""
        return self.manager.get_num_skipped_tokens(computed_tokens) // self.block_tokens

    def window_tokens(self) -> int:
        """For a group of kind "window": how many earlier tokens each token attends to."""
        return _LONG_PROMPT_TOKENS - self.manager.get_num_skipped_tokens(_LONG_PROMPT_TOKENS)


def read_groups(config: VllmConfig, cache_manager: KVCacheManager) -> list[CacheGroup]:
    """The groups that vLLM expects a connector to restore. It rebuilds the others after a hit.

    Raises Unsupported if this engine's KV cannot be restored from blocks.
    """
    model, cache_config = config.model_config, cache_manager.kv_cache_config
    if problem := launcher_problem(config):
        raise Unsupported(problem)
    if not cache_config.prefix_cacheable_group_ids or getattr(model, "is_diffusion", False):
        raise Unsupported("the model has no causal KV cache")
    if model.is_encoder_decoder:
        raise Unsupported("an encoder-decoder model's KV depends on more than its tokens")
    if model.pooler_config and not model.is_prefix_caching_supported:
        raise Unsupported("this pooling model cannot reuse a prefix")
    # The patch for this fault depends on vLLM's internals, so it is only for tested versions.
    if versions.managers_that_mislabel_states(cache_manager) and not versions.is_supported():
        raise Unsupported(
            "this vLLM may cache a wrong Mamba state after a hit that ends inside a block. "
            "Leave out --prefix-match-unit, or use a supported vLLM."
        )
    groups = []
    for number, manager in enumerate(cache_manager.coordinator.single_type_managers):
        described = cache_config.kv_cache_groups[number]
        if described.host_resident or manager.block_pool is not cache_manager.block_pool:
            raise Unsupported(f"cache group {number} has its blocks outside the engine's cache")
        if number in cache_config.prefix_cacheable_group_ids:
            groups.append(_read_group(number, manager))
        elif not described.enable_kv_transfer:
            raise Unsupported(f"vLLM does not let a connector move cache group {number}")
    return groups


def _read_group(number: int, manager: SingleTypeKVCacheManager) -> CacheGroup:
    kind, hash_tokens = _kind_of(manager), manager.block_pool.hash_block_size
    if kind == "state" and not versions.keeps_states(manager):
        raise Unsupported("Mamba states are kept only with --enable-prefix-caching")
    if manager.block_size % hash_tokens:
        raise Unsupported(f"the blocks of cache group {number} do not end where hashes do")
    last_window = versions.reads_only_last_window(manager)
    return CacheGroup(number, kind, manager, manager.block_size, hash_tokens, last_window)


def _kind_of(manager: SingleTypeKVCacheManager) -> GroupKind:
    """Tells the kinds apart by the tokens that the manager lets a long request forget."""
    lengths = range(_LONG_PROMPT_TOKENS, _LONG_PROMPT_TOKENS + 3)
    skipped = [manager.get_num_skipped_tokens(length) for length in lengths]
    # A layer that needs nothing but the block of its last token keeps a state there.
    if isinstance(manager, MambaManager) or skipped == [length - 1 for length in lengths]:
        return "state"
    if not any(skipped):
        return "full"
    return "window" if skipped == [*range(skipped[0], skipped[0] + 3)] else "chunked"
