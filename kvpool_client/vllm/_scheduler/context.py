"""What loads and saves share: the ways to the master and to the ranks, and the counters."""

import itertools
import time
from collections import Counter
from collections.abc import Callable

from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client.vllm._metadata import ConnectorMetadata, GroupTransfer, Job


class SchedulerContext:
    def __init__(self, courier: AsyncMasterClient, rank_count: int) -> None:
        self.courier, self.rank_count = courier, rank_count
        self.clock: Callable[[], float] = time.monotonic
        self.counts: Counter[str] = Counter()
        self.step = ConnectorMetadata()  # Goes out next.
        self.step_number = 0
        self._job_ids = itertools.count(1)

    def assign(self, request_id: str, errands: list[GroupTransfer], *, is_save: bool) -> Job:
        self.step.jobs.append(job := Job(next(self._job_ids), request_id, is_save, errands))
        return job

    def take_step(self) -> ConnectorMetadata:
        step, self.step = self.step, ConnectorMetadata()
        self.step_number += 1
        return step
