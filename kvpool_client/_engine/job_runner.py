"""The worker side of saves and loads: runs each job on the data plane, and polls it."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress, filterfalse

import numpy as np
import numpy.typing as npt

from kvpool_client._common.protocol.constants import TICKET
from kvpool_client._common.protocol.identifiers import BlockHash
from kvpool_client._engine.jobs import GroupTransfer, Job, JobResult
from kvpool_client._memory.paged import Blocks, Paged
from kvpool_client._transfer.handle import Result, TransferHandle
from kvpool_client._transfer.manager import TransferManager

logger = logging.getLogger(__name__)

# A load that receives nothing for this long is given up, or for a quarter of a longer timeout.
_MIN_LOAD_STALL_S = 0.5


@dataclass
class RankJob:
    """One rank's work on a job."""

    job: Job
    # For each of the job's transfers. One that never started has the Result of all its blocks.
    handles: list[TransferHandle | Result]
    started_wall_s: float
    is_cancelled: bool = False
    # Once it has ended: for each transfer a Result for each block, and the longest one's time.
    results: list[npt.NDArray[np.uint8]] = field(default_factory=list)
    seconds: float = 0.0

    def cancel(self) -> None:
        self.is_cancelled = True
        for handle in self.handles:
            if not isinstance(handle, Result):
                handle.cancel()

    def wait(self) -> None:
        """Waits for the transfers, and collects their results."""
        for transfer, handle in zip(self.job.transfers, self.handles, strict=True):
            if isinstance(handle, Result):
                self.results.append(np.full(len(transfer.block_ids), handle, np.uint8))
            else:
                self.results.append(handle.results())
                self.seconds = max(self.seconds, handle.seconds)

    def message(self) -> JobResult:
        results = [each.tobytes() for each in self.results]
        shares = [share for handle in self.started_handles() for share in handle.shares()]
        return JobResult(self.job.id, results, self.seconds, self.started_wall_s, shares)

    def started_handles(self) -> list[TransferHandle]:
        return [handle for handle in self.handles if isinstance(handle, TransferHandle)]

    def failed_block_ids(self) -> list[int]:
        failed: list[int] = []
        for transfer, results in zip(self.job.transfers, self.results, strict=True):
            failed += compress(transfer.block_ids, (results != Result.MOVED).tolist())
        return failed

    def written_hashes(self) -> list[BlockHash]:
        """For a save: the hashes of which this rank wrote a part, and failed to write none."""
        written: dict[BlockHash, None] = {}
        failed: set[BlockHash] = set()
        rows = zip(self.job.transfers, self.handles, self.results, strict=True)
        for transfer, handle, results in rows:
            granted = np.frombuffer(transfer.reply.tickets, TICKET)["write_id"] != 0
            failed.update(compress(transfer.hashes, (granted & (results != Result.MOVED)).tolist()))
            if not isinstance(handle, Result):
                written.update(dict.fromkeys(compress(transfer.hashes, granted.tolist())))
        return list(filterfalse(failed.__contains__, written))


class JobRunner:
    """The jobs that are running on one rank. Only `stop_all` waits."""

    def __init__(
        self,
        transfers: TransferManager,
        cache_of: Callable[[int, bool], Paged | None],
        on_job_end: Callable[[RankJob], None],
        timeout_s: float,
    ) -> None:
        """`cache_of(group, is_save)` gives the parts that this rank moves, or None for none."""
        self._load_stall_s = max(min(timeout_s, _MIN_LOAD_STALL_S), timeout_s / 4)
        self._transfers = transfers
        self._cache_of = cache_of
        self._on_job_end = on_job_end
        self.running: dict[int, RankJob] = {}  # By job id.
        # While this is false, new jobs fail. A save that was added just before the engine went to
        # sleep arrives with a step during that sleep, when the cache has no memory.
        self.is_cache_mapped = True

    def start(self, job: Job) -> None:
        started_wall_s = time.time()
        handles = [self._start_transfer(transfer, job.is_save) for transfer in job.transfers]
        self.running[job.id] = RankJob(job, handles, started_wall_s)

    def cancel(self, job_id: int) -> None:
        if rank_job := self.running.get(job_id):
            rank_job.cancel()

    def poll(self) -> None:
        """Ends the jobs that are done. So a load ends only once nothing writes to its blocks."""
        for job_id, rank_job in list(self.running.items()):
            running = [h for h in rank_job.handles if not (isinstance(h, Result) or h.done)]
            if not running:
                self._end(self.running.pop(job_id))
                continue
            for handle in rank_job.started_handles():
                handle.note_progress()
            if not (rank_job.job.is_save or rank_job.is_cancelled):
                for handle in running:
                    handle.give_up_if_stalled(self._load_stall_s)

    def stop_all(self) -> None:
        """Afterwards nothing writes to the KV cache, and no put that reads it later can succeed."""
        for rank_job in self.running.values():
            rank_job.cancel()
        while self.running:
            self._end(self.running.popitem()[1])

    def _start_transfer(self, transfer: GroupTransfer, is_save: bool) -> TransferHandle | Result:
        if not self.is_cache_mapped:
            return Result.FAILED
        try:
            cache = self._cache_of(transfer.group, is_save)
            if cache is None:
                return Result.MOVED
            values = Blocks(cache, transfer.block_ids).values
            return self._transfers.start(transfer.request, transfer.reply, values)
        except Exception:
            logger.exception("kvpool could not start a transfer")
            return Result.FAILED

    def _end(self, rank_job: RankJob) -> None:
        rank_job.wait()
        self._on_job_end(rank_job)
