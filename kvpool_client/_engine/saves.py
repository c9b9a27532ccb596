"""The scheduler side of saves: reserve, have the ranks write, and commit once they all have.

A block is pinned from when its save is submitted until no rank will read it, or until the save is
revoked. A revoked save is never committed, so whatever a rank still copies for it does no harm.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import compress
from typing import TypeVar

import numpy as np

from kvpool_client._common.protocol.constants import MAX_TIMEOUT_S
from kvpool_client._common.protocol.identifiers import BlockHash, NamespaceId, PackedKeys
from kvpool_client._common.protocol.messages import marking
from kvpool_client._common.protocol.reservation import Reservation
from kvpool_client._common.system.backoff import Backoff
from kvpool_client._engine.async_master_client import PendingCall
from kvpool_client._engine.block_pool import BlockPool, CacheBlock
from kvpool_client._engine.context import SchedulerContext
from kvpool_client._engine.jobs import GroupTransfer, Job, JobResult, results_by_rank
from kvpool_client._engine.save_report import SaveReport
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RESERVATION_TIMEOUT_S = 60  # It is renewed at a third of that, while the ranks are writing.
# How often, and how many times, to ask whether another writer of a block has committed.
_RECHECK_S = 0.1
_MAX_RECHECKS = 50
_WARN_EVERY_S = 30.0
_OLD_MASTER = "nothing was saved, since the master is too old for a policy"
_GRANTED = marking(pb.GRANTED)
_IN_POOL = marking(pb.PRESENT, pb.STORED)


@dataclass
class SaveSpec:
    """The blocks of one cache group to save, in prefix order."""

    group: int
    namespace_id: NamespaceId
    stored_bytes: int  # Of each block, with its checksums.
    positions: range  # In the request, in blocks. It is empty for a partial tail.
    blocks: Sequence[CacheBlock]
    hashes: list[BlockHash]
    keys: PackedKeys
    parent: PackedKeys


class _State(Enum):
    """What a save is waiting for."""

    RESERVING = auto()  # The reply to its reserve.
    WRITING = auto()  # Every rank's result for its job.
    COMMITTING = auto()  # The reply to its commit.
    AWAITING_OTHER_WRITER = auto()  # The time to ask again about its BUSY keys.


class _GroupSave:
    """One cache group's share of a save."""

    def __init__(self, spec: SaveSpec, policy: pb.Policy | None) -> None:
        self.spec = spec
        sizes = spec.stored_bytes.to_bytes(4, "little") * len(spec.hashes)
        self.reservation = Reservation(
            spec.namespace_id, spec.keys, sizes, _RESERVATION_TIMEOUT_S, spec.parent, policy
        )
        self.written_rows: bytes | None = None  # 1 for each block that every rank has written.


@dataclass(eq=False)
class _Save:
    """A save that is under way."""

    report: SaveReport
    is_handover: bool
    groups: list[_GroupSave]
    pinned: list[CacheBlock]
    call: PendingCall  # The latest to the master.
    since_s: float  # When it was submitted, or the master last answered it.
    since_step: int
    submitted_s: float  # By its timeline's clock.
    state: _State = _State.RESERVING
    job: Job | None = None  # Once it has tickets.
    renewals: int = 0
    job_results: list[JobResult] = field(default_factory=list)
    is_revoked: bool = False
    rechecks: int = 0


