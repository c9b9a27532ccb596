"""The supported versions of vLLM, and everything that differs between them.

It imports vLLM only inside functions, so it can be imported where there is none.
"""

import re
from typing import Any

from kvpool_client._common.errors import ConfigError
from kvpool_client._vllm_compat.interfaces import VllmConfig

SUPPORTED_VLLM = ("0.32", "0.35")


def minor_version() -> str:
    """The installed vLLM's version without its patch number, such as "0.32"."""
    import vllm

    match = re.match(r"\d+\.\d+", vllm.__version__)
    return match[0] if match else str(vllm.__version__)


def check_version() -> None:
    import vllm

    if minor_version() not in SUPPORTED_VLLM:
        raise ConfigError(
            f"KVPoolConnector supports vLLM {' and '.join(SUPPORTED_VLLM)}, and this is "
            f"{vllm.__version__}. Install one of those, or a kvpool release that lists yours."
        )


def _is_0_32() -> bool:
    return minor_version() == "0.32"


def layer_specs(group: Any) -> dict[str, Any]:
    """The cache spec of each layer in a cache group, by the layer's name."""
    if not _is_0_32():
        return dict(group.kv_cache_specs)
    each = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: each.get(name, group.kv_cache_spec) for name in group.layer_names}


def keeps_states(mamba_manager: Any) -> bool:
    """Whether a Mamba group snapshots its state at block boundaries."""
    aligned = (
        mamba_manager.mamba_cache_mode == "align" if _is_0_32() else mamba_manager.prefix_caching
    )
    return bool(aligned and mamba_manager.enable_caching)


def reads_only_last_window(manager: Any) -> bool:
    """Whether a group's layers skip all of a prompt but its last window, as DFlash drafts do."""
    return hasattr(manager, "tail_tokens")


def state_alignment(mamba_spec: Any) -> int:
    """Each state in a Mamba page starts at a multiple of this many bytes."""
    return 1 if _is_0_32() else int(mamba_spec.state_alignment)


def hash_lookahead_tokens(config: VllmConfig) -> int:
    """How many tokens past its end a block's hash covers, for a draft model's sake."""
    return 0 if _is_0_32() else int(config.num_hash_lookahead_tokens)


def extra_keys(block_pool: Any, request: Any, block: range) -> Any:
    """What a block's hash covers besides tokens, as vLLM's own KV events have it."""
    if not _is_0_32():
        return block_pool.generate_event_extra_keys(request, block.start, block.stop, 0)[0]
    from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

    return generate_block_hash_extra_keys(request, block.start, block.stop, 0)[0]


def lookahead_fields(block_pool: Any, request: Any, blocks: list[range]) -> dict[str, Any]:
    """The fields of a BlockStored event that give the tokens past each block's end."""
    if _is_0_32() or not block_pool.num_hash_lookahead_tokens:
        return {}
    tokens = [block_pool.get_lookahead_token_ids(request, block.stop) for block in blocks]
    return {"lookahead_token_ids": tokens}


def drops_last_block(config: VllmConfig) -> bool:
    """Whether a hit must leave out its last block.

    A draft model's KV for a block depends on the next token, which 0.32 does not hash.
    """
    speculative = config.speculative_config
    return bool(_is_0_32() and speculative and speculative.use_eagle_block_drop())


def loadable_tokens(request: Any) -> int:
    """The longest prefix that vLLM lets a request reuse. It leaves a token to compute."""
    if _is_0_32():
        return 0 if request.skip_reading_prefix_cache else int(request.num_tokens) - 1
    return 0 if request.skip_reading_external_kv else int(request.get_max_cache_hit_length())


def shifts_positions(request: Any, config: VllmConfig) -> bool:
    """Whether the client shifted the M-RoPE positions. 0.35 allows it, and no hash covers it."""
    shift = (request.kv_transfer_params or {}).get("mrope_position_delta")
    return bool(
        shift and not _is_0_32() and config.model_config.uses_mrope and not request.mm_features
    )
