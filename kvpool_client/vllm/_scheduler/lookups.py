"""The first half of a load: ask the master for a request's blocks, and find the longest hit."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from kvpool_client._common.protocol.messages import take_rows
from kvpool_client._engine.context import SchedulerContext
from kvpool_client._engine.cost_model import CostModel
from kvpool_client._engine.jobs import GroupTransfer
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat.interfaces import KVCacheBlocks
from kvpool_client.vllm._namespace.tracker import NamespaceTracker
from kvpool_client.vllm._scheduler.admission import admit_request
from kvpool_client.vllm._scheduler.checkpoints import Checkpoints
from kvpool_client.vllm._scheduler.hit_rule import HitRule
from kvpool_client.vllm._scheduler.request_state import RequestState

T = TypeVar("T")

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
        rule: HitRule,
        checkpoints: Checkpoints,
    ) -> None:
        self._context = context
        self._tracker = tracker
        self._cost_model = cost_model
        self._timeout_s = timeout_s
        self._rule = rule
        self._checkpoints = checkpoints
        self._shortest_hit = rule.hash_tokens if rule.allows_tails else rule.alignment
        self._yielded_in_step = 0

    def refresh(self, state: RequestState, reports: Sequence[pb.DumpReport] = ()) -> None:
        """Sends a lookup, unless a recent one is done or under way. `reports` go with it."""
        now_s = self._context.clock()
        if state.awaits_own_saves(now_s):
            return
        if state.lookup:
            if not state.lookup.done():
                return
            self.time_first_lookup(state)
            state.finished_lookup = state.lookup
            if now_s < state.lookup_sent_at_s + _REFRESH_S:
                return
        state.lookup = self._context.master.send(self._locates(state), reports)
        state.lookup_sent_at_s = now_s
        state.lookup_sent_in_step = self._context.step_number

    def match(self, state: RequestState, local_tokens: int) -> int | None:
        """How many tokens to load after those in the engine's own cache. None means ask again."""
        state.local_tokens = local_tokens
        state.found_tokens = 0
        state.miss_reason = None
        if not self._checkpoints.is_dense:
            # vLLM caches the window before the prompt's end, and the one before its own junction.
            prompt_end = state.request.num_prompt_tokens
            junction = state.request.shared_prefix_boundary
            state.last_window_end = min(junction or prompt_end, prompt_end)
        bounds = state.hit_bounds()
        if state.has_tried_load or bounds.max_tokens - local_tokens < self._shortest_hit:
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
        outcomes, tails = map(_outcomes, self._split(replies))
        hit = self._rule.longest_hit(outcomes, tails, bounds)
        tokens = state.found_tokens = hit.tokens - local_tokens
        # A load leaves blocks of such a group unwritten, which vLLM would cache for a junction.
        leaves_gaps = tokens and any(group.reads_only_last_window for group in self._rule.groups)
        if hit.junction > hit.tokens and not leaves_gaps:
            self._checkpoints.on_junction(state, hit.junction)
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
        block_rows, tail_rows = self._split([*zip(lookup.requests, replies, strict=True)])
        bounds, hit = state.hit_bounds(), state.local_tokens + tokens
        transfers = []
        for group in self._rule.groups:
            table = allocated.blocks[group.number]
            if needed := self._rule.blocks_to_load(group, bounds, hit):
                rows = slice(needed.start, needed.stop)
                messages = take_rows(*block_rows[group.number], rows)
                block_ids = [block.block_id for block in table[rows]]
                transfers.append(GroupTransfer(group.number, *messages, block_ids))
            if hit % group.block_tokens:
                end = self._rule.tail_end(group, hit) // group.hash_tokens
                messages = take_rows(*tail_rows[group.number], slice(end - 1, end))
                block_ids = [table[hit // group.block_tokens].block_id]
                transfers.append(GroupTransfer(group.number, *messages, block_ids))
        return transfers

    def time_first_lookup(self, state: RequestState) -> None:
        """Adds the present lookup to the timeline, unless it only refreshes an earlier one."""
        lookup, timeline = state.lookup, state.report.timeline
        if not lookup or state.finished_lookup:
            return
        if lookup.done():
            has_failed = lookup.result() is None
            timeline.add("lookup", lookup.made_at_s, lookup.done_at_s, has_failed=has_failed)
        elif state.miss_reason == "failed_lookups":
            timeline.add("lookup", lookup.made_at_s, timeline.clock(), has_failed=True)

    def report_admission(self, state: RequestState, tokens: int) -> None:
        """Call it once, when vLLM admits the request with so many tokens to load."""
        request = admit_request(state, self._tracker.namespaces, tokens, self._rule)
        self._context.master.send([request], is_urgent=False)

    def _locates(self, state: RequestState) -> list[pb.Request]:
        """A locate of each group's whole blocks, then one of every hash for each with tails."""
        tokens = state.loadable_tokens()
        if tokens:
            tokens = min(tokens + self._rule.margin_tokens, state.usable_tokens)
        of_blocks, of_tails = [], []
        for namespace in self._tracker.namespaces:
            group = namespace.group
            keys = state.keys(group.hashes(state.request, range(tokens // group.block_tokens)))
            of_blocks.append(pb.Request(namespace_id=namespace.id, keys=keys, locate=pb.Empty()))
            if group in self._rule.groups_with_tails:
                keys = state.keys(state.request.block_hashes[: tokens // group.hash_tokens])
                of_tails.append(pb.Request(namespace_id=namespace.id, keys=keys, locate=pb.Empty()))
        return of_blocks + of_tails

    def _split(self, items: Sequence[T]) -> tuple[dict[int, T], dict[int, T]]:
        """Takes an item for each locate. Returns those of blocks and of tails, by cache group."""
        groups, tails = self._rule.groups, self._rule.groups_with_tails
        return (
            {group.number: items[index] for index, group in enumerate(groups)},
            {group.number: items[index] for index, group in enumerate(tails, len(groups))},
        )

    def _yield_gil(self, state: RequestState) -> None:
        step = self._context.step_number
        is_late = not state.finished_lookup and step == state.lookup_sent_in_step + 1
        may_yield = self._yielded_in_step < step and self._context.master.is_healthy
        if state.lookup and is_late and may_yield:
            self._yielded_in_step = step
            state.lookup.wait(_YIELD_S)


def _outcomes(replies: Mapping[int, pb.Reply]) -> dict[int, bytes]:
    return {number: reply.outcomes for number, reply in replies.items()}
