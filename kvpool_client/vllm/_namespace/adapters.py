"""Tells LoRA adapters apart by their weights, where vLLM hashes only a name and a path."""

import hashlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvpool_client._engine.fingerprint import fingerprint_checkpoint


class Adapters:
    """An adapter's salt is added to its requests' keys."""

    def __init__(self, has_local_cache: bool, on_change: Callable[[int], None]) -> None:
        self._has_local_cache, self._on_change = has_local_cache, on_change
        self._salts: dict[int, bytes] = {}  # By vLLM's id, under which it reads the files once.
        # Whose KV the engine's own cache has under a name and path; None for a mixture.
        self._cached: dict[tuple[str, str], bytes | None] = {}

    def load(self, lora: Any) -> bytes:
        """Call whenever vLLM is about to load this adapter, or to find it loaded."""
        if lora is None:
            return b""
        if lora.load_inplace or lora.lora_int_id not in self._salts:
            salt = _fingerprint(Path(lora.lora_path))
            if self._salts.get(lora.lora_int_id) != salt:
                self.unload(lora.lora_int_id)
            self._salts[lora.lora_int_id] = salt
        return self._salts[lora.lora_int_id]

    def unload(self, lora_id: int) -> None:
        if self._salts.pop(lora_id, None):
            self._on_change(lora_id)

    def admit(self, lora: Any) -> bool:
        """Whether a request that starts now will see only its own adapter's KV."""
        if lora is None or not self._has_local_cache:
            return True
        name, salt = (lora.lora_name, lora.lora_path), self._salts.get(lora.lora_int_id)
        if self._cached.setdefault(name, salt) != salt:
            self._cached[name] = None
        return self._cached[name] is not None

    def forget_local_cache(self) -> None:
        self._cached.clear()


def _fingerprint(folder: Path) -> bytes:
    """Random, and so private to this engine, if the weights cannot be read."""
    try:
        settings = (folder / "adapter_config.json").read_bytes()
    except (OSError, ValueError):
        settings = b""
    weights = fingerprint_checkpoint(folder) or secrets.token_hex()
    return hashlib.sha256(weights.encode() + settings).digest()
