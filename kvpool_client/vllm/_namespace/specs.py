"""Puts vLLM's cache specs and cache managers into the namespace, so that it fails closed.

Every field and every class counts unless it is listed here. So one that a new vLLM or a plugin
brings keeps engines apart until someone has read what it does. Adding a name to a list, or removing
one, changes the id of each namespace that has it.
"""

from typing import Any

from kvpool_client._engine.namespace.text import class_name, fields_of, listed
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import SingleTypeKVCacheManager

# These show in the dtypes and shapes of a layer's part, or in the group's block size.
_IN_BLOCK_FORMAT = (
    *("block_size", "dtype", "head_size", "head_size_v", "kv_quant_mode", "tokens_per_state"),
    *("num_head_slots", "state_content_bytes", "dcp_sharded"),
    *("shapes", "dtypes", "state_alignment"),  # encoding.py spells these out.
    *("scale_dim", "scale_dtype"),  # Of vllm-ascend.
)
# These change with the TP size. The block format has them as a number of shards of one size.
_PER_RANK = ("num_kv_heads", "num_heads", "max_tp_shards", "tp_replicated", "num_query_heads")
# The model's config, the KV cache dtype or the attention backend decides these.
_FROM_OTHER_FIELDS = (
    *("sliding_window", "attention_chunk_size", "mamba_type", "model_version", "cache_role"),
    *("is_index_group_leader", "is_draft", "cache_dtype_str", "kv_head_major_slots"),
    *("kv_lora_rank", "qk_rope_head_dim"),  # Of vllm-ascend.
)
# These decide where pages lie, which blocks are kept and how kernels run, but no stored byte.
_HARMLESS = (
    *("page_size_padded", "alignment", "block_stride_alignment", "topk_buffer_width"),
    *("extra_retained_tokens", "non_causal_multi_token_decode", "mamba_cache_mode"),
    *("enable_prefix_caching", "num_speculative_blocks", "num_prefill_checkpoint_blocks"),
    *("prefill_checkpoint_alignment", "num_speculative_tokens", "num_lookahead_tokens"),
    "max_in_flight_steps",
    *("store_on_host", "indexes_kv_by_block_stride", "block_table_block_size"),  # Of vllm-ascend.
)
_LEFT_OUT = frozenset((*_IN_BLOCK_FORMAT, *_PER_RANK, *_FROM_OTHER_FIELDS, *_HARMLESS))
# These count only with another value than this one.
_USUAL_VALUES = {
    **dict.fromkeys(("non_causal", "bounded_replay", "rebuilt_by_replay"), False),
    # Of vllm-ascend.
    **dict.fromkeys(("cache_sparse_li_c4", "cache_sparse_li_c8", "cache_sparse_sfa_c8"), False),
    **dict.fromkeys(("cache_sparse_sfa_hif8", "cache_sparse_sfa_turboquant"), False),
    **dict.fromkeys(("indexer_cp_size", "sfa_dcp_replicated_indexer_size"), 1),
}

# The rest of the namespace tells these classes apart.
_KNOWN_SPECS = frozenset((
    *("AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec", "ChunkedLocalAttentionSpec"),
    *("MLAAttentionSpec", "SlidingWindowMLASpec", "SelfAddressedMLASpec", "MambaSpec"),
    "HiddenStateCacheSpec",
    *("AscendMLAAttentionSpec", "AscendSFAIndexerCacheSpec", "AscendSlidingWindowMLASpec"),
    *("AscendMiniMaxM3Int8CacheSpec", "LegacyMLAAttentionSpec", "LegacyMambaSpec"),
))  # fmt: skip
_KNOWN_MANAGERS = frozenset((
    *("FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager"),
    *("MambaManager", "AscendMambaManager"),
))  # fmt: skip


def describe_spec(spec: Any) -> str:
    """What a layer's spec adds to the namespace. It is empty for the usual specs."""
    return "" if spec is None else _describe(type(spec), _KNOWN_SPECS, fields_of(spec))


def describe_manager(manager: SingleTypeKVCacheManager) -> str:
    """The same for a group's manager."""
    parameters = versions.manager_parameters(manager)
    fields = {} if parameters is None else fields_of(parameters)
    return _describe(type(manager), _KNOWN_MANAGERS, fields)


def describe_replay(kv_cache_config: Any) -> str:
    """What every group's namespace gains if the engine recomputes a hit's last window.

    It does so from a shorter context, which changes the KV of all later tokens in every group.
    """
    tokens = max(map(versions.replayed_tokens, kv_cache_config.kv_cache_groups))
    return f"replays {tokens} tokens" if tokens else ""


def _describe(cls: type, known: frozenset[str], fields: dict[str, Any]) -> str:
    counted = {
        name: value
        for name, value in fields.items()
        if name not in _LEFT_OUT and not (name in _USUAL_VALUES and value == _USUAL_VALUES[name])
    }
    name = "" if is_known_class(cls, known) else class_name(cls)
    return f"{name} {listed(counted)}".strip()


def is_known_class(cls: type, names: frozenset[str]) -> bool:
    """Whether it is one of these classes of vLLM or vllm-ascend, and not another of that name."""
    return cls.__name__ in names and cls.__module__.partition(".")[0] in ("vllm", "vllm_ascend")
