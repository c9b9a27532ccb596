"""The first half of a save: decide when a request's blocks are ready to be submitted."""

from collections.abc import Iterable, Iterator

from kvpool_client._engine.saves import Saves, SaveSpec
from kvpool_client._vllm_compat.interfaces import KVBlockPool, Snapshot
from kvpool_client.vllm._cache_groups import CacheGroup
from kvpool_client.vllm._events.publisher import KVEventPublisher
from kvpool_client.vllm._namespace.tracker import NamespaceTracker
from kvpool_client.vllm._scheduler.answer_checkpoints import AnswerCheckpoints
from kvpool_client.vllm._scheduler.checkpoints import Checkpoints
from kvpool_client.vllm._scheduler.hit_rule import HitRule
from kvpool_client.vllm._scheduler.policies import RequestPolicies
from kvpool_client.vllm._scheduler.request_state import RequestState
from kvpool_client.vllm._scheduler.save_specs import (
    consecutive_specs,
    holds_state,
    scattered_specs,
    single_spec,
    table_of,
)

# Saved block by block, generated tokens would be most of a large cluster's calls on the master.
_BATCH_TOKENS = 256


class SavePlanner:
    """Submits a prompt's blocks as they are computed, and generated blocks several at a time.

    Of a window or a Mamba state, it submits only the blocks of checkpoints.
    """

    def __init__(
        self,
        saves: Saves,
        tracker: NamespaceTracker,
        block_pool: KVBlockPool,
        events: KVEventPublisher | None,
        rule: HitRule,
        checkpoints: Checkpoints,
        answers: AnswerCheckpoints,
        policies: RequestPolicies,
    ) -> None:
        self._saves = saves
        self._tracker = tracker
        self._block_pool = block_pool
        self._events = events
        self._rule = rule
        self._checkpoints = checkpoints
        self._answers = answers
        self._policies = policies
        self._index_of = {group.number: index for index, group in enumerate(rule.groups)}
        self._batch_tokens = min(map(self._batch_tokens_of, rule.groups), default=1)

    def on_start(self, state: RequestState) -> None:
        """The request runs for the first time, or for the first time since a preemption."""
        if self._answers.is_needed:
            self._checkpoints.on_start(state)
            self._answers.on_start(state)
            self.on_snapshots(state, self._resumed_states(state))

    def on_scheduled(self, state: RequestState, scheduled_tokens: int) -> None:
        """This step computes so many more of the request's tokens."""
        request, hash_tokens = state.request, self._block_pool.hash_block_size
        end_tokens = request.num_computed_tokens + scheduled_tokens
        is_generating = state.submitted_tokens + hash_tokens > request.num_prompt_tokens
        new_tokens = len(request.block_hashes) * hash_tokens - state.submitted_tokens
        # While the ranks are being probed, a save is put off.
        if new_tokens >= (self._batch_tokens if is_generating else 1) and self._tracker.is_ready:
            self._submit(state, self._take_attention(state, end_tokens))
        if self._answers.is_needed and self._tracker.is_enabled:
            self._answers.on_scheduled(state, end_tokens)

    def on_snapshots(self, state: RequestState, snapshots: Iterable[Snapshot]) -> None:
        """vLLM has these Mamba states of the request."""
        # A request that reads no cache can run before the first probe is answered.
        if not (self._tracker.is_enabled and self._tracker.namespaces):
            return
        specs = []
        for group_number, block_id, tokens in snapshots:
            namespace = self._tracker.namespaces[self._index_of[group_number]]
            block = self._block_pool.blocks[block_id]
            if tokens > state.savable_tokens or not holds_state(state, block, tokens):
                continue
            if self._checkpoints.includes(state, tokens):
                specs.append(single_spec(state, namespace, block, tokens))
                if self._rule.allows_tails and tokens % self._rule.alignment:
                    state.unsaved_tails.add(tokens)
            else:
                self._answers.on_state(state, namespace.group, block, tokens)
        self._submit(state, specs)

    def on_finished(self, state: RequestState) -> None:
        """Submits all that is left. If the ranks are being probed, those blocks fail."""
        if self._tracker.is_enabled:
            specs = self._take_attention(state, state.computed_tokens())
            self._submit(state, [*specs, *self._take_tails(state), *self._answer_specs(state)])

    def before_preemption(self, state: RequestState) -> None:
        """Saves all that the request has computed, even on an engine that saves less as a rule."""
        if self._tracker.is_ready:
            usual_limit = state.savable_tokens
            state.savable_tokens = state.usable_tokens
            self.on_finished(state)
            state.savable_tokens = usual_limit

    def _batch_tokens_of(self, group: CacheGroup) -> int:
        """How many generated tokens to save together. Their blocks must not be freed meanwhile."""
        if group.kind == "window" and self._checkpoints.interval:
            return max(1, min(_BATCH_TOKENS, group.window_tokens() - group.block_tokens))
        return 1 if group.kind == "chunked" else _BATCH_TOKENS

    def _resumed_states(self, state: RequestState) -> Iterator[Snapshot]:
        """The Mamba states that a request starts from. The pool may have evicted them."""
        tokens = state.request.num_computed_tokens
        for group in self._rule.groups:
            if group.kind == "state" and tokens and not tokens % group.block_tokens:
                block = table_of(state, group)[tokens // group.block_tokens - 1]
                yield group.number, block.block_id, tokens

    def _take_attention(self, state: RequestState, computed_tokens: int) -> list[SaveSpec]:
        """The attention blocks that have become whole since the last call."""
        start = state.submitted_tokens
        end = min(computed_tokens, state.hashed_tokens(), state.savable_tokens)
        if end <= start:
            return []
        state.submitted_tokens = end
        specs = []
        for namespace in self._tracker.namespaces:
            group = namespace.group
            positions = range(start // group.block_tokens, end // group.block_tokens)
            if group.kind == "window":
                table = table_of(state, group)
                needed = self._checkpoints.window_blocks(state, group, positions)
                specs += scattered_specs(state, namespace, {at: table[at] for at in needed})
            elif group.kind != "state":
                specs += consecutive_specs(state, namespace, positions)
        return specs

    def _take_tails(self, state: RequestState) -> list[SaveSpec]:
        """The attention blocks in which a saved Mamba state's position lies.

        They wait for the request's end, because until then it may write to the rest of the block.
        """
        tails, state.unsaved_tails = sorted(state.unsaved_tails), set()
        specs = []
        for namespace in self._tracker.namespaces:
            group = namespace.group
            for end in (self._rule.tail_end(group, tokens) for tokens in tails):
                position, tail_tokens = divmod(end, group.block_tokens)
                if group.kind != "state" and tail_tokens and end <= state.storable_tokens():
                    block = table_of(state, group)[position]
                    specs += [] if block.is_null else [single_spec(state, namespace, block, end)]
        return specs

    def _answer_specs(self, state: RequestState) -> list[SaveSpec]:
        blocks = self._answers.latest(state) if self._answers.is_needed else {}
        return [
            spec
            for namespace in self._tracker.namespaces
            for spec in scattered_specs(state, namespace, blocks.get(namespace.group.number, {}))
        ]

    def _submit(self, state: RequestState, specs: list[SaveSpec]) -> None:
        if not (specs and state.may_save):
            return
        self._policies.on_save(state, specs)
        if self._events:
            for spec in (spec for spec in specs if spec.positions):
                group = self._rule.groups[self._index_of[spec.group]]
                self._events.on_save_start(state.report, state.request, group, spec, state.keys)
        if self._tracker.is_ready:
            self._saves.submit(state.report, specs, is_handover=state.is_handover_source)
        else:
            self._saves.reject(state.report, specs)
