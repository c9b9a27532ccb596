"""Chooses which multimodal items to load from the pool, and which to save."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorMetadata

from kvpool_client._common.protocol.constants import MAX_USER_KEY_BYTES
from kvpool_client._common.protocol.encoder_keys import encoder_keys
from kvpool_client._common.protocol.messages import purpose_request
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat.interfaces import (
    EngineCore,
    MultiModalFeatureSpec,
    Request,
    SchedulerOutput,
    VllmConfig,
)
from kvpool_client.vllm._encoder.fetches import EncoderFetches
from kvpool_client.vllm._encoder.namespace import EncoderNamespace
from kvpool_client.vllm._encoder.store import EncoderStore
from kvpool_client.vllm._namespace.media import is_trusted
from kvpool_client.vllm._namespace.model import model_name
from kvpool_client.vllm._options import Options
from kvpool_client.vllm._requests import ids_of, policy_of

# Outputs that wait in host memory, in multiples of vLLM's own encoder cache.
_FETCH_AHEAD = 2
_MAX_SUPPLIED_ITEMS = 4096


@dataclass
class EncoderMetadata(ECConnectorMetadata):
    """The outputs that one step loads and the items that it saves, each by the item's hash."""

    loads: dict[str, torch.Tensor] = field(default_factory=dict)
    saves: dict[str, Mapping[str, str]] = field(default_factory=dict)  # The namespace's fields.
    policies: dict[str, pb.Policy] = field(default_factory=dict)  # Of each of those saves.


EMPTY_METADATA = EncoderMetadata()


class EncoderScheduler:
    """The scheduler side of the encoder cache.

    vLLM takes one request at a time through `prepare`, then `has`, then `on_allocated`.
    """

    def __init__(self, config: VllmConfig, options: Options, engine: EngineCore) -> None:
        self._config = config
        self._options = options
        self._engine = engine
        self._namespace = EncoderNamespace(engine, options)
        self._fetches: EncoderFetches | None = None
        if config.ec_transfer_config.is_ec_consumer:
            store = EncoderStore(options.settings, model_name(config))
            self._fetches = EncoderFetches(store, options.lookup_timeout_s)
        self._ready: dict[str, torch.Tensor] = {}  # For the request that was prepared last.
        self._master = AsyncMasterClient(MasterClient(options.settings), options.lookup_timeout_s)
        self._saved: dict[str, set[str]] = {}  # By request id, the items that it has saved.
        self._metadata = EncoderMetadata()

    def prepare(self, request: Request, computed_tokens: int) -> bool:
        """Starts to fetch the request's outputs. Returns whether it may be scheduled now."""
        self._ready = {}
        ahead = [
            item
            for item in request.mm_features
            if item.mm_position.offset + item.mm_position.length > computed_tokens
        ]
        if ahead and self._namespace.refresh() and self._fetches:
            self._fetches.forget_all()
        if not self._fetches:
            return True
        cache = self._engine.scheduler.encoder_cache_manager
        rows_by_hash = {
            item.identifier: item.mm_position.get_num_embeds()
            for item in ahead
            if item.identifier not in cache.cached and self._is_shared(item)
        }
        ready = self._fetches.gather(
            request.request_id,
            self._namespace.fields,
            rows_by_hash,
            _FETCH_AHEAD * cache.cache_size,
        )
        self._ready = ready or {}
        return ready is not None

    def has(self, identifier: str) -> bool:
        return identifier in self._ready

    def on_allocated(self, request: Request, index: int) -> None:
        item = request.mm_features[index]
        if self._fetches:
            self._fetches.release(request.request_id, item.identifier)
        if item.identifier in self._ready:
            self._metadata.loads[item.identifier] = self._ready[item.identifier]
        elif self._config.ec_transfer_config.is_ec_producer and self._is_shared(item):
            saved = self._saved.setdefault(request.request_id, set())
            if (policy := _policy_to_save(request)) is not None:
                self._metadata.saves[item.identifier] = self._namespace.fields
                self._metadata.policies[item.identifier] = policy
                saved.add(item.identifier)

    def build_metadata(self, output: SchedulerOutput) -> EncoderMetadata:
        if not (self._metadata.loads or self._metadata.saves):
            return EMPTY_METADATA
        # A request can be preempted in the step that allocated its item, which vLLM then counts as
        # cached until it needs the room. If that leaves the step empty, 0.32 does not deliver it.
        cached = self._engine.scheduler.encoder_cache_manager.cached
        loads = {name: tensor for name, tensor in self._metadata.loads.items() if name in cached}
        if not output.total_num_scheduled_tokens:
            self._metadata = EncoderMetadata(loads)
            return EMPTY_METADATA
        metadata = EncoderMetadata(loads, self._metadata.saves, self._metadata.policies)
        self._metadata = EncoderMetadata()
        self._ready = {}
        return metadata

    def on_finished(self, request: Request) -> None:
        if self._fetches:
            self._fetches.forget(request.request_id)
        # A request that found an output in some cache has supplied its item all the same.
        saved = self._saved.pop(request.request_id, set())
        names = {item.identifier for item in request.mm_features if self._is_shared(item)} - saved
        if names and self._namespace.fields and (policy := _policy_to_save(request)) is not None:
            namespace, keys = encoder_keys(self._namespace.fields, [*names][:_MAX_SUPPLIED_ITEMS])
            self._master.send([purpose_request(pb.SUPPLY, namespace.id, keys, policy)])

    def close(self) -> None:
        self._master.close()
        if self._fetches:
            self._fetches.close()

    def _is_shared(self, item: MultiModalFeatureSpec) -> bool:
        return (
            is_trusted(item, self._config, self._options.trust_mm_uuids)
            and item.identifier == item.mm_hash  # They differ if an adapter changes the encoder.
            and item.modality != "prompt_embeds"
            and 4 * len(item.identifier) <= MAX_USER_KEY_BYTES
        )


def _policy_to_save(request: Request) -> pb.Policy | None:
    """None if the request is kept out of the pool. No dump report lists its items, so this does."""
    message, may_save, _ = policy_of(request)
    policy = message or pb.Policy()
    policy.request_id, policy.sequence_id = ids_of(request)
    return policy if may_save else None
