"""The messages with which the scheduler side has every rank move blocks, and learns the results."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from kvpool_client._common.protocol.identifiers import BlockHash
from kvpool_client._common.protocol.messages import renewal_of
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import SegmentShare


@dataclass
class GroupTransfer:
    """The blocks of one cache group that a job moves, with the master's tickets for them."""

    group: int
    request: pb.Request  # The reserve or the locate.
    reply: pb.Reply
    block_ids: list[int]  # In the engine's cache.
    hashes: list[BlockHash] = field(default_factory=list)  # Only for a save.


@dataclass
class Job:
    """A load or a save. Every rank answers it with one JobResult, even if it is cancelled."""

    id: int
    request_id: str
    is_save: bool
    transfers: list[GroupTransfer]
    # Whether the engine can go on from the blocks before a failed one. If not, a load fails whole.
    keeps_a_prefix: bool = False

    def renewals(self) -> list[pb.Renewal]:
        return [renewal_of(transfer.request, transfer.reply) for transfer in self.transfers]


@dataclass
class JobResult:
    """How a job ended on one rank."""

    job_id: int
    results: list[bytes]  # For each of the job's transfers, a Result for each block.
    seconds: float
    started_wall_s: float = 0.0  # Since 1970, by the rank's clock.
    shares: list[SegmentShare] = field(default_factory=list)


def results_by_rank(job_results: Sequence[JobResult], transfer: int) -> npt.NDArray[np.uint8]:
    """A row for each rank, with a Result for each block of the job's transfer of this number."""
    return np.array([np.frombuffer(each.results[transfer], np.uint8) for each in job_results])
