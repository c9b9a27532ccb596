"""A scheduler that gives a request back to its proxy, where vLLM's would prefill it again."""

import logging
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from kvpool_client._common.protocol.constants import RECOMPUTE_OPT_IN, RECOMPUTED
from kvpool_client._vllm_compat.call_stack import connectors_in
from kvpool_client._vllm_compat.preemption import free_finished_request, patch_preemption
from kvpool_client.vllm._connector import KVPoolConnector
from kvpool_client.vllm._scheduler.side import SchedulerSide

logger = logging.getLogger(__name__)


@dataclass
class RecomputeReqInfo:
    """A preempted request that was given back to its proxy, with its output so far."""

    request_id: str
    output_token_ids: list[int]
    client_index: int = 0


@dataclass
class RecomputeSchedulerOutput(SchedulerOutput):
    """vLLM's output for a step, with the requests that the step gave back."""

    recomputed_reqs: list[RecomputeReqInfo] = field(default_factory=list)


class RecomputeScheduler(Scheduler):
    """Saves the KV of each preempted request, and ends the request if its proxy can resume it."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "RecomputeScheduler":
        """Picks the asynchronous variant if need be, which vLLM does only for its own class."""
        is_async = cls is RecomputeScheduler and vllm_config.scheduler_config.async_scheduling
        return object.__new__(_AsyncRecomputeScheduler if is_async else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._side = _find_side(self.connector)
        if self._side:
            self._side.prepare_for_preemptions()
        else:
            logger.warning(
                "RecomputeScheduler saves nothing without KVPoolConnector. Add the "
                "--kv-transfer-config that 'kvpool serve' prints."
            )
        # A reasoning parser, started in the middle of an answer, may take reasoning for content.
        self._can_resume = not self.vllm_config.structured_outputs_config.reasoning_parser
        self._recomputed: list[RecomputeReqInfo] | None = None  # A list while scheduling.
        self._last_outputs: list[tuple[int, EngineCoreOutput]] = []  # With client indices.
        patch_preemption(self, self._before_preemption)

    def add_request(self, request: Any) -> None:
        request.succeed_dumped_blocks = []
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> RecomputeSchedulerOutput:
        recomputed: list[RecomputeReqInfo] = []
        self._recomputed = recomputed
        try:
            output = super().schedule(*args, **kwargs)
        finally:
            self._recomputed = None
        return RecomputeSchedulerOutput(**vars(output), recomputed_reqs=recomputed)

    def update_from_output(self, *args: Any, **kwargs: Any) -> dict[int, EngineCoreOutputs]:
        outputs: dict[int, EngineCoreOutputs] = super().update_from_output(*args, **kwargs)
        for client_index, output in self._last_outputs:
            outputs.setdefault(client_index, EngineCoreOutputs()).outputs.append(output)
        self._last_outputs.clear()
        if self._side:
            for request in self.running:
                request.succeed_dumped_blocks = self._side.dumped_blocks_of(request)
        return outputs

    def _before_preemption(self, request: Any) -> bool:
        """Returns whether the request was given back, in which case it is not preempted."""
        if self._recomputed is None:  # Outside `schedule`, the cache is being reset.
            return False
        if self._side:
            self._side.before_preemption(request)
        if not self._may_give_back(request):
            return False
        self._recomputed.append(self._give_back(request))
        return True

    def _may_give_back(self, request: Any) -> bool:
        return (
            self._can_resume
            and (request.kv_transfer_params or {}).get(RECOMPUTE_OPT_IN) is True
            and not request.resumable
            # vLLM's server drops the last chunk of a stream that has had no token.
            and request.num_output_tokens > 0
        )

    def _give_back(self, request: Any) -> RecomputeReqInfo:
        """Ends a request that vLLM has taken off its running list. A token in flight is lost."""
        request.status = RequestStatus.FINISHED_STOPPED
        request.stop_reason = RECOMPUTED
        kv_transfer_params, ec_transfer_params = free_finished_request(self, request)
        output = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.STOP,
            stop_reason=RECOMPUTED,
            events=request.take_events(),
            kv_transfer_params=kv_transfer_params,
            ec_transfer_params=ec_transfer_params,
            trace_headers=request.trace_headers,
        )
        self._last_outputs.append((request.client_index, output))
        return RecomputeReqInfo(
            request.request_id, list(request.output_token_ids), request.client_index
        )


class _AsyncRecomputeScheduler(RecomputeScheduler, AsyncScheduler):
    """RecomputeScheduler for an engine with asynchronous scheduling."""


def _find_side(connector: Any) -> SchedulerSide | None:
    ours = (each for each in connectors_in(connector) if isinstance(each, KVPoolConnector))
    return next((each._scheduler for each in ours), None)
