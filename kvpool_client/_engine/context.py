"""The state that the loads and the saves of one engine share."""

import itertools
import time
from collections import Counter
from collections.abc import Callable

from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._engine.jobs import GroupTransfer, Job
from kvpool_client._transfer.troubles import RankTroubles


class SchedulerContext:
    """The master's client, the jobs that go to the ranks next, the clock and the counters."""

    def __init__(self, master: AsyncMasterClient, rank_count: int) -> None:
        self.master = master
        self.rank_count = rank_count
        self.clock: Callable[[], float] = time.monotonic
        self.counts: Counter[str] = Counter()  # What each metric has grown by since it was read.
        self.step_number = 0
        self.new_jobs: list[Job] = []
        self.cancelled_jobs: list[int] = []
        self.troubles = RankTroubles()
        self._job_ids = itertools.count(1)

    def add_job(self, request_id: str, transfers: list[GroupTransfer], *, is_save: bool) -> Job:
        job = Job(next(self._job_ids), request_id, is_save, transfers)
        self.new_jobs.append(job)
        return job

    def pass_on_troubles(self) -> None:
        """Has the next calls to the master avoid the segments with which the ranks have trouble."""
        self.master.set_troubles(self.troubles.merged(self.clock()))

    def end_step(self) -> tuple[list[Job], list[int]]:
        """Returns the jobs to start and the ids of those to cancel, for this step's metadata."""
        taken = self.new_jobs, self.cancelled_jobs
        self.new_jobs, self.cancelled_jobs = [], []
        self.step_number += 1
        return taken
