"""kvpool's connectors for vLLM. docs/vllm.md is their manual."""

from kvpool_client._vllm_compat import client_uuids as _client_uuids
from kvpool_client._vllm_compat import versions as _versions

_versions.check_version()  # First, since other versions lack names that the modules below import.

from kvpool_client import _plugin  # noqa: E402
from kvpool_client.vllm._connector import KVPoolConnector  # noqa: E402
from kvpool_client.vllm._encoder.connector import KVPoolECConnector  # noqa: E402
from kvpool_client.vllm._recompute import (  # noqa: E402
    RecomputeReqInfo,
    RecomputeScheduler,
    RecomputeSchedulerOutput,
)

_plugin.register()  # MultiConnector finds a child's metrics only by its registered name.
_client_uuids.mark_client_uuids()

__all__ = [
    "KVPoolConnector",
    "KVPoolECConnector",
    "RecomputeReqInfo",
    "RecomputeScheduler",
    "RecomputeSchedulerOutput",
]
