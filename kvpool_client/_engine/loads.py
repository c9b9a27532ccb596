"""The scheduler side of loads: have the ranks read, and act on their results."""

from dataclasses import dataclass, field

from kvpool_client._common.protocol.constants import RENEW_S
from kvpool_client._common.protocol.messages import drop_request
from kvpool_client._engine.context import SchedulerContext
from kvpool_client._engine.cost_model import CostModel
from kvpool_client._engine.jobs import GroupTransfer, Job, JobResult, results_by_rank
from kvpool_client._engine.save_report import SaveReport
from kvpool_client._transfer.handle import Result


@dataclass
class _Load:
    """A load that is under way."""

    report: SaveReport
    tokens: int
    prefix_block_tokens: int
    job: Job
    started_s: float
    renewed_s: float  # When its blocks' lease was last renewed, or else when it started.
    is_given_up: bool = False
    job_results: list[JobResult] = field(default_factory=list)


class Loads:
    """All the loads of one engine that are under way. No method waits."""

    def __init__(self, context: SchedulerContext, cost_model: CostModel, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._context = context
        self._cost_model = cost_model
        self._loads: dict[int, _Load] = {}  # By job id.

    def start(
        self,
        report: SaveReport,
        transfers: list[GroupTransfer],
        tokens: int,
        prefix_block_tokens: int,
    ) -> None:
        """Has the ranks load so many tokens.

        If the engine can go on from the blocks before a failed one, `prefix_block_tokens` is the
        number of tokens in a block. If it is 0, the load fails whole.
        """
        job = self._context.add_job(report.request_id, transfers, is_save=False)
        job.keeps_a_prefix = prefix_block_tokens > 0
        now_s = self._context.clock()
        report.timeline.enter("load")
        self._loads[job.id] = _Load(report, tokens, prefix_block_tokens, job, now_s, now_s)

    def poll(self) -> None:
        """Renews the leases of long loads, and gives up those that a prefill would have beaten."""
        now_s = self._context.clock()
        for job_id, load in self._loads.items():
            if load.is_given_up or now_s < load.renewed_s + RENEW_S:
                continue
            load.renewed_s = now_s
            seconds = now_s - load.started_s
            if seconds > self._timeout_s and self._cost_model.is_overdue(load.tokens, seconds):
                load.is_given_up = True
                self._context.cancelled_jobs.append(job_id)
            else:
                self._context.master.renew(load.job.renewals())

    def cancel(self, report: SaveReport) -> None:
        """Cancels the loads of this report's request. The ranks still answer them."""
        self._context.cancelled_jobs += [
            job_id for job_id, load in self._loads.items() if load.report is report
        ]

    def block_ids(self) -> set[int]:
        """The engine's blocks that loads are writing to."""
        transfers = (transfer for load in self._loads.values() for transfer in load.job.transfers)
        return {block_id for transfer in transfers for block_id in transfer.block_ids}

    def on_job_result(self, result: JobResult) -> None:
        if not (load := self._loads.get(result.job_id)):
            return
        load.job_results.append(result)
        if len(load.job_results) == self._context.rank_count:
            self._end(self._loads.pop(result.job_id))

    def _end(self, load: _Load) -> None:
        loaded_tokens, drops = load.tokens, []
        for number, transfer in enumerate(load.job.transfers):
            results = results_by_rank(load.job_results, number)
            corrupt = (results == Result.CORRUPT).any(0)
            if corrupt.any():
                drops.append(drop_request(transfer.request, transfer.reply, corrupt))
            failed = (results != Result.MOVED).any(0)
            if failed.any():
                loaded_tokens = int(failed.argmax()) * load.prefix_block_tokens
        if drops:
            self._context.master.send(drops)
        if load.report.finished:  # It was aborted, so this says nothing about the pool.
            return
        has_failed = loaded_tokens < load.tokens
        load.report.timeline.enter("queue", has_failed=has_failed, results=load.job_results)
        load.report.loaded_tokens += loaded_tokens
        self._context.counts.update(loaded_tokens=loaded_tokens, failed_loads=int(has_failed))
        seconds = max(result.seconds for result in load.job_results)
        self._cost_model.add_load(self._context.clock(), loaded_tokens, seconds, has_failed)
