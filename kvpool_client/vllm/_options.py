"""The connector's settings, with `kv_connector_extra_config` ahead of the other sources."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvpool_client._common.config.settings import ConnectorSettings, Settings, names_of
from kvpool_client._common.config.sources import Config
from kvpool_client._common.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Options(ConnectorSettings):
    settings: Settings
    role: str

    def __post_init__(self) -> None:
        self.check_with(self.settings)

    @staticmethod
    def read(extra_config: Mapping[str, Any], role: str) -> "Options":
        config = Config(extra_config, names_of(Settings, ConnectorSettings)).log_notices()
        own = config.values(ConnectorSettings)
        return Options(settings=config.build(Settings), role=role, **own)

    @staticmethod
    def peek_protocol(extra_config: Mapping[str, Any]) -> str | None:
        """Logs and raises nothing, since a front end may lack the files that the settings name.

        The engine reports any problem when it reads them.
        """
        try:
            config = Config(extra_config, names_of(Settings, ConnectorSettings))
            protocol: str | None = config.get("protocol").value
        except ConfigError:
            return None
        return protocol

    def settings_for_gpu(self, physical_index: int) -> Settings:
        if not (names := self.device_name_per_gpu):
            return self.settings
        if physical_index >= len(names):
            raise ConfigError(f"device_name_per_gpu has no NIC for GPU {physical_index}. Add one.")
        return dataclasses.replace(self.settings, device_name=names[physical_index])
