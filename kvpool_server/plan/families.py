"""The families of models whose caches are known, by the `model_type` in their config.json.

tests/client/vllm/families/test_plan_sizes.py compares each with the cache specs of vLLM's own code.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from kvpool_client._common.errors import ConfigError
from kvpool_server.plan import attention, mla, states
from kvpool_server.plan.model_cache import ModelCache, ValueBytes
from kvpool_server.plan.model_config import ModelSettings

# By --kv-cache-dtype. vLLM runs a float32 model at 16 bits unless it is told otherwise.
DTYPES = {
    **dict.fromkeys(("auto", "float16", "bfloat16"), ValueBytes(2, 2)),
    "float32": ValueBytes(4, 4),
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"), ValueBytes(1, 2)),
}


class Family(NamedTuple):
    """How to size a family's cache, and the settings that its config.json may leave out."""

    cache_of: Callable[[ModelSettings, ValueBytes], ModelCache]
    defaults: dict[str, Any]
    dtype: str = "auto"


def _shape(layers: int, heads: int, kv_heads: int, head_size: int) -> dict[str, Any]:
    return {"num_hidden_layers": layers, "num_attention_heads": heads} | _kv(kv_heads, head_size)


def _kv(heads: int, head_size: int | None = None) -> dict[str, Any]:
    return {"num_key_value_heads": heads, "head_dim": head_size}


def _windows(tokens: int, pattern: int) -> dict[str, Any]:
    return {"sliding_window": tokens, "sliding_window_pattern": pattern}


_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_SPARSE = _LATENT | {"index_topk": 2048, "index_head_dim": 128}
_DELTA_NET = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_GLM5_NEXT = {
    "num_hidden_layers": 45,
    "qk_rope_head_dim": 0,
    "index_kpool": 16,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}

FAMILIES = {
    **dict.fromkeys(
        ("cohere", "gpt2", "gpt_neox", "granite", "granitemoe", "llama", "olmo2", "olmoe", "opt"),
        Family(attention.uniform, {}),
    ),
    **dict.fromkeys(("phi", "phi3"), Family(attention.uniform, {})),
    "ernie4_5_moe": Family(attention.uniform, _kv(4)),
    "gemma": Family(attention.uniform, _kv(16, 256)),
    "glm4": Family(attention.uniform, _kv(2, 128)),
    "glm4_moe": Family(attention.uniform, _kv(8)),
    "minimax_m2": Family(attention.uniform, _kv(8, 128)),
    "ministral3": Family(attention.uniform, _kv(8, 128)),
    "mistral": Family(attention.uniform, _kv(8) | {"sliding_window": 4096}),
    "mixtral": Family(attention.uniform, _kv(8)),
    "seed_oss": Family(attention.uniform, _kv(8, 128)),
    "starcoder2": Family(attention.uniform, _kv(2)),
    "qwen2": Family(attention.without_windows, _kv(32)),
    "qwen2_moe": Family(attention.without_windows, _kv(16)),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Family(attention.without_windows, _kv(8))),
    **dict.fromkeys(("qwen3", "qwen3_vl"), Family(attention.without_windows, _kv(32, 128))),
    "qwen3_moe": Family(attention.without_windows, _kv(4)),
    "qwen3_vl_moe": Family(attention.without_windows, _kv(16)),
    "smollm3": Family(attention.without_windows, _kv(4)),
    "cohere2": Family(attention.interleaved, _windows(4096, 4)),
    "exaone4": Family(attention.interleaved, _kv(32) | _windows(4096, 4)),
    "gemma2": Family(attention.interleaved, _kv(4, 256) | _windows(4096, 2)),
    "gemma3": Family(attention.interleaved, _shape(26, 8, 4, 256) | _windows(4096, 6)),
    "gpt_oss": Family(attention.interleaved, _shape(36, 64, 8, 64) | _windows(128, 2)),
    "olmo3": Family(attention.interleaved, _windows(4096, 4)),
    "llama4": Family(attention.chunked, _kv(8, 128)),
    **dict.fromkeys(
        ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2"), Family(mla.latent, _LATENT)
    ),
    "deepseek_v32": Family(mla.latent, _SPARSE | {"num_hidden_layers": 61}),
    "glm_moe_dsa": Family(mla.latent, _SPARSE),
    "deepseek_v4": Family(mla.compressed, {}, "fp8"),
    "deepseek_v41": Family(mla.shared_compressed, {}, "fp8"),
    "glm5_next": Family(mla.with_linear_attention, _SPARSE | _GLM5_NEXT),
    "qwen3_next": Family(states.qwen3_next, _shape(48, 16, 2, 256) | _DELTA_NET),
    "qwen3_5": Family(states.qwen3_5, _shape(32, 16, 4, 256) | _DELTA_NET),
    "qwen3_5_moe": Family(states.qwen3_5, _shape(40, 16, 2, 256) | _DELTA_NET),
    "falcon_h1": Family(states.falcon_h1, _kv(8) | {"mamba_d_ssm": 1024}),
    "granitemoehybrid": Family(states.granite_hybrid, {}),
    "jamba": Family(states.jamba, _kv(8)),
    "lfm2": Family(states.lfm2, _kv(8)),
    "nemotron_h": Family(states.nemotron_h, _kv(8, 128) | {"mamba_ssm_cache_dtype": "float32"}),
}
# vLLM chooses a model's code by its architecture, so a known model_type is not enough.
_ARCHITECTURE = re.compile(
    f"({'|'.join(name.replace('_', '') for name in FAMILIES)})(text)?(for.+|(lmhead)?model)"
)


