"""Tells LoRA adapters apart by their weights, where vLLM hashes only a name and a path."""

import hashlib
import secrets
from collections.abc import Callable
from pathlib import Path

from kvpool_client._engine.fingerprint import fingerprint_files
from kvpool_client._vllm_compat.interfaces import LoRARequest


class Adapters:
    """The fingerprint of each loaded adapter, which is added as a salt to its requests' keys."""

    def __init__(self, has_local_cache: bool, on_change: Callable[[int], None]) -> None:
        """`on_change` gets the id of an adapter whose weights are unloaded or replaced."""
        self._has_local_cache = has_local_cache
        self._on_change = on_change
        self._salts: dict[int, bytes] = {}  # By vLLM's id, for which it reads the files once.
        # By an adapter's name and path: the salt of the weights whose KV is in the engine's own
        # cache. None if that cache has KV from more than one set of weights.
        self._cached: dict[tuple[str, str], bytes | None] = {}

    def load(self, lora: LoRARequest | None) -> bytes:
        """Returns the adapter's salt. Call it whenever vLLM is about to load or use the adapter."""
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

    def admit(self, lora: LoRARequest | None) -> bool:
        """Whether a request that starts now will see only its own adapter's KV."""
        if lora is None or not self._has_local_cache:
            return True
        name, salt = (lora.lora_name, lora.lora_path), self._salts.get(lora.lora_int_id)
        if self._cached.setdefault(name, salt) != salt:
            self._cached[name] = None
        return self._cached[name] is not None

    def on_cache_reset(self) -> None:
        self._cached.clear()


def _fingerprint(folder: Path) -> bytes:
    """A digest of an adapter's files. If they cannot be read it is random, so never shared."""
    try:
        settings = (folder / "adapter_config.json").read_bytes()
    except (OSError, ValueError):
        settings = b""
    weights = fingerprint_files(folder) or secrets.token_hex()
    return hashlib.sha256(weights.encode() + settings).digest()
