"""kvpool's connector for vLLM. docs/vllm.md is its manual."""

from kvpool_client.vllm._versions import check_version

check_version()  # First, since other versions lack names that the modules below import.

from kvpool_client._plugin import register  # noqa: E402
from kvpool_client.vllm._connector import KVPoolConnector  # noqa: E402
from kvpool_client.vllm._encoder.connector import KVPoolECConnector  # noqa: E402
from kvpool_client.vllm._media import mark_client_uuids  # noqa: E402
from kvpool_client.vllm._recompute import (  # noqa: E402
    RecomputeReqInfo,
    RecomputeScheduler,
    RecomputeSchedulerOutput,
)

register()  # MultiConnector finds a child's metrics only by its registered name.
mark_client_uuids()

__all__ = [
    "KVPoolConnector",
    "KVPoolECConnector",
    "RecomputeReqInfo",
    "RecomputeScheduler",
    "RecomputeSchedulerOutput",
]