class Saves:
    """All the saves of one engine that are under way. No method waits."""

    def __init__(
        self,
        context: SchedulerContext,
        block_pool: BlockPool,
        on_save_end: Callable[[SaveReport], None],
        *,
        backlog_s: float,
        grace_s: float,
    ) -> None:
        """New saves are dropped while the ranks have been writing one for `backlog_s`.

        A save may keep blocks from requests that need them for `grace_s`.
        """
        self._context = context
        self._block_pool = block_pool
        self._on_save_end = on_save_end
        self._backlog_s = backlog_s
        self._grace_s = grace_s
        self._saves: dict[_Save, None] = {}  # An ordered set.
        self._writing: dict[int, _Save] = {}  # By job id, the oldest first.
        self._warning_backoff = Backoff(_WARN_EVERY_S)
        self.pending_blocks = 0

    def submit(self, report: SaveReport, specs: list[SaveSpec], *, is_handover: bool) -> None:
        """Starts a save, unless the pool is slow or down. A hand-over's save is always tried."""
        if not is_handover:
            if self._has_backlog():
                self._count_dropped(sum(len(spec.hashes) for spec in specs))
                return self.reject(report, specs)
            if not self._context.master.is_healthy:
                return self.reject(report, specs)
        self._add_pending(report, specs)
        pinned = [block for spec in specs for block in spec.blocks]
        self._block_pool.touch(pinned)
        groups = [_GroupSave(spec, report.policy) for spec in specs]
        report.namespace_ids.update((spec.namespace_id, None) for spec in specs)
        call = self._context.master.send([group.reservation.request for group in groups])
        now_s, step = self._context.clock(), self._context.step_number
        save = _Save(
            report, is_handover, groups, pinned, call, now_s, step, report.timeline.clock()
        )
        self._saves[save] = None

    def reject(self, report: SaveReport, specs: list[SaveSpec]) -> None:
        """Reports these blocks as failed, without trying to save them."""
        self._add_pending(report, specs)
        self._end_pending(report, [], [h for spec in specs for h in spec.hashes])
        report.time_save(report.timeline.clock())
        self._on_save_end(report)

    def poll(self) -> None:
        """Moves each save on. Jobs that this adds must follow the step that computes their KV."""
        for save in list(self._saves):
            if save.state is _State.WRITING:
                if self._has_waited(save, (1 + save.renewals) * _RESERVATION_TIMEOUT_S / 3):
                    self._renew(save)
            elif save.state is _State.AWAITING_OTHER_WRITER:
                if self._context.clock() >= save.since_s + _RECHECK_S:
                    self._recheck(save)
            elif save.call.done():
                self._on_replies(save, save.call.result())

    def on_job_result(self, result: JobResult) -> None:
        if not (save := self._writing.get(result.job_id)):
            return
        save.job_results.append(result)
        if len(save.job_results) < self._context.rank_count:
            return
        for number, group in enumerate(save.groups):
            moved = results_by_rank(save.job_results, number) == Result.MOVED
            group.written_rows = moved.all(0).tobytes()
        self._stop_writing(save)

    def make_room(self) -> bool:
        """Revokes overdue saves that alone hold blocks. Returns whether any will come free."""
        holders = [save for save in self._saves if any(b.ref_cnt == 1 for b in save.pinned)]
        self._revoke_overdue(holders)
        return bool(holders)

    def revoke_overdue(self) -> None:
        """Revokes every overdue save that has blocks pinned."""
        self._revoke_overdue([save for save in self._saves if save.pinned])

    def revoke_all(self) -> None:
        for save in list(self._saves):
            self._revoke(save)

    def run_unpinned(self, work: Callable[[], T]) -> T:
        """Runs something that needs every block to be free, and that writes to none."""
        pinned = [block for save in self._saves for block in save.pinned]
        self._block_pool.free_blocks(reversed(pinned))
        try:
            return work()
        finally:
            self._block_pool.touch(pinned)

    # Changes of state.

    def _on_replies(self, save: _Save, replies: Sequence[pb.Reply] | None) -> None:
        save.since_s, save.since_step = self._context.clock(), self._context.step_number
        if replies is None:
            return self._fail(save)
        granted: list[CacheBlock] = []
        for group, reply in zip(save.groups, replies, strict=True):
            reservation = group.reservation
            was_open = reservation.open_rows
            if save.state is _State.RESERVING:
                reservation.on_reserve_reply(reply)
                granted += compress(group.spec.blocks, reply.outcomes.translate(_GRANTED))
                save.report.unretained_blocks += reservation.unretained_count()
                if not reservation.may_write:
                    save.is_revoked = True
                    save.report.policy_error = _OLD_MASTER
            else:
                reservation.on_commit_reply(reply)
            self._report_final_outcomes(save.report, group, was_open)

        if granted and save.is_revoked:
            self._unpin(save)
            self._commit(save)  # Nothing was written, so this gives the tickets back.
        elif granted:
            self._start_writing(save, granted)
        elif any(group.reservation.is_open for group in save.groups):
            self._unpin(save)
            save.state = _State.AWAITING_OTHER_WRITER
        else:
            self._end(save)

    def _start_writing(self, save: _Save, granted: list[CacheBlock]) -> None:
        if len(granted) < len(save.pinned):  # No rank will read the others.
            self._block_pool.touch(granted)
            self._unpin(save)
            save.pinned = granted
        transfers = [
            GroupTransfer(
                group.spec.group,
                group.reservation.request,
                group.reservation.reply,
                [block.block_id for block in group.spec.blocks],
                group.spec.hashes,
            )
            for group in save.groups
        ]
        save.job = self._context.add_job(save.report.request_id, transfers, is_save=True)
        save.state = _State.WRITING
        self._writing[save.job.id] = save

    def _renew(self, save: _Save) -> None:
        """A rank fails a transfer that stalls, so one that is still running is making progress."""
        assert save.job
        if self._has_waited(save, MAX_TIMEOUT_S):
            return self._revoke(save)
        save.renewals += 1
        self._context.master.renew(save.job.renewals())

    def _stop_writing(self, save: _Save) -> None:
        assert save.job
        del self._writing[save.job.id]
        self._unpin(save)
        self._commit(save)

    def _commit(self, save: _Save) -> None:
        commits = [group.reservation.commit_request(group.written_rows) for group in save.groups]
        save.call = self._context.master.send(commits, is_urgent=save.is_handover)
        save.state = _State.COMMITTING

    def _recheck(self, save: _Save) -> None:
        save.rechecks += 1
        if save.rechecks <= _MAX_RECHECKS:
            self._commit(save)
        else:
            self._fail(save)

    def _revoke_overdue(self, saves: list[_Save]) -> None:
        for save in saves:
            if not save.is_handover and self._has_waited(save, self._grace_s):
                self._count_dropped(sum(g.reservation.open_rows.count(1) for g in save.groups))
                self._revoke(save)

    def _revoke(self, save: _Save) -> None:
        save.is_revoked = True
        self._unpin(save)
        if save.job and save.state is _State.WRITING:
            self._context.cancelled_jobs.append(save.job.id)
            self._stop_writing(save)

    def _fail(self, save: _Save) -> None:
        for group in save.groups:
            failed = list(compress(group.spec.hashes, group.reservation.open_rows))
            self._end_pending(save.report, [], failed)
        self._end(save)

    def _end(self, save: _Save) -> None:
        self._unpin(save)
        del self._saves[save]
        save.report.time_save(save.submitted_s, save.job_results)
        self._on_save_end(save.report)

    def _unpin(self, save: _Save) -> None:
        # Tails first, which is the order in which the engine's own cache should evict them.
        self._block_pool.free_blocks(reversed(save.pinned))
        save.pinned = []

    # Time limits and counts.

    def _has_backlog(self) -> bool:
        oldest = next(iter(self._writing.values()), None)
        return oldest is not None and self._has_waited(oldest, self._backlog_s)

    def _has_waited(self, save: _Save, seconds: float) -> bool:
        """Ranks report only with a step's output, so one long step is no sign of a slow pool."""
        context = self._context
        return (
            context.clock() > save.since_s + seconds and context.step_number > save.since_step + 2
        )

    def _report_final_outcomes(
        self, report: SaveReport, group: _GroupSave, was_open: bytes
    ) -> None:
        reservation, hashes = group.reservation, group.spec.hashes
        ended = np.frombuffer(was_open, np.bool_) & ~np.frombuffer(reservation.open_rows, np.bool_)
        in_pool = np.frombuffer(reservation.outcomes.translate(_IN_POOL), np.bool_)
        stored = list(compress(hashes, (ended & in_pool).tobytes()))
        failed = list(compress(hashes, (ended & ~in_pool).tobytes()))
        self._end_pending(report, stored, failed)

    def _add_pending(self, report: SaveReport, specs: list[SaveSpec]) -> None:
        for spec in specs:
            report.add_pending(spec.hashes)
            self.pending_blocks += len(spec.hashes)

    def _end_pending(
        self, report: SaveReport, stored: list[BlockHash], failed: list[BlockHash]
    ) -> None:
        report.end_pending(stored, failed)
        self.pending_blocks -= len(stored) + len(failed)
        self._context.counts.update(dumped_blocks=len(stored), failed_blocks=len(failed))

    def _count_dropped(self, block_count: int) -> None:
        self._context.counts["dropped_blocks"] += block_count
        now_s = self._context.clock()
        if not self._warning_backoff.is_active(now_s):
            self._warning_backoff.start(now_s)
            logger.warning("kvpool is dropping saves, since the pool takes them too slowly")
