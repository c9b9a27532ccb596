"""Reads the namespace fields that describe an engine's model, and fingerprints its files."""

import platform
from pathlib import Path
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_spec

from kvpool_client._engine.fingerprint import fingerprint_files, short_digest
from kvpool_client._engine.namespace.model import (
    NOT_ABOUT_KV,
    config_digest,
    downloaded_folder,
    without,
)
from kvpool_client.sglang._settings import describe_settings
from kvpool_client.sglang._version import MINOR_VERSION

# Loaders that are known to read the safetensors files of the model's folder.
_FOLDER_LOADERS = ("auto", "safetensors", "fastsafetensors", "mistral", "runai_streamer")


class ModelIdentity:
    """What decides an engine's KV at start-up, apart from the layout of its pages."""

    def __init__(self, runner: Any, config: Any) -> None:
        """It takes the rank's ModelRunner and HiCacheStorageConfig."""
        model, flags = runner.model_config, get_model()
        self._are_all_readable = True
        settings = {"config": without(model.hf_config.to_dict(), NOT_ABOUT_KV)}
        self.fields = {
            "sglang": MINOR_VERSION,
            "architecture": ",".join(model.hf_config.architectures or ()),
            "model_config": config_digest(settings, model.context_len),
            "dtype": str(model.dtype).removeprefix("torch."),
            "quantization": str(model.quantization or "none"),
            # SGLang ends the name with the dtype. A host pool shows all kinds of FP8 as bytes.
            "kv_cache_dtype": config.model_name.rpartition("dtype_")[2],
            "device": _device_kind(runner.device),
            "settings": describe_settings(),
            "draft_model": self._draft_name(),
            "adapters": self._adapter_names(),
        }
        if flags.quantization_param_path:
            self.fields["kv_scales"] = _file_digest(Path(flags.quantization_param_path))
        if path := get_exec().moe.kt_weight_path:  # KTransformers loads the CPU's experts from it.
            self.fields["cpu_experts"] = self._name_of(path, _folder_of(path), "config.json")
        if config.pp_size > 1:
            layers = runner.layer_info
            self.fields["layers"] = f"{layers.start_layer} to {layers.end_layer}"

        # A daemon that caches weights may have read them before the files were replaced. A
        # checkpoint that ModelOpt restores takes their place.
        is_from_files = (
            flags.weight_cache_mode == "off" and not flags.modelopt_checkpoint_restore_path
        )
        folder = _folder_of(flags.model_path, flags.revision, flags.load_format)
        self._folder = folder if is_from_files else None

    def fingerprint(self) -> str | None:
        """Of the model's files. None if they, or any other weights' files, cannot be read."""
        return fingerprint_files(self._folder) if self._folder and self._are_all_readable else None

    def _draft_name(self) -> str:
        flags, spec = get_model(), get_spec()
        if not (path := spec.speculative_draft_model_path):
            return ""
        load_format = spec.speculative_draft_load_format or flags.load_format
        revision = spec.speculative_draft_model_revision
        is_same_revision = revision == flags.revision or Path(path).exists()
        if path == flags.model_path and is_same_revision and load_format == flags.load_format:
            return "in the target's checkpoint"  # So the namespace's `weights` field covers it.
        return self._name_of(path, _folder_of(path, revision, load_format), "config.json")

    def _adapter_names(self) -> str:
        """SGLang's keys know an adapter from --lora-paths only by its name and its path.

        One that is loaded later has a random id in its keys, so its blocks are never shared.
        """
        names = sorted(
            (each.lora_id, self._name_of(path, _folder_of(path), "adapter_config.json"))
            for each in get_lora().lora_paths or ()
            for path in [each.lora_path]
        )
        return short_digest(repr(names)) if names else ""

    def _name_of(self, path: str, folder: Path | None, config_file: str) -> str:
        """If the files cannot be read, only `weights_id` can vouch for the path that it returns."""
        if folder and (fingerprint := fingerprint_files(folder)):
            return f"{fingerprint}, {_file_digest(folder / config_file)}"
        self._are_all_readable = False
        return f"at {path}"


def _folder_of(name: str, revision: str | None = None, load_format: str = "auto") -> Path | None:
    if load_format not in _FOLDER_LOADERS:
        return None
    if Path(name).exists():
        return Path(name)
    if envs.SGLANG_USE_MODELSCOPE.get():  # Hugging Face's cache may have other weights by its name.
        return None
    return downloaded_folder(name, get_model().download_dir, revision)


def _file_digest(path: Path) -> str:
    return short_digest(path.read_bytes().hex()) if path.is_file() else "no file"


def _device_kind(device: str) -> str:
    if device == "cpu":
        return f"cpu {platform.machine()}"
    return "rocm" if device == "cuda" and torch.version.hip else device
