"""Finds the weight files of a model and of its draft model, and takes their fingerprints."""

import secrets
from pathlib import Path
from typing import Any

from vllm import envs

from kvpool_client._engine.fingerprint import fingerprint_files
from kvpool_client._engine.namespace.model import downloaded_folder
from kvpool_client._engine.weights import PRIVATE
from kvpool_client._vllm_compat.interfaces import VllmConfig

# Loaders that are known to read the safetensors files of the model's folder.
_FOLDER_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral", "runai_streamer")


def draft_config_of(config: VllmConfig) -> Any:
    """The draft's ModelConfig, or None. Methods with no model, like ngram, have the target's."""
    speculative = config.speculative_config
    draft = speculative.draft_model_config if speculative else None
    return None if draft is config.model_config else draft


def target_fingerprint(config: VllmConfig) -> str | None:
    """The fingerprint of the model's files, or None if they cannot be found or read."""
    return _fingerprint(config.model_config, config.load_config)


def draft_weights_name(config: VllmConfig, has_weights_id: bool) -> str:
    """A name for the draft's weights. It starts with "private" if no other engine can have it."""
    target, draft = config.model_config, draft_config_of(config)
    load = config.speculative_config.draft_load_config or config.load_config
    has_same_files = _source(draft) == _source(target) and (
        draft.revision == target.revision or Path(_source(draft)).exists()
    )
    if has_same_files and load.load_format == config.load_config.load_format:
        return "in the target's checkpoint"  # So the namespace's `weights` field covers it.
    if fingerprint := _fingerprint(draft, load):
        return fingerprint
    if has_weights_id:
        return f"named by weights_id, at {_source(draft)} {draft.revision or ''}".strip()
    return f"{PRIVATE} {secrets.token_hex(16)}"


def _source(model: Any) -> str:
    return str(model.model_weights or model.model)


def _fingerprint(model: Any, load: Any) -> str | None:
    if load.load_format not in _FOLDER_LOADERS:
        return None
    name = _source(model)
    if Path(name).exists():
        return fingerprint_files(Path(name))
    if envs.VLLM_USE_MODELSCOPE:  # Hugging Face's cache may have other weights under this name.
        return None
    folder = downloaded_folder(name, load.download_dir, model.revision)
    return fingerprint_files(folder) if folder else None
