"""kvpool's connectors for vLLM. docs/vllm.md is their manual.

Each name is imported when it is asked for. On a vLLM that is untested, or that lacks something that
the real class needs, it gives a class from `_fallback` instead.
"""

import contextlib as _contextlib
import importlib as _importlib
import typing as _typing

from kvpool_client import _plugin
from kvpool_client._vllm_compat import client_uuids as _client_uuids
from kvpool_client._vllm_compat import versions as _versions
from kvpool_client.vllm._fallback import choice as _choice

if _typing.TYPE_CHECKING:
    from kvpool_client.vllm._connector import KVPoolConnector
    from kvpool_client.vllm._encoder.connector import KVPoolECConnector
    from kvpool_client.vllm._recompute import (
        RecomputeReqInfo,
        RecomputeScheduler,
        RecomputeSchedulerOutput,
    )

__all__ = [
    "KVPoolConnector",
    "KVPoolECConnector",
    "RecomputeReqInfo",
    "RecomputeScheduler",
    "RecomputeSchedulerOutput",
]

_FALLBACKS = {
    "KVPoolConnector": "kvpool_client.vllm._fallback.kv",
    "KVPoolECConnector": "kvpool_client.vllm._fallback.encoder",
    "RecomputeScheduler": "kvpool_client.vllm._fallback.scheduler",
}

_plugin.register_names()  # MultiConnector finds a child's metrics only by its registered name.
with _contextlib.suppress(Exception):  # No real class is given out then, and the log says why.
    _client_uuids.mark_client_uuids()


def __getattr__(name: str) -> _typing.Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _FALLBACKS and not (_versions.is_supported() and _choice.import_real(name).real):
        return _importlib.import_module(_FALLBACKS[name]).FALLBACK
    real, reason = _choice.import_real(name)
    if not real:
        raise ImportError(f"cannot import kvpool's {name}: {reason}")
    return real
