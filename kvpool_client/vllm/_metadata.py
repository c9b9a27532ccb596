"""The connector's metadata, which vLLM carries between the scheduler side and the ranks."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvpool_client._engine.block_format import BlockFormat
from kvpool_client._engine.jobs import Job, JobResult
from kvpool_client._engine.rank_info import RankInfo
from kvpool_client._proto import kvpool_pb2 as pb


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    """What the scheduler side sends to every rank with one step."""

    jobs: list[Job] = field(default_factory=list)
    cancelled_jobs: list[int] = field(default_factory=list)
    formats: dict[int, BlockFormat] | None = None  # By cache group. Sent once, before any job.
    probe: bool = False  # Asks for the rank's RankInfo.
    reread_weights: bool = False  # Asks it to take the weights' fingerprint again first.


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    """What the ranks send back with one step's output."""

    results: list[JobResult] = field(default_factory=list)
    rank_infos: list[RankInfo] = field(default_factory=list)
    troubles: dict[int, pb.SegmentTroubles | None] = field(default_factory=dict)  # By rank.
    has_lost_cache: bool = False  # Some rank's KV cache was unmapped since its last step.

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(
            self.results + other.results,
            self.rank_infos + other.rank_infos,
            self.troubles | other.troubles,
            self.has_lost_cache or other.has_lost_cache,
        )
