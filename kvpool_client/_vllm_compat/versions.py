"""Everything that differs between the supported versions of vLLM."""

from typing import Any

import vllm

from kvpool_client._common.errors import ConfigError
from kvpool_client._plugin import SUPPORTED_VLLM, vllm_minor_version


def minor_version() -> str:
    return vllm_minor_version()


def check_version() -> None:
    if minor_version() not in SUPPORTED_VLLM:
        raise ConfigError(
            f"KVPoolConnector supports vLLM {' and '.join(SUPPORTED_VLLM)}, and this is "
            f"{vllm.__version__}. Install one of those, or a kvpool release that lists yours."
        )


def _is_old() -> bool:
    return minor_version() == "0.32"


def layer_specs(group: Any) -> dict[str, Any]:
    if not _is_old():
        return dict(group.kv_cache_specs)
    each = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: each.get(name, group.kv_cache_spec) for name in group.layer_names}


def keeps_states(mamba_manager: Any) -> bool:
    """Whether a Mamba group snapshots its state at block boundaries."""
    aligned = (
        mamba_manager.mamba_cache_mode == "align" if _is_old() else mamba_manager.prefix_caching
    )
    return bool(aligned and mamba_manager.enable_caching)


def state_alignment(mamba_spec: Any) -> int:
    """Each state in a Mamba page starts at a multiple of this many bytes."""
    return 1 if _is_old() else int(mamba_spec.state_alignment)


def hash_lookahead_tokens(config: Any) -> int:
    """How many tokens past its end a block's hash covers, for a draft model's sake."""
    return 0 if _is_old() else int(config.num_hash_lookahead_tokens)


def extra_keys(block_pool: Any, request: Any, block: range) -> Any:
    """What a block's hash covers besides tokens, as vLLM's own KV events have it."""
    if not _is_old():
        return block_pool.generate_event_extra_keys(request, block.start, block.stop, 0)[0]
    from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

    return generate_block_hash_extra_keys(request, block.start, block.stop, 0)[0]


def lookahead_fields(block_pool: Any, request: Any, blocks: list[range]) -> dict[str, Any]:
    """For a BlockStored."""
    if _is_old() or not block_pool.num_hash_lookahead_tokens:
        return {}
    tokens = [block_pool.get_lookahead_token_ids(request, block.stop) for block in blocks]
    return {"lookahead_token_ids": tokens}


def drops_last_block(config: Any) -> bool:
    """A draft model's KV for a block depends on the next token, which 0.32 does not hash."""
    speculative = config.speculative_config
    return bool(_is_old() and speculative and speculative.use_eagle_block_drop())


def loadable_tokens(request: Any) -> int:
    """The longest prefix that vLLM lets a request reuse. It leaves a token to compute."""
    if _is_old():
        return 0 if request.skip_reading_prefix_cache else int(request.num_tokens) - 1
    return 0 if request.skip_reading_external_kv else int(request.get_max_cache_hit_length())


def shifts_positions(request: Any, config: Any) -> bool:
    """0.35 lets a client shift a prompt's M-RoPE positions, which no block hash covers."""
    shift = (request.kv_transfer_params or {}).get("mrope_position_delta")
    return bool(
        shift and not _is_old() and config.model_config.uses_mrope and not request.mm_features
    )
