"""Works out the engine's namespaces from what its ranks say, and again when weights may change."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.core import kv_cache_utils

from kvpool_client._common.protocol.constants import MAX_MODEL_NAME_LENGTH
from kvpool_client._common.protocol.keys import make_namespace
from kvpool_client._engine.block_format import BlockFormat, Unsupported
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat import versions
from kvpool_client.vllm._cache_groups import Group
from kvpool_client.vllm._metadata import ConnectorMetadata, RankInfo
from kvpool_client.vllm._namespace.weights import Weights
from kvpool_client.vllm._options import Options

logger = logging.getLogger(__name__)

# An answer rides on the output of its own step, so this many means that it was lost.
_PATIENCE_STEPS = 64


@dataclass(frozen=True)
class GroupNamespace:
    """Where one cache group's blocks go in the pool."""

    group: Group
    namespace: pb.Namespace
    stored_bytes: int


class NamespaceTracker:
    """Raises Unsupported if the engine's KV turns out not to be cacheable."""

    def __init__(
        self, config: Any, options: Options, groups: Sequence[Group], version: Callable[[], Any]
    ) -> None:
        self._config, self._options, self._groups, self._version = config, options, groups, version
        self.weights = Weights(options.weights_id)
        self.shelves: list[GroupNamespace] = []
        self._unsent_formats: list[BlockFormat] | None = None
        self._doubted, self._reread = True, False
        self._answers: dict[int, RankInfo] | None = None  # Set while a probe is out.
        self._steps_waited = 0

    @property
    def known(self) -> bool:
        return not self._doubted and self._answers is None

    @property
    def needs_steps(self) -> bool:
        """A later doubt waits for a request, since an engine without any may be asleep."""
        return self._answers is not None or not (self.shelves or self._reread)

    def doubt(self) -> None:
        self._doubted = self._reread = True

    def instruct(self, step: ConnectorMetadata, has_requests: Callable[[], bool]) -> None:
        step.formats, self._unsent_formats = self._unsent_formats, None
        if self._answers is not None:
            self._steps_waited += 1
            if self._steps_waited > _PATIENCE_STEPS:
                raise Unsupported("this model runner does not pass on the ranks' metadata")
        elif self._doubted and (self.needs_steps or has_requests()):
            step.probe, step.reread_weights = True, self._reread
            self._doubted, self._answers, self._steps_waited = False, {}, 0

    def hear(self, description: RankInfo) -> bool:
        """Returns whether the namespaces have changed."""
        if self._answers is None:
            return False
        self._answers[description.rank] = description
        if len(self._answers) < self._config.parallel_config.world_size:
            return False
        ranks, self._answers = [rank for _, rank in sorted(self._answers.items())], None
        if self._doubted:  # The answers may be out of date already.
            return False
        if problem := next((rank.problem for rank in ranks if rank.problem), None):
            raise Unsupported(problem)
        formats = [
            BlockFormat.merge({rank.rank: rank.layers.get(group.number, []) for rank in ranks})
            for group in self._groups
        ]
        weights = self.weights.name(ranks, self._version())
        shelves = [
            GroupNamespace(group, self._namespace(group, f, ranks[0], weights), f.stored_bytes)
            for group, f in zip(self._groups, formats, strict=True)
        ]
        if self.shelves and shelves[0].namespace.id == self.shelves[0].namespace.id:
            return False
        log_namespace(shelves[0].namespace, is_first=not self.shelves)
        self._unsent_formats, self.shelves = None if self.shelves else formats, shelves
        return True

    def _namespace(
        self, group: Group, block_format: BlockFormat, first_rank: RankInfo, weights: str
    ) -> pb.Namespace:
        fields = {
            **first_rank.fields,
            **block_format.fields(),
            "weights": weights,
            "cache_group": f"{group.number} {group.kind}",
            "block_size": str(group.block_tokens),
            "hash_algorithm": str(self._config.cache_config.prefix_caching_hash_algo),
            "hash_root": bytes(kv_cache_utils.NONE_HASH).hex(),
            "hash_span": f"{group.hash_tokens}+{versions.hash_lookahead_tokens(self._config)}",
            "tenant_id": self._options.tenant_id,
            "cache_prefix": self._options.cache_prefix,
        }
        namespace = make_namespace(fields)
        namespace.model = model_name(self._config)
        return namespace


def model_name(config: Any) -> str:
    name = str(config.model_config.served_model_name or config.model_config.model)
    return name[-MAX_MODEL_NAME_LENGTH:].encode(errors="replace").decode()


def log_namespace(namespace: pb.Namespace, is_first: bool) -> None:
    name, weights = namespace.id.hex()[:8], namespace.fields["weights"]
    if not weights.startswith("private"):
        logger.info("kvpool namespace %s is shared by engines with weights %r", name, weights)
    elif is_first:
        logger.warning(
            "kvpool namespace %s is private to this engine, since its weights did not come from "
            "safetensors files that kvpool can read. Set weights_id to share it.",
            name,
        )
    else:
        logger.warning(
            "the weights changed, and kvpool namespace %s is private to this engine. To share "
            "it, give the weights a new version name, and reset the encoder and prefix caches.",
            name,
        )
