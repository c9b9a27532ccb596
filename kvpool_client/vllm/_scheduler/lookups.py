"""The first half of a load: ask the master for a request's blocks, and find the longest hit."""

from collections.abc import Sequence

from kvpool_client._common.protocol.messages import take_rows
from kvpool_client._engine.context import SchedulerContext
from kvpool_client._engine.cost_model import CostModel
from kvpool_client._engine.jobs import GroupTransfer
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat.interfaces import KVCacheBlocks
from kvpool_client.vllm._cache_groups import longest_hit
from kvpool_client.vllm._namespace.tracker import NamespaceTracker
from kvpool_client.vllm._scheduler.admission import admit_request
from kvpool_client.vllm._scheduler.request_state import RequestState

# A lookup is sent again at this age, which is before its blocks' lease of 2 s ends.
_REFRESH_S = 1.5
# An engine that is busy in Python keeps the GIL from the thread that calls the master. Waiting this
# long, once in a step, keeps a lookup from costing its request a second step.
_YIELD_S = 0.002


class Lookups:
    """Locates the blocks of waiting requests, and decides how many tokens each one loads."""

    def __init__(
        self,
        context: SchedulerContext,
        tracker: NamespaceTracker,
        cost_model: CostModel,
        timeout_s: float,
        drop_last_block: bool,
    ) -> None:
        self._context = context
        self._tracker = tracker
        self._cost_model = cost_model
        self._timeout_s = timeout_s
        self._drop_last_block = drop_last_block
        self._yielded_in_step = 0

    def refresh(self, state: RequestState, reports: Sequence[pb.DumpReport] = ()) -> None:
        """Sends a lookup, unless a recent one is done or under way. `reports` go with it."""
        now_s = self._context.clock()
        if state.awaits_own_saves(now_s):
            return
        if state.lookup:
            if not state.lookup.done():
                return
            state.finished_lookup = state.lookup
            if now_s < state.lookup_sent_at_s + _REFRESH_S:
                return
        tokens, requests = state.loadable_tokens(), []
        for namespace in self._tracker.namespaces:
            group = namespace.group
            keys = state.keys(group.hashes(state.request, range(tokens // group.block_tokens)))
            requests.append(pb.Request(namespace_id=namespace.id, keys=keys, locate=pb.Empty()))
        state.lookup = self._context.master.send(requests, reports)
        state.lookup_sent_at_s = now_s
        state.lookup_sent_in_step = self._context.step_number

    def match(self, state: RequestState, local_tokens: int) -> int | None:
        """How many tokens to load after those in the engine's own cache. None means ask again."""
        state.local_tokens = local_tokens
        state.miss_reason = None
        groups, limit = self._tracker.groups, state.loadable_tokens()
        if state.has_tried_load or limit - local_tokens < max(g.block_tokens for g in groups):
            return 0
        self._yield_gil(state)
        self.refresh(state)

        now_s, lookup = self._context.clock(), state.finished_lookup
        may_wait = now_s < state.lookup_sent_at_s + self._timeout_s or state.awaits_own_saves(now_s)
        if not lookup and self._context.master.is_healthy and may_wait:
            return None
        replies = lookup.result() if lookup else None
        if replies is None:
            state.miss_reason = "failed_lookups"
            return 0
        outcomes = [reply.outcomes for reply in replies]
        hit = longest_hit(groups, outcomes, range(local_tokens, limit), self._drop_last_block)
        tokens = hit - local_tokens
        if not state.is_handover_target and self._cost_model.load_is_slower(now_s, tokens):
            state.miss_reason = "skipped_loads"
            return 0
        return tokens

    def transfers_for(
        self, state: RequestState, allocated: KVCacheBlocks, tokens: int
    ) -> list[GroupTransfer]:
        """Pairs the tickets of a hit of so many tokens with the blocks that vLLM allocated."""
        lookup = state.finished_lookup
        replies = lookup.result() if lookup else None
        assert lookup and replies
        transfers = []
        for group, request, reply in zip(
            self._tracker.groups, lookup.requests, replies, strict=True
        ):
            needed = group.needed_blocks(state.local_tokens, state.local_tokens + tokens)
            rows = slice(needed.start, needed.stop)
            block_ids = [block.block_id for block in allocated.blocks[group.number][rows]]
            transfers.append(
                GroupTransfer(group.number, *take_rows(request, reply, rows), block_ids)
            )
        return transfers

    def report_admission(self, state: RequestState, tokens: int) -> None:
        """Call it once, when vLLM admits the request with so many tokens to load."""
        request = admit_request(state, self._tracker.namespaces, tokens, self._drop_last_block)
        self._context.master.send([request])

    def _yield_gil(self, state: RequestState) -> None:
        step = self._context.step_number
        is_late = not state.finished_lookup and step == state.lookup_sent_in_step + 1
        may_yield = self._yielded_in_step < step and self._context.master.is_healthy
        if state.lookup and is_late and may_yield:
            self._yielded_in_step = step
            state.lookup.wait(_YIELD_S)
