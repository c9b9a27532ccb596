"""Checks LMCache's version and the adapter's settings, and names the namespace of its chunks."""

import importlib.metadata
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvpool_client._common.config.settings import Settings, names_of
from kvpool_client._common.config.sources import Config
from kvpool_client._common.errors import ConfigError

SUPPORTED_LMCACHE = "0.5.7"
_AGENT_SETTINGS = (*names_of(Settings), "tenant_id", "cache_prefix")


class AdapterSettings(NamedTuple):
    """What the adapter takes from its parameters, its environment and its file of settings."""

    agent_arguments: dict[str, Any]
    lookup_timeout_s: float


def read_settings(parameters: Mapping[str, Any]) -> AdapterSettings:
    """Raises ConfigError if the adapter cannot run safely with these, or with this LMCache."""
    _check_version()
    config = Config(parameters, (*_AGENT_SETTINGS, "weights_id", "lookup_timeout_s")).log_notices()
    if not (weights_id := config.get("weights_id").value):
        raise ConfigError(
            "kvpool needs a weights_id, because LMCache's keys cover neither the weights nor the "
            'KV dtype. Add one that names both to adapter_params, such as "weights_id": '
            '"llama-3.1-8b-r2-bf16", and change it whenever either changes.'
        )
    arguments = {name: config.get(name).value for name in _AGENT_SETTINGS}
    # Another version may lay out a chunk's bytes differently under the same key.
    arguments["namespace"] = f"lmcache-{SUPPORTED_LMCACHE}/{weights_id}"
    return AdapterSettings(arguments, config.get("lookup_timeout_s").value)


def _check_version() -> None:
    try:
        version = importlib.metadata.version("lmcache")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    # A post-release or a local build, such as 0.5.7.post1+cu130, is the same version.
    if not re.fullmatch(rf"{re.escape(SUPPORTED_LMCACHE)}(\.post\d+)?(\+.*)?", version):
        raise ConfigError(
            f"kvpool's adapter supports only LMCache {SUPPORTED_LMCACHE}, and LMCache here is "
            f"{version}. Another version may have other keys, or reuse a chunk's memory earlier. "
            f"Install 'lmcache=={SUPPORTED_LMCACHE}.*', or remove the adapter from --l2-adapter."
        )
