"""The first half of a save: decide when a request's blocks are ready to be submitted."""

from collections.abc import Iterable

from kvpool_client._engine.saves import Saves, SaveSpec
from kvpool_client._vllm_compat.interfaces import KVBlockPool, Snapshot
from kvpool_client.vllm._events.publisher import KVEventPublisher
from kvpool_client.vllm._namespace.tracker import NamespaceTracker
from kvpool_client.vllm._scheduler.request_state import RequestState
from kvpool_client.vllm._scheduler.save_specs import attention_specs, resumed_states, state_specs


class SavePlanner:
    """Submits a prompt's blocks as they are computed, and generated blocks several at a time."""

    def __init__(
        self,
        saves: Saves,
        tracker: NamespaceTracker,
        block_pool: KVBlockPool,
        events: KVEventPublisher | None,
    ) -> None:
        self._saves = saves
        self._tracker = tracker
        self._block_pool = block_pool
        self._events = events
        self._batch_tokens = min((group.save_batch_tokens() for group in tracker.groups), default=1)

    def on_start(self, state: RequestState) -> None:
        """The request runs for the first time, or for the first time since a preemption."""
        self.on_snapshots(state, resumed_states(state, self._tracker.namespaces))

    def on_scheduled(self, state: RequestState, scheduled_tokens: int) -> None:
        """This step computes so many more of the request's tokens."""
        request, hash_tokens = state.request, self._block_pool.hash_block_size
        is_generating = state.submitted_tokens + hash_tokens > request.num_prompt_tokens
        new_tokens = len(request.block_hashes) * hash_tokens - state.submitted_tokens
        if new_tokens >= (self._batch_tokens if is_generating else 1):
            self._save_attention(state, request.num_computed_tokens + scheduled_tokens)

    def on_snapshots(self, state: RequestState, snapshots: Iterable[Snapshot]) -> None:
        """vLLM has these Mamba states of the request."""
        if self._tracker.is_enabled:
            namespaces = self._tracker.namespaces
            self._submit(state, state_specs(state, namespaces, self._block_pool, snapshots))

    def on_finished(self, state: RequestState) -> None:
        self._save_attention(state, state.computed_tokens(), is_last_chance=True)

    def before_preemption(self, state: RequestState) -> None:
        """Saves all that the request has computed, even on an engine that saves less as a rule."""
        usual_limit = state.savable_tokens
        state.savable_tokens = state.usable_tokens
        self._save_attention(state, state.computed_tokens())
        state.savable_tokens = usual_limit

    def _save_attention(
        self, state: RequestState, computed_tokens: int, is_last_chance: bool = False
    ) -> None:
        hashed_tokens = len(state.request.block_hashes) * self._block_pool.hash_block_size
        end = min(computed_tokens, hashed_tokens, state.savable_tokens)
        tokens = range(state.submitted_tokens, end)
        # While the ranks are being probed, a save is put off. At the last chance, it fails instead.
        if tokens and self._tracker.is_enabled and (self._tracker.is_ready or is_last_chance):
            state.submitted_tokens = end
            self._submit(state, attention_specs(state, self._tracker.namespaces, tokens))

    def _submit(self, state: RequestState, specs: list[SaveSpec]) -> None:
        if not specs:
            return
        if self._events:
            for spec in specs:
                group = self._tracker.groups[spec.group]
                self._events.on_save_start(state.report, state.request, group, spec, state.keys)
        if self._tracker.is_ready:
            self._saves.submit(state.report, specs, is_handover=state.is_handover_source)
        else:
            self._saves.reject(state.report, specs)
