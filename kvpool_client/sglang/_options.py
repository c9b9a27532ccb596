"""The backend's settings, with HiCache's extra config ahead of the other sources."""

import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Any

from kvpool_client._common.config.settings import ConnectorSettings, Settings, names_of
from kvpool_client._common.config.sources import Config, variable_of
from kvpool_client._common.errors import ConfigError

_OWN_SETTINGS = ("tenant_id", "cache_prefix", "weights_id", "lookup_timeout_s")
# SGLang reads these itself, and leaves them in the extra config.
_SGLANGS_KEYS = ("backend_name", "module_path", "class_name", "interface_v1", "file_storage_path")
# The variables of SGLang's Mooncake backend that kvpool's other programs do not read.
_FILE_VARIABLE = "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH"
_TENANT_VARIABLE = "MOONCAKE_TENANT_ID"


@dataclass(frozen=True)
class StorageOptions:
    """The settings of one rank's backend."""

    settings: Settings
    connector: ConnectorSettings

    @staticmethod
    def read(extra_config: dict[str, Any], tp_rank: int, is_first_rank: bool) -> "StorageOptions":
        given = {key: value for key, value in extra_config.items() if key not in _SGLANGS_KEYS}
        if (tag := given.pop("extra_backend_tag", None)) is not None:
            given.setdefault("cache_prefix", str(tag))
        if (path := os.environ.get(_FILE_VARIABLE)) and variable_of("config") not in os.environ:
            given.setdefault("config", path)
        takes = [*names_of(Settings), *_OWN_SETTINGS]
        written = Config(given, takes)
        if written.unchecked("tenant_id") is None:
            given["tenant_id"] = os.environ.get(_TENANT_VARIABLE)
        nics = written.unchecked("device_name")
        if isinstance(nics, str) and nics.startswith("{"):
            given["device_name"] = _nics_of_rank(nics, tp_rank)

        config = Config(given, takes).log_notices()
        settings = config.build(Settings)
        if not is_first_rank:  # In SGLang, the size is for the whole engine.
            settings = dataclasses.replace(settings, global_segment_size=0)
        own = {name: config.get(name).value for name in _OWN_SETTINGS}
        return StorageOptions(settings, ConnectorSettings(**own))


def _nics_of_rank(nics_by_rank: str, tp_rank: int) -> Any:
    try:
        return json.loads(nics_by_rank).get(str(tp_rank), "")
    except ValueError:
        example = '{"0": "mlx5_0", "1": "mlx5_1"}'
        raise ConfigError(
            f"device_name={nics_by_rank!r} is not JSON. Give each TP rank's NICs, as in {example}."
        ) from None
