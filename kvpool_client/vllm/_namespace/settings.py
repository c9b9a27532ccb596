"""Decides which of vLLM's cache, attention and environment settings are in the namespace.

tests/client/vllm/namespace/test_vllm_settings.py fails on a setting of a supported vLLM that is
neither here nor, for a variable, in the list beside that test.
"""

import dataclasses
from typing import Any

from vllm import envs

from kvpool_client._engine.namespace.text import listed
from kvpool_client._vllm_compat.interfaces import VllmConfig

# Another field of the namespace has each of these, or has all that it changes.
_COVERED = {
    "cache_config": (
        *("block_size", "mamba_block_size", "prefix_match_unit", "hash_block_size"),
        *("effective_attention_block_size", "prefix_caching_hash_algo", "kv_cache_layout"),
        *("cache_dtype", "kv_cache_dtype_skip_layers", "mamba_cache_dtype"),
        *("mamba_ssm_cache_dtype", "use_replayssm", "replayssm_buffer_len", "use_kda_recoverssm"),
        *("is_attention_free", "sliding_window", "kv_sharing_fast_prefill", "swa_bounded_replay"),
    ),
    "attention_config": (
        *("backend", "backend_per_kind", "minimax_m3_msa_decode_backend", "indexer_kv_dtype"),
        "hisparse_config",
    ),
}
# These decide how much is cached and where, or choose between kernels that differ only in rounding.
_HARMLESS = {
    "cache_config": (
        *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
        *("num_gpu_blocks", "num_cpu_blocks", "kv_cache_size_tokens", "kv_cache_max_concurrency"),
        *("enable_extensible_kv_cache", "mamba_page_size_padded", "skip_page_size_padded"),
        *("enable_prefix_caching", "prefix_cache_retention_interval", "mamba_cache_mode"),
        *("enable_mamba_shared_prefix_checkpoint", "cache_hit_alignment_tokens"),
        *("kv_offloading_size", "kv_offloading_backend", "simple_cpu_offload_num_blocks"),
        *("user_specified_block_size", "_block_size_resolved", "_extensible_kv_cache_resolved"),
    ),
    "attention_config": (
        *("flash_attn_version", "flash_attn_max_num_splits_for_cuda_graph"),
        *("tokenspeed_mla_min_split_kv", "tq_max_kv_splits_for_cuda_graph"),
        *("use_trtllm_attention", "trtllm_ragged_backend", "mla_prefill_backend"),
        *("disable_flashinfer_q_quantization", "use_prefill_query_quantization"),
        *("indexer_sparse_logits", "indexer_logits_dtype", "indexer_tp_shard_min_rows"),
        *("indexer_decode_cp", "minimax_m3_indexer_cp"),
        *("sparse_mla_force_mqa", "sparse_mla_prefill_workspace_factor", "sparse_mla_shard_q"),
        *("sparse_mla_shard_q_min_tokens", "sparse_mla_shard_q_mode"),
        *("flex_attn_block_m", "flex_attn_block_n"),
        *("flex_attn_q_block_size", "flex_attn_kv_block_size"),
    ),
    "mamba_config": (
        *("backend", "prefill_backend", "ssu_algorithm"),
        *("enable_stochastic_rounding", "stochastic_rounding_philox_rounds"),
    ),
}
LEFT_OUT = {name: frozenset((*_HARMLESS[name], *_COVERED.get(name, ()))) for name in _HARMLESS}
"""By the name of a part of vLLM's config. Any other field counts if it is not at its default."""

VARIABLES = {
    # These quantise the model in a way that its `quantization` does not show.
    "VLLM_FP8_MOE_REQUANT": "none",
    "VLLM_FP8_MOE_REQUANT_ACT": "a8w4",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG": None,
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": None,
    "VLLM_MARLIN_INPUT_DTYPE": None,
    "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT": "",
    # It sends tokens to other experts than the model would.
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "",
    # It chooses the hidden states from which a draft model's KV is computed.
    "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM": False,
    # It chooses which frames of a video the model sees.
    "VLLM_VIDEO_LOADER_BACKEND": "opencv",
    # It promises equal bits for equal prompts, which KV from other kernels would break.
    "VLLM_BATCH_INVARIANT": False,
}
"""The variables that count if they do not have these values, which are their defaults."""


def describe_settings(config: VllmConfig) -> str:
    """The settings that change this engine's KV and are in no other field. Usually none do."""
    values = {
        name: value
        for name, default in VARIABLES.items()
        if (value := getattr(envs, name, default)) != default
    }
    for part, left_out in LEFT_OUT.items():
        settings = getattr(config, part)
        for field in dataclasses.fields(settings):
            value = getattr(settings, field.name, None)
            if field.name not in left_out and value != _default_of(field):
                values[f"{part}.{field.name}"] = value
    return listed(values)


def _default_of(field: "dataclasses.Field[Any]") -> Any:
    """If there is none, it returns something that equals no value."""
    # Where the default is pydantic's Field, that holds the real one.
    owner: Any = field.default if hasattr(field.default, "default_factory") else field
    return owner.default_factory() if callable(owner.default_factory) else owner.default
