"""The scheduler side of a load: look up, offer the hit, hand out tickets, hear the results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvpool_client._common.protocol.messages import drop_request, take_rows
from kvpool_client._engine.cost_model import CostModel
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._vllm_compat import versions
from kvpool_client.vllm._cache_groups import longest_hit
from kvpool_client.vllm._metadata import GroupTransfer, Job, JobResult, results_by_rank
from kvpool_client.vllm._namespace.tracker import GroupNamespace
from kvpool_client.vllm._scheduler.admission import admission
from kvpool_client.vllm._scheduler.context import SchedulerContext
from kvpool_client.vllm._scheduler.request_state import RequestState

# Within the master's lease of 2 s.
_FRESH_S = 1.5
# An engine that is busy in Python starves the courier of the GIL. Stepping aside for this long,
# once, keeps a lookup from costing its request a second step.
_YIELD_S = 0.002


@dataclass
class _Load:
    tracked: RequestState
    tokens: int
    job: Job
    answers: list[JobResult] = field(default_factory=list)


class Loads:
    def __init__(
        self, desk: SchedulerContext, lookup_timeout_s: float, drop_last_block: bool
    ) -> None:
        self._desk, self._timeout_s, self._drop_last_block = desk, lookup_timeout_s, drop_last_block
        self.shelves: Sequence[GroupNamespace] = ()
        self.rates = CostModel()
        self._open: dict[int, _Load] = {}
        self._yielded_in_step = 0

    def look_up(self, tracked: RequestState, reports: Sequence[pb.DumpReport] = ()) -> None:
        """Ask the master, unless a fresh answer is here or on its way."""
        now, lookup = self._desk.clock(), tracked.lookup
        if tracked.awaits_own_saves(now):
            return
        if lookup and lookup.done:
            tracked.answer = lookup
        if lookup and (not lookup.done or now < tracked.asked_at + _FRESH_S):
            return
        request, requests = tracked.request, []
        tokens = min(tracked.usable_tokens, versions.loadable_tokens(request))
        for shelf in self.shelves:
            hashes = shelf.group.hashes(request, range(tokens // shelf.group.block_tokens))
            keys = tracked.keys(hashes)
            requests.append(
                pb.Request(namespace_id=shelf.namespace.id, keys=keys, locate=pb.Empty())
            )
        tracked.lookup, tracked.asked_at = self._desk.courier.send(requests, reports), now
        tracked.asked_in_step = self._desk.step_number

    def match(self, tracked: RequestState, held_tokens: int) -> int | None:
        """How many tokens to load after those held; None to be asked again."""
        tracked.held_tokens, tracked.verdict = held_tokens, None
        limit = min(tracked.usable_tokens, versions.loadable_tokens(tracked.request))
        groups = [shelf.group for shelf in self.shelves]
        if tracked.has_tried_load or limit - held_tokens < max(g.block_tokens for g in groups):
            return 0
        self._yield_to_courier(tracked)
        self.look_up(tracked)
        now, answer = self._desk.clock(), tracked.answer
        may_wait = now < tracked.asked_at + self._timeout_s or tracked.awaits_own_saves(now)
        if not answer and self._desk.courier.healthy and may_wait:
            return None
        if not answer or answer.replies is None:
            tracked.verdict = "failed_lookups"
            return 0
        outcomes = [reply.outcomes for reply in answer.replies]
        hit = longest_hit(groups, outcomes, range(held_tokens, limit), self._drop_last_block)
        if not tracked.takes_over and self.rates.load_is_slower(now, hit - held_tokens):
            tracked.verdict = "skipped_loads"
            return 0
        return hit - held_tokens

    def start(self, tracked: RequestState, blocks: Sequence[Sequence[Any]], tokens: int) -> None:
        answer, errands = tracked.answer, []
        assert answer and answer.replies
        for shelf, request, reply in zip(
            self.shelves, answer.requests, answer.replies, strict=True
        ):
            needed = shelf.group.needed(tracked.held_tokens, tracked.held_tokens + tokens)
            rows = slice(needed.start, needed.stop)
            block_ids = [block.block_id for block in blocks[shelf.group.number][rows]]
            errands.append(
                GroupTransfer(shelf.group.number, *take_rows(request, reply, rows), block_ids)
            )
        job = self._desk.assign(tracked.request.request_id, errands, is_save=False)
        job.keeps_a_prefix = [shelf.group.kind for shelf in self.shelves] == ["full"]
        self._open[job.id] = _Load(tracked, tokens, job)
        tracked.has_tried_load = True

    def tell_master(self, tracked: RequestState, tokens: int) -> None:
        """Call once, when the request is admitted with so many tokens to load."""
        self._desk.courier.send([admission(tracked, self.shelves, tokens, self._drop_last_block)])

    def cancel(self, tracked: RequestState) -> None:
        self._desk.step.cancelled_jobs += [
            job_id for job_id, load in self._open.items() if load.tracked is tracked
        ]

    def block_ids(self) -> set[int]:
        errands = (errand for load in self._open.values() for errand in load.job.errands)
        return {block_id for errand in errands for block_id in errand.block_ids}

    def hear(self, result: JobResult) -> None:
        if not (load := self._open.get(result.job_id)):
            return
        load.answers.append(result)
        if len(load.answers) == self._desk.rank_count:
            self._end(self._open.pop(result.job_id))

    def _yield_to_courier(self, tracked: RequestState) -> None:
        desk, lookup = self._desk, tracked.lookup
        is_late = lookup and not tracked.answer and desk.step_number == tracked.asked_in_step + 1
        if lookup and is_late and desk.courier.healthy and self._yielded_in_step < desk.step_number:
            self._yielded_in_step = desk.step_number
            desk.courier.wait_for(lookup, _YIELD_S)

    def _end(self, load: _Load) -> None:
        loaded_tokens, drops = load.tokens, []
        for number, errand in enumerate(load.job.errands):
            by_rank = results_by_rank(load.answers, number)
            if (corrupt := (by_rank == Result.CORRUPT).any(0)).any():
                drops.append(drop_request(errand.request, errand.reply, corrupt))
            if (failed := (by_rank != Result.MOVED).any(0)).any():
                kept = int(failed.argmax()) if load.job.keeps_a_prefix else 0
                loaded_tokens = kept * self.shelves[number].group.block_tokens
        if drops:
            self._desk.courier.send(drops)
        if load.tracked.report.finished:
            return
        load.tracked.report.loaded_tokens += loaded_tokens
        self._desk.counts["loaded_tokens"] += loaded_tokens
        is_short, seconds = loaded_tokens < load.tokens, max(a.seconds for a in load.answers)
        self._desk.counts["failed_loads"] += is_short
        self.rates.add_load(self._desk.clock(), loaded_tokens, seconds, is_short)
