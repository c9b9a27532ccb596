"""Tells LoRA adapters apart by their weights, where vLLM hashes only a name and a path."""

import hashlib
from pathlib import Path
from typing import Any

from kvpool_client.vllm._fingerprint import fingerprint_checkpoint

_MAX_LOADED = 65_536


class Adapters:
    def __init__(self) -> None:
        self._loaded: dict[int, bytes] = {}  # By vLLM's id, under which it reads the files once.
        self._named: dict[tuple[str, str], bytes | None] = {}

    def salt(self, lora: Any) -> bytes | None:
        """What to add to a request's keys, or None if its KV must stay out of the pool."""
        if lora is None:
            return b""
        if lora.load_inplace or lora.lora_int_id not in self._loaded:
            if len(self._loaded) >= _MAX_LOADED:
                return None
            self._loaded[lora.lora_int_id] = _fingerprint(Path(lora.lora_path))
        salt, name = self._loaded[lora.lora_int_id], (lora.lora_name, lora.lora_path)
        if self._named.setdefault(name, salt) != salt:
            self._named[name] = None  # The engine's own cache now mixes two adapters' KV.
        return self._named[name]

    def forget_local_cache(self) -> None:
        self._named.clear()


def _fingerprint(folder: Path) -> bytes:
    try:
        settings = (folder / "adapter_config.json").read_bytes()
    except (OSError, ValueError):
        settings = b""
    return hashlib.sha256(f"{fingerprint_checkpoint(folder)}".encode() + settings).digest()
