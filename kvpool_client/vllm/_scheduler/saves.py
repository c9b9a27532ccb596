"""The scheduler side of a save: reserve, hand out tickets, commit when every rank has written.

A block is pinned from its offer until no rank will read it, or until its save is revoked. A
revoked save is never committed, so whatever a rank still copies for it can do no harm.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import numpy.typing as npt

from kvpool_client._common.protocol.messages import commit_request, outcomes_of, unsettled
from kvpool_client._engine.async_master_client import PendingCall
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client.vllm._metadata import GroupTransfer, JobResult, results_by_rank
from kvpool_client.vllm._namespace.tracker import GroupNamespace
from kvpool_client.vllm._scheduler.context import SchedulerContext
from kvpool_client.vllm._scheduler.reports import Report
from kvpool_client.vllm._scheduler.request_state import RequestState

logger = logging.getLogger(__name__)

Rows = npt.NDArray[np.bool_]

_LEASE_S = 60
# How long a save may keep blocks from requests that need them, or hold up a pause.
_GRACE_S = 0.25
# How often, and for how long, to ask whether another writer of a block has committed.
_RECHECK_S, _RECHECKS = 0.1, 50
_WARN_EVERY_S = 30.0


class SaveSpec:
    """Some blocks of one cache group, in prefix order."""

    def __init__(
        self,
        tracked: RequestState,
        shelf: GroupNamespace,
        span: range,
        after: list[bytes],
        hashes: list[bytes],
        blocks: list[Any],
    ) -> None:
        self.shelf, self.span = shelf, span  # The span numbers its blocks, and any null ones.
        self.group, self.hashes, self.blocks = shelf.group.number, hashes, blocks
        self.request = pb.Request(
            namespace_id=shelf.namespace.id,
            keys=tracked.keys(hashes),
            reserve=pb.Reserve(
                parent=tracked.keys(after),
                sizes=shelf.stored_bytes.to_bytes(4, "little") * len(hashes),
                lease_ms=1000 * _LEASE_S,
            ),
        )
        self.reply: pb.Reply | None = None
        self.open: Rows = np.ones(len(hashes), np.bool_)
        self.written: Rows = ~self.open


@dataclass(eq=False)
class _Save:
    report: Report
    hands_over: bool
    offers: list[SaveSpec]
    pinned: list[Any]
    since: tuple[float, int]  # The time and step at which its present wait began.
    letter: PendingCall | None = None
    job_id: int | None = None
    revoked: bool = False
    rechecks: int = 0
    answers: list[JobResult] = field(default_factory=list)


class Saves:
    def __init__(
        self,
        desk: SchedulerContext,
        block_pool: Any,
        backlog_s: float,
        on_settle: Callable[[Report], None],
    ) -> None:
        self._desk, self._pool, self._backlog_s = desk, block_pool, backlog_s
        self._on_settle = on_settle
        self._open: dict[_Save, None] = {}
        self._writing: dict[int, _Save] = {}  # By job, the oldest first.
        self.pending_blocks = 0
        self._next_warning = 0.0

    def offer(self, tracked: RequestState, offers: list[SaveSpec], refuse: bool) -> None:
        """With `refuse`, they only go into the report, as failed."""
        if not offers:
            return
        save = _Save(tracked.report, tracked.hands_over, offers, [], self._mark())
        for offer in offers:
            tracked.report.offer(offer.hashes)
            self.pending_blocks += len(offer.hashes)
        if refuse:
            return self._fail(save)
        oldest = next(iter(self._writing.values()), None)
        backlog = oldest is not None and self._has_waited(oldest, self._backlog_s)
        if not save.hands_over and (backlog or not self._desk.courier.healthy):
            if backlog:
                self._count_dropped(save)
            return self._fail(save)
        save.pinned = [block for offer in offers for block in offer.blocks]
        self._pool.touch(save.pinned)
        save.letter = self._desk.courier.send([offer.request for offer in offers])
        self._open[save] = None

    def poll(self) -> None:
        """Jobs that this assigns must go out after the step that computes their blocks."""
        for save in list(self._open):
            if save.letter:
                if save.letter.done:
                    self._read_answer(save, save.letter.replies)
            elif save.job_id:
                if self._has_waited(save, _LEASE_S):
                    self._revoke(save)
            elif self._desk.clock() >= save.since[0] + _RECHECK_S:
                save.rechecks += 1
                self._commit(save) if save.rechecks <= _RECHECKS else self._fail(save)

    def hear(self, result: JobResult) -> None:
        if not (save := self._writing.get(result.job_id)):
            return
        save.answers.append(result)
        if len(save.answers) < self._desk.rank_count:
            return
        for number, offer in enumerate(save.offers):
            offer.written = (results_by_rank(save.answers, number) == Result.MOVED).all(0)
        self._stop_writing(save)

    def make_room(self) -> bool:
        """Give up overdue saves that alone hold blocks. Returns whether any will come free."""
        holders = [save for save in self._open if any(b.ref_cnt == 1 for b in save.pinned)]
        self._drop_overdue(holders)
        return bool(holders)

    def hurry(self) -> None:
        """Give up overdue saves that hold blocks, since the engine is waiting for all to end."""
        self._drop_overdue([save for save in self._open if save.pinned])

    def revoke_all(self) -> None:
        for save in list(self._open):
            self._revoke(save)

    def unpinned(self, work: Callable[[], Any]) -> Any:
        """Run something that wants every block free, and writes to none."""
        pinned = [block for save in self._open for block in save.pinned]
        self._pool.free_blocks(reversed(pinned))
        try:
            return work()
        finally:
            self._pool.touch(pinned)

    def _read_answer(self, save: _Save, replies: Sequence[pb.Reply] | None) -> None:
        save.letter, save.since = None, self._mark()
        if replies is None:
            return self._fail(save)
        is_reserve = save.offers[0].reply is None
        granted: list[Any] = []
        for offer, reply in zip(save.offers, replies, strict=True):
            outcomes = np.zeros(len(offer.open), np.uint8)
            outcomes[offer.open] = outcomes_of(reply)
            if is_reserve:
                offer.reply = reply
                granted += compress(offer.blocks, (outcomes == pb.GRANTED).tolist())
            stored = (outcomes == pb.PRESENT) | (outcomes == pb.STORED)
            self._settle(save, offer, stored, offer.open & ~stored & ~unsettled(outcomes))
        if granted and not save.revoked:
            self._start_writing(save, granted)
        elif granted:
            self._commit(save)  # Gives the tickets back.
        else:
            self._unpin(save)
        if not any(offer.open.any() for offer in save.offers):
            self._end(save)

    def _start_writing(self, save: _Save, granted: list[Any]) -> None:
        if len(granted) < len(save.pinned):
            self._pool.touch(granted)
            self._unpin(save)
            save.pinned = granted
        errands = [
            GroupTransfer(
                o.group, o.request, reply, [block.block_id for block in o.blocks], o.hashes
            )
            for o, reply in _reserved(save)
        ]
        save.job_id = self._desk.assign(save.report.request_id, errands, is_save=True).id
        self._writing[save.job_id] = save

    def _stop_writing(self, save: _Save) -> None:
        assert save.job_id
        del self._writing[save.job_id]
        save.job_id = None
        self._unpin(save)
        self._commit(save)

    def _commit(self, save: _Save) -> None:
        commits = [commit_request(o.request, r, o.open, o.written) for o, r in _reserved(save)]
        save.letter = self._desk.courier.send(commits)

    def _drop_overdue(self, saves: list[_Save]) -> None:
        for save in saves:
            if not save.hands_over and self._has_waited(save, _GRACE_S):
                self._count_dropped(save)
                self._revoke(save)

    def _revoke(self, save: _Save) -> None:
        save.revoked = True
        self._unpin(save)
        if save.job_id:
            self._desk.step.cancelled_jobs.append(save.job_id)
            self._stop_writing(save)

    def _fail(self, save: _Save) -> None:
        for offer in save.offers:
            self._settle(save, offer, np.zeros_like(offer.open), offer.open)
        self._end(save)

    def _settle(self, save: _Save, offer: SaveSpec, stored: Rows, failed: Rows) -> None:
        dumped, lost = ([*compress(offer.hashes, rows.tolist())] for rows in (stored, failed))
        offer.open = offer.open & ~stored & ~failed
        save.report.settle(dumped, lost)
        self.pending_blocks -= len(dumped) + len(lost)
        self._desk.counts.update(dumped_blocks=len(dumped), failed_blocks=len(lost))

    def _end(self, save: _Save) -> None:
        self._unpin(save)
        self._open.pop(save, None)
        self._on_settle(save.report)

    def _unpin(self, save: _Save) -> None:
        # Tails first, which is the order in which vLLM's own cache should give them up.
        self._pool.free_blocks(reversed(save.pinned))
        save.pinned = []

    def _mark(self) -> tuple[float, int]:
        return self._desk.clock(), self._desk.step_number

    def _has_waited(self, save: _Save, seconds: float) -> bool:
        """Ranks report only with a step's output, so one long step is no sign of a slow pool."""
        since_s, since_step = save.since
        return self._desk.clock() > since_s + seconds and self._desk.step_number > since_step + 2

    def _count_dropped(self, save: _Save) -> None:
        self._desk.counts["dropped_blocks"] += sum(int(offer.open.sum()) for offer in save.offers)
        if self._desk.clock() >= self._next_warning:
            self._next_warning = self._desk.clock() + _WARN_EVERY_S
            logger.warning("kvpool is dropping saves, since the pool takes them too slowly")


def _reserved(save: _Save) -> Iterator[tuple[SaveSpec, pb.Reply]]:
    return ((offer, offer.reply) for offer in save.offers if offer.reply is not None)
