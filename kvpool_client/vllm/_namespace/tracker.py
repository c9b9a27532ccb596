"""Keeps the KV connector's namespaces current, by probing the ranks."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from vllm.v1.core import kv_cache_utils

from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._common.protocol.keys import make_namespace
from kvpool_client._engine.block_format import BlockFormat, Unsupported
from kvpool_client._engine.rank_info import RankInfo
from kvpool_client._engine.weights import WeightsTracker
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat import versions
from kvpool_client._vllm_compat.interfaces import EngineCore, KVCacheManager, VllmConfig
from kvpool_client.vllm._cache_groups import CacheGroup, read_groups
from kvpool_client.vllm._metadata import ConnectorMetadata
from kvpool_client.vllm._namespace.model import engine_fields, model_name
from kvpool_client.vllm._namespace.specs import describe_manager, describe_replay
from kvpool_client.vllm._options import Options

logger = logging.getLogger(__name__)

# A rank answers a probe in the output of the same step, so after this many the answer is lost.
_MAX_PROBE_STEPS = 64


@dataclass(frozen=True)
class GroupNamespace:
    """The namespace in which one cache group's blocks are stored."""

    group: CacheGroup
    namespace: pb.Namespace
    stored_bytes: int  # Of each block, with its checksums.

    @property
    def id(self) -> NamespaceId:
        return NamespaceId(self.namespace.id)


class NamespaceTracker:
    """An engine's namespaces, one for each cache group, and whether they may be used now.

    It probes the ranks at start-up, and again whenever the weights may have changed. If the
    engine's KV turns out not to be cacheable, it logs why and stays disabled.
    """

    def __init__(
        self,
        config: VllmConfig,
        options: Options,
        cache_manager: KVCacheManager,
        engine: EngineCore | None,
    ) -> None:
        self._config = config
        self._options = options
        self._engine = engine
        self._kv_cache_config = cache_manager.kv_cache_config
        self.weights = WeightsTracker(options.weights_id, has_engine=engine is not None)
        self.is_enabled = True
        self.groups: list[CacheGroup] = []
        self.namespaces: list[GroupNamespace] = []  # Empty until the first probe is answered.
        self._unsent_formats: dict[int, BlockFormat] | None = None
        self._is_probing = False
        self._rank_infos: dict[int, RankInfo] = {}  # The answers to that probe so far.
        self._probe_steps = 0
        try:
            self.groups = read_groups(config, cache_manager)
        except Unsupported as reason:
            self._disable(reason)

    @property
    def is_ready(self) -> bool:
        """Whether `namespaces` are those of the engine's current weights."""
        return self.is_enabled and not (self._is_probing or self.weights.needs_probe)

    @property
    def needs_steps(self) -> bool:
        """Whether a probe needs steps to run, even if the engine has no request.

        Only the first is sent without one, since later an idle engine may be asleep.
        """
        is_starting = not (self.namespaces or self.weights.was_invalidated)
        return self.is_enabled and (self._is_probing or is_starting)

    def request_probe(self, metadata: ConnectorMetadata, has_requests: Callable[[], bool]) -> None:
        """Call it at each step. It adds a probe if one is due, and the formats once known."""
        if not self.is_enabled:
            return
        metadata.formats, self._unsent_formats = self._unsent_formats, None
        if self._is_probing:
            self._probe_steps += 1
            if self._probe_steps > _MAX_PROBE_STEPS:
                self._disable(Unsupported("this model runner does not pass on the ranks' metadata"))
        elif self.weights.needs_probe and (self.needs_steps or has_requests()):
            metadata.probe = True
            metadata.reread_weights = self.weights.was_invalidated
            self.weights.start_probe()
            self._is_probing = True
            self._rank_infos = {}
            self._probe_steps = 0

    def on_rank_info(self, rank_info: RankInfo) -> bool:
        """Takes one rank's answer to the probe. Returns whether the namespaces have changed."""
        if not (self.is_enabled and self._is_probing):
            return False
        self._rank_infos[rank_info.rank] = rank_info
        if len(self._rank_infos) < self._config.parallel_config.world_size:
            return False
        self._is_probing = False
        if self.weights.needs_probe:  # The weights may have changed since the ranks answered.
            return False
        try:
            return self._update([info for _, info in sorted(self._rank_infos.items())])
        except Unsupported as reason:
            self._disable(reason)
            return False

    def _update(self, ranks: list[RankInfo]) -> bool:
        if problem := next((rank.problem for rank in ranks if rank.problem), None):
            raise Unsupported(problem)
        formats = {
            number: BlockFormat.merge({rank.rank: rank.layers.get(number, []) for rank in ranks})
            for number in (group.number for group in self.groups)
        }
        version = self._engine.get_weight_version() if self._engine else None
        fields = engine_fields(ranks, self.weights.name(ranks, version), self._options)
        namespaces = [
            self._make_namespace(fields, group, formats[group.number]) for group in self.groups
        ]
        is_first = not self.namespaces
        if not is_first and namespaces[0].id == self.namespaces[0].id:
            return False
        self.weights.log_namespace(namespaces[0].namespace, is_first=is_first)
        self._unsent_formats = formats if is_first else None
        self.namespaces = namespaces
        return True

    def _make_namespace(
        self, shared_fields: dict[str, str], group: CacheGroup, block_format: BlockFormat
    ) -> GroupNamespace:
        notes = [describe_manager(group.manager), describe_replay(self._kv_cache_config)]
        fields = {
            **shared_fields,
            **block_format.fields(*filter(None, notes)),
            "cache_group": f"{group.number} {group.kind}",
            "block_size": str(group.block_tokens),
            "hash_algorithm": str(self._config.cache_config.prefix_caching_hash_algo),
            "hash_root": bytes(kv_cache_utils.NONE_HASH).hex(),
            "hash_span": f"{group.hash_tokens}+{versions.hash_lookahead_tokens(self._config)}",
        }
        namespace = make_namespace(fields)
        namespace.model = model_name(self._config)
        return GroupNamespace(group, namespace, block_format.stored_bytes)

    def _disable(self, reason: Unsupported) -> None:
        self.is_enabled = False
        logger.warning("kvpool will neither load nor save on this engine: %s", reason)
