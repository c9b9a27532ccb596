"""`kv_connector_extra_config`, checked."""

import dataclasses
import difflib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvpool_client._errors import ConfigError
from kvpool_client._settings import Settings, check_seconds

logger = logging.getLogger(__name__)

_FLAGS = ("shared_memory", "save_decode_cache", "trust_mm_uuids")
_SECONDS = ("timeout_s", "lookup_timeout_s")
_TEXTS = ("socket_dir", "device_name", "weights_id", "tenant_id", "cache_prefix")
_MAX_TEXT = 1024


@dataclass(frozen=True)
class Options:
    settings: Settings
    role: str
    lookup_timeout_s: float = 0.5
    weights_id: str = ""
    tenant_id: str = ""
    cache_prefix: str = ""
    save_decode_cache: bool | None = None
    trust_mm_uuids: bool = False
    device_name_per_gpu: list[str] | None = None

    def __post_init__(self) -> None:
        check_seconds("lookup_timeout_s", self.lookup_timeout_s)
        names = self.device_name_per_gpu
        if names is not None and (
            self.settings.device_name
            or not (isinstance(names, list) and all(n and isinstance(n, str) for n in names))
        ):
            raise ConfigError(
                f"device_name_per_gpu={names!r} must be a list of NIC names, one for each GPU of "
                "the host, and replaces device_name."
            )

    @staticmethod
    def read(extra_config: Mapping[str, Any], role: str) -> "Options":
        shared = [field.name for field in dataclasses.fields(Settings)]
        own = [field.name for field in dataclasses.fields(Options)][2:]
        for name in extra_config.keys() - {*shared, *own}:
            close = difflib.get_close_matches(name, shared + own, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            logger.warning("KVPoolConnector has no setting %r, and ignores it.%s", name, hint)

        def given(names: list[str]) -> dict[str, Any]:
            return {n: _read(n, extra_config[n]) for n in names if extra_config.get(n) is not None}

        return Options(Settings(**given(shared)), role, **given(own))

    def settings_for_gpu(self, physical_index: int) -> Settings:
        if not (names := self.device_name_per_gpu):
            return self.settings
        if physical_index >= len(names):
            raise ConfigError(f"device_name_per_gpu has no NIC for GPU {physical_index}. Add one.")
        return dataclasses.replace(self.settings, device_name=names[physical_index])


def _read(name: str, value: Any) -> Any:
    """Flags and numbers often arrive as strings, and names as numbers."""
    if name in _FLAGS:
        word = str(value).strip().lower()
        if word not in ("true", "false", "1", "0"):
            raise ConfigError(f"{name}={value!r} must be true or false.")
        return word in ("true", "1")
    if name in _SECONDS and isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            return value
    if name in _TEXTS:
        if not isinstance(value, str | int) or len(str(value).encode()) > _MAX_TEXT:
            raise ConfigError(f"{name} must be a string of at most {_MAX_TEXT} bytes.")
        return str(value)
    return value
