"""The fallback for RecomputeScheduler."""

from collections.abc import Mapping
from typing import Any

from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import VllmConfig
from kvpool_client.vllm._fallback.choice import choose, log_choice

_NAME = "RecomputeScheduler"


class _FallbackScheduler:
    """Constructs RecomputeScheduler, or else the scheduler that vLLM would have chosen itself."""

    def __new__(cls, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> Any:
        choice = choose(_NAME, _connectors_extra_config(vllm_config.kv_transfer_config))
        log_choice(_NAME, choice)
        scheduler_class = choice.real or versions.default_scheduler_class(vllm_config)
        return scheduler_class(vllm_config, *args, **kwargs)


def _connectors_extra_config(transfer_config: Any) -> Mapping[str, Any]:
    """KVPoolConnector's extra config, also if it is a child of MultiConnector."""
    if transfer_config is None:
        return {}
    children = transfer_config.kv_connector_extra_config.get("connectors", ())
    for config in (vars(transfer_config), *children):
        if config.get("kv_connector") == "KVPoolConnector":
            return config.get("kv_connector_extra_config") or {}
    return {}


FALLBACK = _FallbackScheduler
