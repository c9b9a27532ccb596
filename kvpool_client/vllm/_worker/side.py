"""The entry point of the worker side, of which each rank has one."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from vllm.platforms import current_platform

from kvpool_client._agent.upkeep import Upkeep
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._engine.block_format import BlockFormat, Unsupported
from kvpool_client._engine.job_runner import JobRunner, RankJob
from kvpool_client._engine.rank_info import RankInfo
from kvpool_client._memory.paged import Paged
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.manager import TransferManager
from kvpool_client._transfer.troubles import RankTroubles
from kvpool_client._vllm_compat.backports.block_copies import patch_block_copies
from kvpool_client._vllm_compat.interfaces import VllmConfig, Worker
from kvpool_client._vllm_compat.sleep import patch_sleep
from kvpool_client.vllm._metadata import ConnectorMetadata, WorkerMetadata
from kvpool_client.vllm._namespace.live_weights import live_weights_of
from kvpool_client.vllm._namespace.model import read_rank_info, with_target_model
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._parallel import rank_of
from kvpool_client.vllm._worker.pages import Pages


class WorkerSide:
    """Holds one rank's KV cache, runs jobs on it, and keeps their results until vLLM asks."""

    def __init__(
        self, config: VllmConfig, options: Options, cache_config: Any, worker: Worker | None
    ) -> None:
        self._config = with_target_model(config)
        self._options = options
        self._cache_config = cache_config
        self._worker = worker
        settings = _settings_of_this_gpu(options)
        self._transfers = TransferManager(settings)
        self._upkeep = Upkeep(settings, MasterClient(settings), self._transfers)
        self._jobs = JobRunner(
            self._transfers, self._cache_of, self._on_job_end, settings.timeout_s
        )

        self._pages: Pages | None = None
        self._rank_info = RankInfo(rank_of(config), problem="vLLM gave the connector no KV cache")
        self._formats: dict[int, BlockFormat] = {}  # By cache group.
        self._caches: dict[tuple[int, bool], Paged | None] = {}  # The results of _cache_of.

        # What the take_ methods will return.
        self._metadata: WorkerMetadata | None = None
        self._dumped: dict[str, list[str]] = {}
        self._ended_loads: set[str] = set()
        self._failed_loads: set[str] = set()
        self._invalid_blocks: set[int] = set()
        self._sent_troubles: pb.SegmentTroubles | None = None
        self._sent_troubles_at_s = 0.0
        patch_sleep(worker, self.release_cache, self.restore_cache)

    # The KV cache.

    def register(self, caches: Mapping[str, Any]) -> None:
        """Takes the cache's tensors by layer name, in place of any earlier ones."""
        self._jobs.stop_all()
        self._transfers.transports.nics.forget()
        self._jobs.is_cache_mapped = True
        self._caches = {}
        is_first = self._pages is None
        try:
            self._pages = Pages(self._config, self._cache_config, caches)
            self._transfers.register(self._pages.spans)
        except (Unsupported, ConfigError) as reason:
            self._pages = None
            self._rank_info = RankInfo(rank_of(self._config), problem=str(reason))
            return
        self._upkeep.prepare_nic()
        if is_first:
            patch_block_copies()
            has_weights_id = bool(self._options.weights_id)
            self._rank_info = read_rank_info(self._worker, self._config, has_weights_id)
            self._rank_info.layers = self._pages.layers

    def start_pinning(self) -> None:
        self._transfers.start_pinning()

    def release_cache(self) -> None:
        """Call it before the KV cache is unmapped. Jobs then fail until restore_cache()."""
        self._outgoing_metadata().has_lost_cache = True
        self._jobs.is_cache_mapped = False
        self._jobs.stop_all()
        self._transfers.transports.nics.suspend()

    def restore_cache(self) -> None:
        self._transfers.transports.nics.resume()
        self._jobs.is_cache_mapped = True

    def close(self) -> None:
        self._jobs.stop_all()
        self._upkeep.close()

    # A step.

    def start_step(self, metadata: ConnectorMetadata) -> None:
        if metadata.formats:
            self._formats = metadata.formats
        for job in metadata.jobs:
            self._jobs.start(job)
        for job_id in metadata.cancelled_jobs:
            self._jobs.cancel(job_id)
        if metadata.probe:
            if metadata.reread_weights:
                self._rank_info.weights = live_weights_of(self._worker, self._config)
            self._outgoing_metadata().rank_infos.append(self._rank_info)

    def take_dumped(self) -> dict[str, list[str]] | None:
        """By request id, the block hashes that this rank has written."""
        self._jobs.poll()
        dumped, self._dumped = self._dumped, {}
        return dumped or None

    def take_ended_loads(self) -> tuple[set[str], set[str]]:
        """The ids of the requests whose loads have ended, and of those that must start over."""
        self._jobs.poll()
        taken = self._ended_loads, self._failed_loads
        self._ended_loads, self._failed_loads = set(), set()
        return taken

    def take_invalid_blocks(self) -> set[int]:
        """The blocks that failed to load, of requests that can go on from the blocks before."""
        taken, self._invalid_blocks = self._invalid_blocks, set()
        return taken

    def take_metadata(self) -> WorkerMetadata | None:
        self._add_troubles()
        metadata, self._metadata = self._metadata, None
        return metadata

    def _add_troubles(self) -> None:
        """Tells the scheduler of them when they change, and again for as long as they last."""
        troubles = self._transfers.troubles.message
        if troubles is None and self._sent_troubles is None:
            return
        now_s = time.monotonic()
        is_due = now_s >= self._sent_troubles_at_s + RankTroubles.REPEAT_S
        if is_due or troubles is not self._sent_troubles:
            self._outgoing_metadata().troubles[self._rank_info.rank] = troubles
            self._sent_troubles, self._sent_troubles_at_s = troubles, now_s

    def _cache_of(self, group: int, is_save: bool) -> Paged | None:
        if (group, is_save) not in self._caches:
            assert self._pages
            cache = self._pages.paged(group, self._formats[group], to_write=is_save)
            self._caches[group, is_save] = cache
        return self._caches[group, is_save]

    def _on_job_end(self, rank_job: RankJob) -> None:
        job = rank_job.job
        self._outgoing_metadata().results.append(rank_job.message())
        if not job.is_save:
            self._ended_loads.add(job.request_id)
            failed_block_ids = rank_job.failed_block_ids()
            if job.keeps_a_prefix:
                self._invalid_blocks.update(failed_block_ids)
            elif failed_block_ids:
                self._failed_loads.add(job.request_id)
        elif not rank_job.is_cancelled and (hashes := rank_job.written_hashes()):
            self._dumped.setdefault(job.request_id, []).extend(map(bytes.hex, hashes))

    def _outgoing_metadata(self) -> WorkerMetadata:
        self._metadata = self._metadata or WorkerMetadata()
        return self._metadata


def _settings_of_this_gpu(options: Options) -> Settings:
    if not options.device_name_per_gpu:
        return options.settings
    visible_index = torch.accelerator.current_device_index()
    physical_index = current_platform.visible_device_id_to_physical_device_id(visible_index)
    return options.settings_for_gpu(physical_index)
