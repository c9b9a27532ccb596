"""`kv_connector_extra_config`, checked."""

import dataclasses
import difflib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvpool_client._errors import ConfigError
from kvpool_client._settings import Settings, check_seconds, read_setting

logger = logging.getLogger(__name__)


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
            return {
                n: read_setting(n, extra_config[n])
                for n in names
                if extra_config.get(n) is not None
            }

        return Options(Settings(**given(shared)), role, **given(own))

    def settings_for_gpu(self, physical_index: int) -> Settings:
        if not (names := self.device_name_per_gpu):
            return self.settings
        if physical_index >= len(names):
            raise ConfigError(f"device_name_per_gpu has no NIC for GPU {physical_index}. Add one.")
        return dataclasses.replace(self.settings, device_name=names[physical_index])