def cache_of(model: str, config: dict[str, Any], dtype: str = "auto") -> ModelCache:
    """What the pool stores for the model that has this config.json. `model` is for errors."""
    try:
        text = _language_model_of(config)
        family = _family_of(text)
        if dtype == "auto":
            dtype = _quantised_dtype(config) or _quantised_dtype(text) or family.dtype
        cache = family.cache_of(ModelSettings(family.defaults | text), DTYPES[dtype])
        if not (cache.token_bytes or cache.checkpoint_bytes):
            raise ValueError("none of its layers has a cache")
        return cache
    except ValueError as error:
        raise ConfigError(
            f"cannot size the KV cache of {model} from its config.json: {error}. docs/sizing.md "
            "lists the models that 'kvpool plan' knows, and says how to size a pool for others."
        ) from None


def _language_model_of(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's config has its language model's inside it."""
    if config.get("is_encoder_decoder"):
        raise ValueError("the pool does not cache encoder-decoder models")
    for name in ("text_config", "llm_config"):
        if isinstance(inner := config.get(name), dict):
            return {"model_type": config.get("model_type")} | inner
    return config


def _family_of(config: dict[str, Any]) -> Family:
    if not isinstance(model_type := config.get("model_type"), str):
        raise ValueError("it lacks model_type")
    if not (family := FAMILIES.get(model_type.removesuffix("_text"))):
        raise ValueError(f"its model_type {model_type!r} is not a known one")
    architectures = config.get("architectures") or []
    for name in architectures if isinstance(architectures, list) else [architectures]:
        if not _ARCHITECTURE.fullmatch(str(name).lower().replace("_", "")):
            raise ValueError(f"its architecture {name!r} is not a known one")
    return family


def _quantised_dtype(config: dict[str, Any]) -> str | None:
    """vLLM follows a quantised model's own choice of dtype for its cache."""
    outer = config.get("quantization_config")
    for each in (outer, outer.get("quantization")) if isinstance(outer, dict) else ():
        if not isinstance(each, dict):
            continue
        if scheme := each.get("kv_cache_scheme") or each.get("kv_cache_quant_algo"):
            bits = scheme.get("num_bits") if isinstance(scheme, dict) else None
            if bits != 8 and str(scheme).lower() != "fp8":
                raise ValueError(f"its cache is quantised as {scheme!r}, which is not fp8")
            return "fp8"
    return None
