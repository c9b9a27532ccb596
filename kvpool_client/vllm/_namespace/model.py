"""Reads the namespace fields that describe a model, its draft model and its platform."""

import copy
import platform
from collections.abc import Sequence

import torch
from vllm.platforms import current_platform

from kvpool_client._engine.namespace.model import NOT_ABOUT_KV, config_digest, display_name, without
from kvpool_client._engine.namespace.text import class_name
from kvpool_client._engine.rank_info import RankInfo
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import VllmConfig, Worker
from kvpool_client.vllm._namespace.live_weights import live_weights_of
from kvpool_client.vllm._namespace.settings import describe_settings
from kvpool_client.vllm._namespace.specs import is_known_class
from kvpool_client.vllm._namespace.weight_files import (
    draft_config_of,
    draft_weights_name,
    target_fingerprint,
)
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._parallel import rank_of

_MEDIA_SETTINGS = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_device_do_normalize"),
    *("mm_encoder_attn_dtype", "video_pruning_rate", "video_pruning_method"),
)
# Where two of these have one device type, a layer's encoding says how their bytes differ.
_KNOWN_PLATFORMS = frozenset((
    *("NvmlCudaPlatform", "NonNvmlCudaPlatform", "RocmPlatform", "XPUPlatform", "NPUPlatform"),
    *("CpuPlatform", "ZenCpuPlatform"),
))  # fmt: skip


def with_target_model(config: VllmConfig) -> VllmConfig:
    """A worker's config, with the target model's settings even if a draft has replaced them.

    Mistral Large 3's EAGLE draft does that when it is constructed, before vLLM 0.35.
    """
    speculative = config.speculative_config
    if speculative is None or config.model_config is not speculative.draft_model_config:
        return config
    restored = copy.copy(config)
    restored.model_config = speculative.target_model_config
    return restored


def read_rank_info(worker: Worker | None, config: VllmConfig, has_weights_id: bool) -> RankInfo:
    """A rank's answer to its first probe, less its layers. Call it in that rank's process."""
    weights = live_weights_of(worker, config)
    rank_info = RankInfo(rank_of(config), initial_weights=weights, weights=weights)
    rank_info.has_worker = worker is not None
    if rank_info.rank == 0:
        rank_info.fields = _model_fields(config)
        rank_info.fingerprint = None if has_weights_id else target_fingerprint(config)
    # Only the last pipeline stage loads a draft model, so other hosts may lack its files.
    if rank_info.rank == config.parallel_config.world_size - 1:
        rank_info.fields["draft_model"] = _draft_name(config, has_weights_id)
    return rank_info


def engine_fields(ranks: Sequence[RankInfo], weights_name: str, options: Options) -> dict[str, str]:
    """The fields that all of an engine's namespaces have in common."""
    return {
        **{name: value for rank in ranks for name, value in rank.fields.items()},
        "vllm": options.namespace_vllm or versions.minor_version(),
        "weights": weights_name,
        "tenant_id": options.tenant_id,
        "cache_prefix": options.cache_prefix,
    }


def model_name(config: VllmConfig) -> str:
    return display_name(config.model_config.served_model_name or config.model_config.model)


def _model_fields(config: VllmConfig) -> dict[str, str]:
    model, cache = config.model_config, config.cache_config
    settings = {
        "config": without(model.hf_config.to_dict(), NOT_ABOUT_KV),
        "media": [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS],
        "image_processor": without(model.hf_image_processor_config, NOT_ABOUT_KV),
        "disable_sliding_window": model.disable_sliding_window,
        "quantization": getattr(model, "quantization_config", None),
        "fast_prefill": cache.kv_sharing_fast_prefill,
    }
    fields = {
        "architecture": ",".join(model.architectures or ()),
        "model_config": config_digest(settings, model.max_model_len),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": str(model.quantization or "none"),
        "kv_cache_dtype": str(cache.cache_dtype),
        "layout": str(cache.kv_cache_layout),
        "device": _device_kind(config),
    }
    if unusual := describe_settings(config):  # An empty field would change every namespace's id.
        fields["settings"] = unusual
    return fields


def _draft_name(config: VllmConfig, has_weights_id: bool) -> str:
    """The name of the draft model's weights, its method, and a digest of its settings."""
    speculative, draft = config.speculative_config, draft_config_of(config)
    if not draft:
        return ""
    modules = getattr(draft.hf_config, "num_nextn_predict_layers", None) or 1
    settings = {
        # vLLM raises the draft's max_position_embeddings to the engine's own length.
        "config": without(draft.hf_config.to_dict(), (*NOT_ABOUT_KV, "max_position_embeddings")),
        "dtype": draft.dtype,
        "quantization": draft.quantization,
        "kv_cache_dtype": speculative.kv_cache_dtype,
        # An MTP module that drafts no token writes no KV.
        "modules": min(modules, speculative.num_speculative_tokens),
    }
    settings_digest = config_digest(settings, config.model_config.max_model_len)
    return f"{draft_weights_name(config, has_weights_id)}, {speculative.method}, {settings_digest}"


def _device_kind(config: VllmConfig) -> str:
    kind = str(config.device_config.device_type)
    if kind == "cpu":  # The CPU backend packs a page according to the instruction set.
        capability = torch.backends.cpu.get_cpu_capability()
        if capability in ("DEFAULT", "NO AVX"):  # Arm, RISC-V and old x86 CPUs all say this.
            capability += f" {platform.machine()}"
        amx = " AMX" if torch.cpu.get_capabilities().get("amx_tile") else ""
        kind = f"cpu {capability}{amx}"
    cls = type(current_platform)
    return kind if is_known_class(cls, _KNOWN_PLATFORMS) else f"{kind} {class_name(cls)}"
