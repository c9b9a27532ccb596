"""Wraps `_preempt_request` of RecomputeScheduler, and calls its `_free_request`.

Reason: a preempted request's KV can be saved only before its blocks are freed, and a request can be
handed back to its proxy only in place of the preemption. vLLM reports a preemption afterwards.

Retired by: a scheduler hook that runs before a preemption, and that can finish the request instead.
"""

from collections.abc import Callable
from typing import Any

from kvpool_client._common.system.patching import WrappedCall, first_argument, wrap


def patch_preemption(scheduler: object, before_preemption: Callable[[Any], bool]) -> None:
    """The callback gets the request. If it returns True, it has finished that request instead."""

    def preempt(call: WrappedCall) -> None:
        if not before_preemption(first_argument(call)):
            call()

    wrap(scheduler, "_preempt_request", preempt)


def free_finished_request(scheduler: Any, request: Any) -> tuple[Any, Any]:
    """Frees its blocks, and returns its `kv_transfer_params` and `ec_transfer_params`."""
    kv_transfer_params, ec_transfer_params = scheduler._free_request(request)
    return kv_transfer_params, ec_transfer_params
