"""Decides which of SGLang's flags and environment variables are in the namespace.

Each one that SGLang declares counts if it is not at its default, unless it is listed here. So a new
one keeps engines apart until it is known to be harmless.
"""

import fnmatch
import os
import re
from typing import Any

from sglang.srt.arg_groups.arg_utils import namespace_of, record_fields
from sglang.srt.environ import EnvField, envs
from sglang.srt.runtime_context import get_context, get_model, get_server_args

from kvpool_client._engine.fingerprint import short_digest
from kvpool_client._engine.namespace.text import listed

# SGLang's groups of flags that decide only where and when work runs, or what is reported.
_HARMLESS_GROUPS = (
    *("device", "disagg", "observability", "parallel", "schedule", "serving"),
    *("exec.graph", "exec.overlap"),
)
# These are in one of those groups, but count. A hook can replace the output of any layer.
_FLAGS_THAT_COUNT = ("forward_hooks",)
# The torch dtype, which is in another field, says all about these. It does not about other formats.
_PLAIN_KV_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
# Another field of the namespace has each of these, or has all that it changes.
_COVERED_FLAGS = """
    model_path revision download_dir load_format context_length json_model_override_args dtype
    quantization quantization_param_path kv_cache_dtype hicache_mem_layout lora_paths kt_weight_path
    speculative_draft_model_path speculative_draft_model_revision speculative_draft_load_format
"""
# These decide how much is cached and where, how weights and inputs arrive, or how tokens are
# sampled. Or they choose between kernels that differ only in rounding.
_HARMLESS_FLAGS = """
    _* hicache_* enable_hierarchical_cache radix_eviction_policy* enable_session_radix_cache
    trust_remote_code model_loader_extra_config custom_weight_loader weight_loader_* model_checksum
    startup_weight_load_mode remote_instance_* engine_info_bootstrap_port weight_cache_*
    enable_memory_saver enable_*weights_cpu_backup cpu_offload_gb offload_*
    sampling_* grammar_backend *watermark* enable_custom_logit_processor enable_fp32_lm_head
    enable_return_* return_* enable_prefill_weight_versions
    *allreduce_fusion* *custom_all_reduce enable_nccl_nvls *symm_mem enable_mscclpp pre_warm_nccl
    *boundary_reduction enable_layerwise_nvtx_marker *flashinfer_autotune* triton_attention_*
    ep_* elastic_ep_* *eplb* expert_* init_expert_location deepep_*mode deepep_config
    mooncake_ib_device *shared_experts_fusion mamba_max_states_per_path mamba_track_interval
    speculative_accept_* speculative_num_draft_tokens speculative_eagle_topk speculative_ngram_*
    mm_*_worker_num mm_*cache* allow*media* media_url_* limit_mm_data_per_request
    mm_feature_transport enable_*mm_*cache enable_broadcast_mm_inputs_process
    enable_lora enable_lora_overlap_loading max_*lora* device_lora_eviction_policy lora_drain_*
"""
_HARMLESS_VARIABLES = """
    *_IP *_PORT *_TIMEOUT* *_RANK *_NUMA_* *_AFFINITY *_CACHE_DIR *_CONFIG_DIR *_COREDUMP*
    SGLANG_LOG_* *_LOG_LEVEL *_METRICS* *_PROFILE* *_TRACE* *_OTLP_* *_HEALTH_* *_IS_IN_CI*
    *HICACHE* *MOONCAKE* *DISAGGREGATION*
    SGLANG_USE_MODELSCOPE SGLANG_USE_CPU_ENGINE SGLANG_PP_LAYER_PARTITION
"""
# SGLang reads some variables that it does not declare. These choose kernels or number formats.
# Any other undeclared name may be a site's own, and could differ between engines or hold a secret.
_UNDECLARED_VARIABLES = """
    SGLANG_AITER_* SGLANG_DSV4_* SGLANG_FORCE_* SGLANG_MINIMAX_* SGLANG_MXFP4_* SGLANG_NPU_*
    SGLANG_QK_* SGLANG_QWEN35_* SGLANG_ROCM_* SGLANG_USE_* SGLANG_DISABLE_FUSED_AR_QUANT
"""
_MAX_SHOWN_LENGTH = 24


def describe_settings() -> str:
    """The flags and variables that may change this engine's KV, and are in no other field."""
    return listed(_given_flags() | _given_variables())


def _given_flags() -> dict[str, Any]:
    arguments = type(get_server_args())
    groups = namespace_of(arguments)
    left_out = _any_of(_COVERED_FLAGS + _HARMLESS_FLAGS)
    values = {}
    for field in record_fields(arguments):
        group = groups.get(field.name)
        is_left_out = group in _HARMLESS_GROUPS or left_out.match(field.name)
        if group and (field.name in _FLAGS_THAT_COUNT or not is_left_out):
            value = _resolved_value(group, field.name)
            if value != field.default:
                values[field.name] = _shown(value)
    if (kv_dtype := get_model().kv_cache_dtype) not in _PLAIN_KV_DTYPES:
        values["kv_cache_dtype"] = _shown(kv_dtype)
    return values


def _given_variables() -> dict[str, Any]:
    declared, left_out = vars(type(envs)), _any_of(_HARMLESS_VARIABLES)
    values = {
        name: _shown(os.environ[name])
        for name in filter(_any_of(_UNDECLARED_VARIABLES).match, os.environ)
        if name not in declared and not left_out.match(name)
    }
    for name, variable in declared.items():
        is_given = isinstance(variable, EnvField) and variable.is_set() and not variable.secret
        if is_given and not left_out.match(name) and variable.get() != variable.default:
            values[name] = _shown(variable.get())
    return values


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))


def _resolved_value(group: str, name: str) -> Any:
    """A flag's value once SGLang has filled in what depends on the model and the hardware."""
    outer, *inner = group.split(".")
    value = get_context().config_bag(outer)
    for part in (*inner, name):
        value = getattr(value, part)
    return value


def _shown(value: Any) -> Any:
    """A long value could hold a password, and anyone who can reach the master sees the fields."""
    text = listed({"": value})
    return value if len(text) <= _MAX_SHOWN_LENGTH else short_digest(text)
