"""Finds the vLLM objects that are constructing a connector, by searching the call stack.

Reason: vLLM gives a connector only its config. The other patches need the engine core, the worker
and the event publisher. A connector also needs to know whether it is a child of MultiConnector.

Retired by: the hooks that retire the other patches, and a public parent and list of children for
MultiConnector.
"""

from typing import Any

from kvpool_client._common.system.patching import callers
from kvpool_client._vllm_compat.interfaces import EngineCore, Worker


def find_engine(needed_method: str = "set_weight_version") -> EngineCore | None:
    """The EngineCore that is constructing this connector's scheduler side, if it has the method."""
    engines = (caller for caller in callers() if "model_executor" in vars(caller))
    return next((engine for engine in engines if hasattr(engine, needed_method)), None)


def find_worker() -> Worker | None:
    """The Worker that is constructing this connector."""
    return next((caller for caller in callers() if "model_runner" in vars(caller)), None)


def find_event_publisher() -> Any:
    """The publisher of the Scheduler that is constructing this connector, if KV events are on."""
    scheduler = next((caller for caller in callers() if "kv_event_publisher" in vars(caller)), None)
    return scheduler.kv_event_publisher if scheduler and scheduler.enable_kv_cache_events else None


def is_called_by_multi_connector() -> bool:
    """Whether a class method of MultiConnector is among the callers."""
    return any(getattr(cls, "__name__", None) == "MultiConnector" for cls in callers("cls"))


def connectors_in(connector: object) -> list[object]:
    """A MultiConnector's children, or else the connector itself."""
    return getattr(connector, "_connectors", [connector])
