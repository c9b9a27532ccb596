"""Finds a model's files, and describes its configuration and its name."""

import contextlib
import json
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from kvpool_client._common.protocol.constants import MAX_MODEL_NAME_LENGTH
from kvpool_client._engine.fingerprint import short_digest

NOT_ABOUT_KV = ("_name_or_path", "_commit_hash", "transformers_version", "use_cache")
"""The keys of a Hugging Face config that do not change a model's KV."""

_WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "params.json"),
    "adapter_model.safetensors",
)


def downloaded_folder(name: str, download_dir: str | None, revision: str | None) -> Path | None:
    """The folder in Hugging Face's cache that has this model's weights, if there is one."""
    with contextlib.suppress(OSError, ValueError):  # Not a hub name.
        for file in _WEIGHT_FILES:
            found = try_to_load_from_cache(name, file, download_dir, revision)
            if isinstance(found, str):
                return Path(found).parent
    return None


def config_digest(settings: dict[str, Any], max_model_len: int) -> str:
    text = json.dumps(settings, default=repr)
    # With these kinds of RoPE, the rotation depends on the model's length.
    if "longrope" in text or '"su"' in text or '"dynamic"' in text:
        text += str(max_model_len)
    return short_digest(text)


def without(settings: Any, names: tuple[str, ...]) -> Any:
    """Nested settings as sorted pairs, less these names at any depth."""
    if isinstance(settings, dict):
        return sorted((str(k), without(v, names)) for k, v in settings.items() if k not in names)
    return settings


def display_name(name: object) -> str:
    """The name by which the master's metrics know a model. It is not part of any namespace."""
    return str(name)[-MAX_MODEL_NAME_LENGTH:].encode(errors="replace").decode()
