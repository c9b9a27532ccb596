"""The requests that the scheduler side knows of."""

import itertools
from collections.abc import Iterator

from kvpool_client.vllm._scheduler.request_state import RequestState


class RequestTable:
    """The state of each unfinished request, and the order of those that are waiting for blocks."""

    def __init__(self) -> None:
        self.by_id: dict[str, RequestState] = {}
        self._waiting: dict[str, RequestState] = {}

    def add(self, state: RequestState) -> None:
        self.by_id[state.request.request_id] = state
        self._waiting[state.request.request_id] = state

    def remove(self, request_id: str) -> RequestState | None:
        self._waiting.pop(request_id, None)
        return self.by_id.pop(request_id, None)

    def first_waiting(self, count: int) -> Iterator[RequestState]:
        return itertools.islice(self._waiting.values(), count)

    def on_allocated(self, state: RequestState) -> None:
        state.has_kv = False  # Not until it is scheduled, which is after any load.
        self._waiting.pop(state.request.request_id, None)

    def on_preempted(self, request_id: str) -> None:
        # After a reset of the cache, vLLM tells of it with the next step, which may resume it.
        state = self.by_id.get(request_id)
        if state and state.request.status.name == "PREEMPTED":
            state.has_kv = False
            state.prefill = None
            state.report.timeline.enter("queue")
            self._waiting = {request_id: state, **self._waiting}  # vLLM puts it first too.

    def on_new_namespaces(self) -> None:
        for state in self.by_id.values():
            state.forget_lookup()
        self.disable_started()  # They hold KV from the old weights.

    def disable_started(self) -> None:
        """From now on, nothing is loaded or saved for the requests that have blocks."""
        for request_id, state in self.by_id.items():
            if request_id not in self._waiting:
                state.disable_caching()

    def on_adapter_changed(self, lora_id: int) -> None:
        for state in self.by_id.values():
            lora = state.request.lora_request
            if lora and lora.lora_int_id == lora_id:
                state.disable_caching()
