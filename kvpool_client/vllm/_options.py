"""The connector's settings, with `kv_connector_extra_config` ahead of the other sources."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvpool_client._common.config.settings import ConnectorSettings, Settings, names_of
from kvpool_client._common.config.sources import Config
from kvpool_client._common.errors import ConfigError
from kvpool_client._engine.limits import ConnectorLimits

# vLLM constructs a connector, so a test can pass it a ConnectorLimits only in the extra config.
LIMITS_KEY = "_limits"


@dataclass(frozen=True, kw_only=True)
class Options(ConnectorSettings):
    """A connector's own settings, with those of its agent and its role."""

    settings: Settings
    role: str  # vLLM's kv_role or ec_role.
    limits: ConnectorLimits

    def __post_init__(self) -> None:
        self.check_with(self.settings)

    @staticmethod
    def read(extra_config: Mapping[str, Any], role: str) -> "Options":
        given = dict(extra_config)
        has_limits = isinstance(given.get(LIMITS_KEY), ConnectorLimits)
        limits = given.pop(LIMITS_KEY) if has_limits else ConnectorLimits()
        config = Config(given, names_of(Settings, ConnectorSettings)).log_notices()
        own = config.values(ConnectorSettings)
        return Options(settings=config.build(Settings), role=role, limits=limits, **own)

    @staticmethod
    def peek_protocol(extra_config: Mapping[str, Any]) -> str | None:
        """The `protocol` setting, or None if it is not set or cannot be read.

        It logs and raises nothing, since a front end may lack the files that the settings name.
        The engine reports any problem when it reads them.
        """
        try:
            config = Config(extra_config, names_of(Settings, ConnectorSettings))
            protocol: str | None = config.get("protocol").value
        except ConfigError:
            return None
        return protocol

    def settings_for_gpu(self, physical_index: int) -> Settings:
        """The agent's settings, with this GPU's NIC from `device_name_per_gpu`."""
        if not (names := self.device_name_per_gpu):
            return self.settings
        if physical_index >= len(names):
            raise ConfigError(f"device_name_per_gpu has no NIC for GPU {physical_index}. Add one.")
        return dataclasses.replace(self.settings, device_name=names[physical_index])
