"""KVPoolECConnector, which passes vLLM's encoder-cache hooks on to loads and saves."""

import logging
from typing import Any

import torch
from vllm import envs
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorRole
from vllm.platforms import current_platform
from vllm.utils.torch_utils import async_tensor_h2d

from kvpool_client._common.errors import ConfigError
from kvpool_client._vllm_compat.call_stack import find_engine
from kvpool_client._vllm_compat.client_uuids import WHY_UNMARKED, is_imported_in_front_end
from kvpool_client._vllm_compat.interfaces import EngineCore, Request, SchedulerOutput, VllmConfig
from kvpool_client.vllm._encoder.saves import EncoderSaves
from kvpool_client.vllm._encoder.scheduler import EMPTY_METADATA, EncoderMetadata, EncoderScheduler
from kvpool_client.vllm._logs import log_through_vllm
from kvpool_client.vllm._namespace.model import model_name
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._parallel import launcher_problem, rank_of

logger = logging.getLogger(__name__)

_ONLY_FOR_KV = ("global_segment_size", "save_decode_cache", "device_name_per_gpu")


class KVPoolECConnector(ECConnectorBase):
    """Keeps encoder outputs in a kvpool. docs/encoder-cache.md lists its settings."""

    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        log_through_vllm()
        options = _read_options(vllm_config)
        self._scheduler: EncoderScheduler | None = None
        self._saves: EncoderSaves | None = None
        if role == ECConnectorRole.WORKER:
            # Every rank of the first stage has the whole output.
            if self.is_producer and rank_of(vllm_config) == 0:
                self._saves = EncoderSaves(options, model_name(vllm_config))
            return
        engine = find_engine()
        if reason := _why_unsupported(vllm_config, engine):
            logger.warning("kvpool will neither load nor save encoder outputs: %s", reason)
        elif engine:
            self._scheduler = EncoderScheduler(vllm_config, options, engine)

    def shutdown(self) -> None:
        for side in (self._scheduler, self._saves):
            if side:
                side.close()

    # The scheduler side.

    def ensure_cache_available(self, request: Request, num_computed_tokens: int) -> bool:
        return not self._scheduler or self._scheduler.prepare(request, num_computed_tokens)

    def has_cache_item(self, identifier: str) -> bool:
        return self._scheduler is not None and self._scheduler.has(identifier)

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        if self._scheduler:
            self._scheduler.on_allocated(request, index)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> EncoderMetadata:
        return (
            self._scheduler.build_metadata(scheduler_output) if self._scheduler else EMPTY_METADATA
        )

    def request_finished(self, request: Request) -> tuple[bool, None]:
        if self._scheduler:
            self._scheduler.on_finished(request)
        return False, None

    # The worker side.

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        for mm_hash, output in self._get_connector_metadata().loads.items():
            encoder_cache[mm_hash] = async_tensor_h2d(output, current_platform.device_type)

    def save_caches(
        self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **kwargs: Any
    ) -> None:
        metadata = self._get_connector_metadata() if self._saves else EMPTY_METADATA
        if self._saves and (fields := metadata.saves.get(mm_hash)):
            self._saves.start(fields, mm_hash, encoder_cache[mm_hash], metadata.policies[mm_hash])


def _read_options(config: VllmConfig) -> Options:
    transfer = config.ec_transfer_config
    if envs.VLLM_PLUGINS is not None and "kvpool" not in envs.VLLM_PLUGINS:
        raise ConfigError(
            "KVPoolECConnector needs its plugin to tell a client's UUID from a content hash. "
            "Add kvpool to VLLM_PLUGINS."
        )
    for name in _ONLY_FOR_KV:
        if name in transfer.ec_connector_extra_config:
            raise ConfigError(
                f"KVPoolECConnector does not take {name}. Move it to kv_connector_extra_config."
            )
    return Options.read(transfer.ec_connector_extra_config, transfer.ec_role)


def _why_unsupported(config: VllmConfig, engine: EngineCore | None) -> str | None:
    if config.model_config.is_encoder_decoder:
        return "vLLM keeps no encoder cache for an encoder-decoder model"
    if not is_imported_in_front_end():
        return WHY_UNMARKED
    if problem := launcher_problem(config):
        return problem
    return None if engine else "without vLLM's engine core, it cannot know the weights"
