"""Reads the namespace fields that describe a model, and the fingerprints of its weights."""

import contextlib
import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from kvpool_client._common.protocol.constants import MAX_MODEL_NAME_LENGTH
from kvpool_client._engine.fingerprint import LiveWeights, fingerprint_checkpoint, read_live_weights
from kvpool_client._engine.rank_info import RankInfo
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import VllmConfig, Worker
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._parallel import rank_of

logger = logging.getLogger(__name__)

# Loaders that are known to read the safetensors files of the model's folder.
_FOLDER_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral", "runai_streamer")
_NOT_ABOUT_KV = ("_name_or_path", "_commit_hash", "transformers_version", "use_cache")
_MEDIA_SETTINGS = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_device_do_normalize"),
    *("mm_encoder_attn_dtype", "video_pruning_rate", "video_pruning_method"),
)


def read_rank_info(worker: Worker | None, config: VllmConfig, has_weights_id: bool) -> RankInfo:
    """A rank's answer to its first probe, less its layers. Call it in that rank's process."""
    weights = live_weights_of(worker, config)
    rank_info = RankInfo(rank_of(config), initial_weights=weights, weights=weights)
    if rank_info.rank == 0:
        rank_info.fields = _model_fields(config)
        rank_info.checkpoint = None if has_weights_id else _checkpoint_of(config)
    return rank_info


def engine_fields(first_rank: RankInfo, weights_name: str, options: Options) -> dict[str, str]:
    """The fields that all of an engine's namespaces have in common."""
    return {
        **first_rank.fields,
        "weights": weights_name,
        "tenant_id": options.tenant_id,
        "cache_prefix": options.cache_prefix,
    }


def model_name(config: VllmConfig) -> str:
    """The name by which the master's metrics know the model. It is not part of any namespace."""
    name = str(config.model_config.served_model_name or config.model_config.model)
    return name[-MAX_MODEL_NAME_LENGTH:].encode(errors="replace").decode()


def _model_fields(config: VllmConfig) -> dict[str, str]:
    model, cache, speculative = config.model_config, config.cache_config, config.speculative_config
    settings = {
        "config": _without(model.hf_config.to_dict(), _NOT_ABOUT_KV),
        "media": [getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS],
        "image_processor": _without(model.hf_image_processor_config, _NOT_ABOUT_KV),
        "disable_sliding_window": model.disable_sliding_window,
        "quantization": getattr(model, "quantization_config", None),
        "fast_prefill": cache.kv_sharing_fast_prefill,
    }
    text = json.dumps(settings, default=repr)
    # With these kinds of RoPE, the rotation depends on the model's length.
    if "longrope" in text or '"su"' in text or '"dynamic"' in text:
        text += str(model.max_model_len)
    draft = speculative.draft_model_config if speculative else None
    draft_name = f"{speculative.method} {draft.model}" if draft and draft is not model else ""
    return {
        "architecture": ",".join(model.architectures or ()),
        "model_config": hashlib.sha256(text.encode()).hexdigest()[:16],
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": str(model.quantization or "none"),
        "kv_cache_dtype": str(cache.cache_dtype),
        "layout": str(cache.kv_cache_layout),
        "draft_model": draft_name,
        "device": _device_kind(config),
        "vllm": versions.minor_version(),
    }


def _checkpoint_of(config: VllmConfig) -> str | None:
    """The fingerprint of the model's files, or None if they cannot be found or read."""
    model = config.model_config
    if config.load_config.load_format not in _FOLDER_LOADERS:
        return None
    name = model.model_weights or model.model
    if Path(name).exists():
        return fingerprint_checkpoint(Path(name))
    with contextlib.suppress(OSError, ValueError):  # Not a hub name.
        for file in ("model.safetensors", "model.safetensors.index.json", "params.json"):
            found = try_to_load_from_cache(
                name, file, config.load_config.download_dir, model.revision
            )
            if isinstance(found, str):
                return fingerprint_checkpoint(Path(found).parent)
    return None


def live_weights_of(worker: Worker | None, config: VllmConfig) -> LiveWeights | None:
    """The fingerprint of the weights in this worker's memory, or None if it cannot be taken."""
    if worker is None:
        return None
    try:
        return read_live_weights(worker.get_model(), config.model_config.get_hidden_size())
    except Exception as error:  # Quantisers bring tensor types of their own.
        logger.warning("cannot read the weights (%r), so any update ends sharing", error)
        return None


def _device_kind(config: VllmConfig) -> str:
    kind = str(config.device_config.device_type)
    if kind != "cpu":
        return kind
    # The CPU backend packs a page according to the instruction set.
    amx = " AMX" if torch.cpu.get_capabilities().get("amx_tile") else ""
    return f"cpu {torch.backends.cpu.get_cpu_capability()}{amx}"


def _without(settings: Any, names: tuple[str, ...]) -> Any:
    """Nested settings as sorted pairs, less these names at any depth."""
    if isinstance(settings, dict):
        return sorted((str(k), _without(v, names)) for k, v in settings.items() if k not in names)
    return settings
