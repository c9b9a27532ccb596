"""The worker side: starts each job whole on native threads, and polls it."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress, filterfalse
from typing import Any

import numpy as np
import torch
from vllm.platforms import current_platform

from kvpool_client._agent.upkeep import Upkeep
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import TICKET
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._engine.block_format import BlockFormat, Unsupported
from kvpool_client._memory.paged import Blocks, Paged
from kvpool_client._transfer.handle import Result, TransferHandle
from kvpool_client._transfer.manager import TransferManager
from kvpool_client._vllm_compat import engine as _engine
from kvpool_client.vllm._metadata import (
    ConnectorMetadata,
    GroupTransfer,
    Job,
    JobResult,
    RankInfo,
    WorkerMetadata,
)
from kvpool_client.vllm._namespace import model as _model
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._parallel import rank_of
from kvpool_client.vllm._worker.pages import Pages

logger = logging.getLogger(__name__)


@dataclass
class _Running:
    job: Job
    moves: list[TransferHandle | Result]  # By errand; a Result stands for all of its blocks.
    cancelled: bool = False


class WorkerSide:
    """One rank's half of the connector: its KV cache, and the jobs that move blocks of it."""

    def __init__(self, config: Any, options: Options, cache_config: Any, worker: Any) -> None:
        self._config, self._options, self._cache_config = config, options, cache_config
        self._worker = worker
        settings = options.settings
        if options.device_name_per_gpu:
            visible = torch.accelerator.current_device_index()
            settings = options.settings_for_gpu(
                current_platform.visible_device_id_to_physical_device_id(visible)
            )
        self._transfers = TransferManager(settings)
        self._upkeep = Upkeep(settings, MasterClient(settings), self._transfers)
        self._pages: Pages | None = None
        self._description = self._describe("vLLM gave the connector no KV cache")
        self._formats: list[BlockFormat] = []
        self._paged: dict[tuple[int, bool], Paged | None] = {}  # By group, and whether to write.
        self._running: dict[int, _Running] = {}
        self._news: WorkerMetadata | None = None
        self._dumped: dict[str, list[str]] = {}
        self._received: set[str] = set()
        self._failed: set[str] = set()
        self._invalid_blocks: set[int] = set()
        self._is_cache_mapped = True
        # These unmap the KV cache and map it again, and 0.32 has no hook for that.
        wrappers = {"sleep": self._sleep, "discard": self._discard, "wake_up": self._wake_up}
        for method, wrapper in wrappers.items():
            if hasattr(worker, method):
                _engine.wrap(worker, method, wrapper)

    def register(self, caches: Mapping[str, Any]) -> None:
        self.stop_jobs()
        self._transfers.transports.nics.forget()
        self._is_cache_mapped = True
        is_first, self._paged = self._pages is None, {}
        try:
            self._pages = Pages(self._config, self._cache_config, caches)
            self._transfers.register(self._pages.spans)
        except (Unsupported, ConfigError) as reason:
            self._pages, self._description = None, self._describe(str(reason))
            return
        self._upkeep.prepare_nic()
        if not is_first:
            return
        description = self._description = self._describe(None)
        description.layers = self._pages.layers
        description.weights = _model.live_weights_of(self._worker, self._config)
        description.initial_weights = description.weights
        if description.rank == 0:
            description.fields = _model.model_fields(self._config)
            if not self._options.weights_id:
                description.checkpoint = _model.checkpoint_of(self._config)

    def start_pinning(self) -> None:
        self._transfers.start_pinning()

    def release_cache(self) -> None:
        """Call it before the KV cache is unmapped. Jobs then fail until restore_cache()."""
        self._is_cache_mapped = False
        self.stop_jobs()
        self._transfers.transports.nics.suspend()

    def restore_cache(self) -> None:
        self._transfers.transports.nics.resume()
        self._is_cache_mapped = True

    def begin(self, step: ConnectorMetadata) -> None:
        if step.formats:
            self._formats = step.formats
        for job in step.jobs:
            self._running[job.id] = _Running(job, [self._start(job, e) for e in job.errands])
        for job_id in step.cancelled_jobs:
            if running := self._running.get(job_id):
                _cancel(running)
        if step.probe:
            if step.reread_weights:
                self._description.weights = _model.live_weights_of(self._worker, self._config)
            self._tell().descriptions.append(self._description)

    def take_dumped(self) -> dict[str, list[str]] | None:
        self._poll()
        dumped, self._dumped = self._dumped, {}
        return dumped or None

    def take_received(self) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended, and those of them that must start over."""
        self._poll()
        taken, self._received, self._failed = (self._received, self._failed), set(), set()
        return taken

    def take_invalid_blocks(self) -> set[int]:
        taken, self._invalid_blocks = self._invalid_blocks, set()
        return taken

    def take_news(self) -> WorkerMetadata | None:
        news, self._news = self._news, None
        return news

    def stop_jobs(self) -> None:
        """Afterwards nothing writes to the KV cache, and no put that read it later can succeed."""
        for running in self._running.values():
            _cancel(running)
        while self._running:
            self._end(self._running.popitem()[1])

    def close(self) -> None:
        self.stop_jobs()
        self._upkeep.close()

    def _sleep(self, sleep: Callable[[], Any]) -> Any:
        self.release_cache()
        return sleep()

    def _discard(self, discard: "functools.partial[Any]") -> Any:
        if _covers_kv_cache(discard):
            self.release_cache()
        return discard()

    def _wake_up(self, wake_up: "functools.partial[Any]") -> Any:
        result = wake_up()
        if _covers_kv_cache(wake_up):
            self.restore_cache()
        return result

    def _describe(self, problem: str | None) -> RankInfo:
        return RankInfo(rank_of(self._config), {}, {}, None, None, None, problem)

    def _start(self, job: Job, errand: GroupTransfer) -> TransferHandle | Result:
        # A save that was assigned just before a sleep arrives with a step during that sleep.
        if not self._is_cache_mapped:
            return Result.FAILED
        try:
            paged = self._open(errand.group, job.is_save)
            if paged is None:  # This rank has no part to move.
                return Result.MOVED
            values = Blocks(paged, errand.block_ids).values
            return self._transfers.start(errand.request, errand.reply, values)
        except Exception:
            logger.exception("kvpool could not start a transfer")
            return Result.FAILED

    def _open(self, group: int, to_write: bool) -> Paged | None:
        if (group, to_write) not in self._paged:
            assert self._pages
            paged = self._pages.paged(group, self._formats[group], to_write=to_write)
            self._paged[group, to_write] = paged
        return self._paged[group, to_write]

    def _poll(self) -> None:
        for running in list(self._running.values()):
            if all(isinstance(move, Result) or move.done for move in running.moves):
                self._end(self._running.pop(running.job.id))

    def _end(self, running: _Running) -> None:
        job, seconds, results = running.job, 0.0, []
        for errand, move in zip(job.errands, running.moves, strict=True):
            if isinstance(move, Result):
                results.append(np.full(len(errand.block_ids), move, np.uint8))
            else:
                results.append(move.results())
                seconds = max(seconds, move.seconds)
        self._tell().results.append(JobResult(job.id, [r.tobytes() for r in results], seconds))
        if not job.is_save:
            self._end_load(job, results)
        elif not running.cancelled:
            self._end_save(running, results)

    def _end_load(self, job: Job, results: list[Any]) -> None:
        self._received.add(job.request_id)
        for errand, result in zip(job.errands, results, strict=True):
            failed = [*compress(errand.block_ids, (result != Result.MOVED).tolist())]
            if job.keeps_a_prefix:
                self._invalid_blocks.update(failed)
            elif failed:
                self._failed.add(job.request_id)

    def _end_save(self, running: _Running, results: list[Any]) -> None:
        written: dict[bytes, None] = {}
        failed: set[bytes] = set()
        for errand, move, result in zip(running.job.errands, running.moves, results, strict=True):
            granted = np.frombuffer(errand.reply.tickets, TICKET)["write_id"] != 0
            failed.update(compress(errand.hashes, (granted & (result != Result.MOVED)).tolist()))
            if not isinstance(move, Result):
                written.update(dict.fromkeys(compress(errand.hashes, granted.tolist())))
        if dumped := [*map(bytes.hex, filterfalse(failed.__contains__, written))]:
            self._dumped.setdefault(running.job.request_id, []).extend(dumped)

    def _tell(self) -> WorkerMetadata:
        self._news = self._news or WorkerMetadata()
        return self._news


def _covers_kv_cache(call: "functools.partial[Any]") -> bool:
    """For a worker's method that takes memory tags. None stands for all of them."""
    tags = call.args[0] if call.args else call.keywords.get("tags")
    return tags is None or "kv_cache" in tags


def _cancel(running: _Running) -> None:
    running.cancelled = True
    for move in running.moves:
        if not isinstance(move, Result):
            move.cancel()
