"""KVPoolConnector, which passes vLLM's hooks on to the scheduler side or the worker side."""

import logging
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.platforms import current_platform
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvpool_client._common.transfer_engine.machine import can_open_rdma_devices
from kvpool_client._vllm_compat import call_stack
from kvpool_client._vllm_compat.interfaces import (
    KVCacheBlocks,
    KVCacheManager,
    KVConnectorOutput,
    Request,
    SchedulerOutput,
    Snapshot,
    VllmConfig,
)
from kvpool_client._vllm_compat.load_failure_policy import select_recompute_policy
from kvpool_client.vllm._logs import log_through_vllm
from kvpool_client.vllm._metadata import ConnectorMetadata, WorkerMetadata
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._scheduler.side import SchedulerSide
from kvpool_client.vllm._stats import ConnectorMetrics, ConnectorStats
from kvpool_client.vllm._worker.side import WorkerSide

logger = logging.getLogger(__name__)


class KVPoolConnector(KVConnectorBase_V1, SupportsHMA):
    """Loads and saves KV blocks in a kvpool, asynchronously. See docs/vllm.md."""

    _scheduler: SchedulerSide
    _worker: WorkerSide
    # vLLM's label for a remote store. Its others each name one tier, and one hit can come from this
    # host's memory, another host's and a disk.
    _cache_hit_source = CacheHitSource.EXTERNAL_UNSPECIFIED

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any = None
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_through_vllm()
        transfer = vllm_config.kv_transfer_config
        self._options = Options.read(transfer.kv_connector_extra_config, transfer.kv_role)
        if role == KVConnectorRole.WORKER:
            worker = call_stack.find_worker()
            self._worker = WorkerSide(vllm_config, self._options, kv_cache_config, worker)
            return
        self._engine = call_stack.find_engine()
        if select_recompute_policy(vllm_config):
            logger.info("kvpool set kv_load_failure_policy to 'recompute'")

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Asks for the head-major layout, the quickest, unless another connector may object."""
        return (
            None
            if call_stack.is_called_by_multi_connector() or vllm_config.model_config.use_mla
            else "LBHNC"
        )

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        """Keys are vLLM's block hashes, and the namespace says how many tokens each one covers."""
        return True

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        """Lets attention kernels skip their guards against bytes that vLLM did not write.

        A load brings whole blocks that an engine of the same block format filled, even if the hit
        ends inside one. A block that fails its checksum is zeroed.
        """
        return True

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Whether a NIC may register the cache, which then needs an allocation for each layer.

        vLLM asks from 0.34 on.
        """
        from vllm.config.kv_transfer import KVCacheAccess

        protocol = Options.peek_protocol(kv_transfer_config.kv_connector_extra_config)
        # With no protocol of its own, an engine takes the nodes', which are not known yet. On ROCm
        # a guess would turn vLLM's extensible cache off, and elsewhere it costs nothing.
        may_register = (
            protocol is None and can_open_rdma_devices() and not current_platform.is_rocm()
        )
        registers = may_register or protocol in ("rdma", "efa", "ascend")
        return KVCacheAccess.REGISTERS if registers else KVCacheAccess.IN_PROCESS

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: Any,
        labelnames: Any,
        per_engine_labelvalues: Any,
    ) -> ConnectorMetrics:
        return ConnectorMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        return self._scheduler.take_stats() if self.role == KVConnectorRole.SCHEDULER else None

    def shutdown(self) -> None:
        for side in ("_scheduler", "_worker"):
            if side in vars(self):
                vars(self)[side].close()

    # The scheduler side.

    @property
    def succeed_dumped_blocks(self) -> dict[str, list[str]]:
        """For each live or recently finished request, its block hashes that are in the pool."""
        return self._scheduler.dumped_blocks()

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._kv_cache_config = kv_cache_manager.kv_cache_config
        self._scheduler = SchedulerSide(
            self._vllm_config, self._options, kv_cache_manager, self._engine
        )

    def on_new_request(self, request: Request) -> None:
        self._scheduler.add_request(request)

    def may_load_async(self, request: Request) -> bool:
        return self._options.role == "kv_consumer"

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.on_allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> ConnectorMetadata:
        return self._scheduler.build_metadata(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.on_worker_output(connector_output)

    def register_finished_partial_tail(
        self, request: Request, block_ids: Any, partial_tail_offloads: list[Snapshot]
    ) -> bool:
        self._scheduler.on_last_snapshots(request, partial_tail_offloads)
        return False  # Saves pin their own blocks.

    def request_finished(
        self, request: Request, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.on_finished(request)  # Saves pin their own blocks.

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.make_room()

    def reset_cache(self) -> bool:
        """Revokes this engine's saves. It deletes nothing from the pool."""
        if self.role == KVConnectorRole.SCHEDULER:
            self._scheduler.reset()
        return True

    # The worker side.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.release_cache()

    def restore_kv_caches(self) -> None:
        self._worker.restore_cache()

    def on_kv_cache_ready(self) -> None:
        self._worker.start_pinning()

    def bind_connector_metadata(self, connector_metadata: ConnectorMetadata) -> None:
        """Transfers start here, so that they overlap with this step's forward pass."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.start_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        pass

    def wait_for_save(self) -> dict[str, list[str]] | None:
        """By request id, the block hashes that this rank wrote since the last call. Never waits."""
        return self._worker.take_dumped()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return KVConnectorTransferResults(set(), *self._worker.take_ended_loads())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        return None, self._worker.take_ended_loads()[0] or None

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks()

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._worker.take_metadata()
