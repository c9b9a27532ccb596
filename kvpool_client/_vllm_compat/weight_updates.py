"""Wraps `collective_rpc`, `set_weight_version` and `wake_up` of the engine core.

Reason: KV from old weights must never be shared with new ones, and vLLM does not tell a connector
that the weights have changed. Every weight update is a `collective_rpc`, and a sleep can discard
the weights.

Retired by: a connector hook that vLLM calls before it changes the weights or their version.
"""

from collections.abc import Callable
from typing import Any

from kvpool_client._common.system.patching import WrappedCall, first_argument, wrap
from kvpool_client._vllm_compat.interfaces import EngineCore

# These change no weights, and readiness probes make some of them every few seconds.
_READ_ONLY = (
    *("has_incomplete_weight_update", "compute_weight_checksums", "synchronize_device"),
    *("get_model_inspection", "release_late_interaction_query_cache", "set_metrics_level"),
)


def patch_weight_updates(
    engine: EngineCore, on_worker_call: Callable[[object], None], invalidate: Callable[[], None]
) -> None:
    """Both callbacks run before the call."""

    def invalidate_first(call: WrappedCall) -> Any:
        invalidate()
        return call()

    patch_worker_calls(engine, on_worker_call)
    wrap(engine, "set_weight_version", invalidate_first)
    wrap(engine, "wake_up", invalidate_first)


def patch_worker_calls(engine: EngineCore, on_worker_call: Callable[[object], None]) -> None:
    """`on_worker_call` runs before the call, and gets a method's name, or a function."""

    def call_workers(call: WrappedCall) -> Any:
        method = first_argument(call)
        if method not in _READ_ONLY:
            on_worker_call(method)
        return call()

    wrap(engine, "collective_rpc", call_workers)
