"""Overrides `_preempt_request` in RecomputeScheduler, and calls its `_free_request`.

Reason: a preempted request's KV can be saved only before its blocks are freed, and a request can be
handed back to its proxy only in place of the preemption. vLLM reports a preemption afterwards.

Retired by: a scheduler hook that runs before a preemption, and that can finish the request instead.
"""

from abc import abstractmethod
from typing import Any


class PreemptionHook:
    """A base class, listed before vLLM's scheduler, that adds a hook before each preemption."""

    @abstractmethod
    def _before_preemption(self, request: Any) -> bool:
        """Returns True if it has finished the request, which then is not preempted."""

    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        if not self._before_preemption(request):
            super()._preempt_request(request, *args, **kwargs)  # type: ignore[misc]


def free_finished_request(scheduler: Any, request: Any) -> tuple[Any, Any]:
    """Frees its blocks, and returns its `kv_transfer_params` and `ec_transfer_params`."""
    kv_transfer_params, ec_transfer_params = scheduler._free_request(request)
    return kv_transfer_params, ec_transfer_params
