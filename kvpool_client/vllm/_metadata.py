"""What the scheduler side and the ranks tell each other, inside vLLM's own step and output."""

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvpool_client._engine.block_format import BlockFormat, LayerShare
from kvpool_client._engine.fingerprint import LiveWeights
from kvpool_client._proto import kvpool_pb2 as pb


@dataclass
class GroupTransfer:
    """Blocks of one cache group, with the master's tickets for them."""

    group: int
    request: pb.Request
    reply: pb.Reply
    block_ids: list[int]
    hashes: list[bytes] = field(default_factory=list)  # vLLM's own, for a save.


@dataclass
class Job:
    """A load or a save. Every rank answers it with one JobResult, even if it is cancelled."""

    id: int
    request_id: str
    is_save: bool
    errands: list[GroupTransfer]
    # Whether vLLM can go on from the blocks before a failed one. Otherwise a load fails whole.
    keeps_a_prefix: bool = False


@dataclass
class JobResult:
    job_id: int
    results: list[bytes]  # For each errand, a Result for each block.
    seconds: float


def results_by_rank(answers: list[JobResult], errand: int) -> npt.NDArray[np.uint8]:
    """A row for each rank, with a Result for each block of one errand."""
    return np.array([np.frombuffer(answer.results[errand], np.uint8) for answer in answers])


@dataclass
class RankInfo:
    """A rank's answer to a probe."""

    rank: int
    layers: dict[int, list[LayerShare]]  # By cache group.
    fields: dict[str, str]  # Of the namespace.
    checkpoint: str | None
    initial_weights: LiveWeights | None
    weights: LiveWeights | None
    problem: str | None  # Why this rank's KV cannot be cached.


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    jobs: list[Job] = field(default_factory=list)
    cancelled_jobs: list[int] = field(default_factory=list)
    formats: list[BlockFormat] | None = None  # By cache group; sent before the first job.
    probe: bool = False
    reread_weights: bool = False


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    results: list[JobResult] = field(default_factory=list)
    descriptions: list[RankInfo] = field(default_factory=list)

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(self.results + other.results, self.descriptions + other.descriptions)
