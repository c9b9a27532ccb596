"""Keeps one rank's namespaces current, through updates of the weights."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sglang.srt.runtime_context import get_serving

from kvpool_client._common.config.settings import ConnectorSettings
from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._common.protocol.keys import make_namespace
from kvpool_client._engine.fingerprint import LiveWeights, read_live_weights
from kvpool_client._engine.namespace.model import display_name
from kvpool_client._engine.rank_info import RankInfo
from kvpool_client._engine.weights import PRIVATE, WeightsTracker
from kvpool_client._memory.paged import Paged
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.sglang._model import ModelIdentity
from kvpool_client.sglang._pages import KV, HostPool
from kvpool_client.sglang._patches import SchedulerPatches

logger = logging.getLogger(__name__)


class ShardNamespace(NamedTuple):
    """A shard of a host pool, and the namespace in which its blocks are stored."""

    id: NamespaceId
    paged: Paged
    kind: str  # As in HostPool.


ShardsByPool = Mapping[str, Sequence[ShardNamespace]]


class RankNamespaces:
    """The namespace of each shard that this rank holds.

    The scheduler's thread changes them. Any thread may read `current`, which is replaced whole.
    """

    def __init__(
        self,
        patches: SchedulerPatches,
        config: Any,
        options: ConnectorSettings,
        describe: Callable[[Sequence[pb.Namespace]], None],
    ) -> None:
        self.current: ShardsByPool = {}  # It is empty while the weights are changing.
        self.is_private = False
        self.pools: dict[str, HostPool] = {}
        self._patches = patches
        self._describe = describe
        self._runner = patches.scheduler.tp_worker.model_runner

        identity = ModelIdentity(self._runner, config)
        self._fields = identity.fields | {
            "block_size": str(patches.tree.page_size),
            "tenant_id": options.tenant_id,
            "cache_prefix": options.cache_prefix,
        }
        self._tracker = WeightsTracker(options.weights_id)
        self._rank = RankInfo(0, fingerprint=None if options.weights_id else identity.fingerprint())
        self._rank.initial_weights = self._rank.weights = self._read_weights()
        # Each of these was in force with some earlier weights, and says nothing about later ones.
        self._used_versions = {get_serving().weight_version}
        self._weights_name = ""  # As it was last logged.
        self._weight_calls = 0  # That are under way.
        self._has_loaded = False  # In the last of those calls.
        self._has_failed_call = False  # Since the weights were last named.

        patches.around_weight_calls(self._before_weight_call, self._after_weight_call)
        patches.after_version_change(self._after_version_change)
        patches.after_flush(self._after_flush)
        patches.before_prefetch(lambda _: self._tracker.on_kv_cached())
        patches.before_batch(self._before_batch)

    def add_pool(self, pool: HostPool) -> None:
        self.pools[pool.name] = pool
        self._update()

    def _before_weight_call(self, method: str) -> None:
        self.current = {}
        self._weight_calls += 1
        self._has_loaded = False
        self._tracker.on_worker_call(method)

    def _after_weight_call(self, has_succeeded: bool | None) -> None:
        self._weight_calls -= 1
        # A call that has loaded its weights also fails if SGLang then refuses to flush.
        self._has_failed_call |= not (has_succeeded or self._has_loaded)
        # A rank's KV depends on the other ranks' weights too. One that raised is about to exit, and
        # the others may be waiting in another collective.
        if has_succeeded is not None and not self._weight_calls:
            self._has_failed_call = self._patches.is_true_on_any_rank(self._has_failed_call)
        self._update()

    def _after_version_change(self) -> None:
        """An update makes this call once it has loaded its weights, even if it has no version."""
        self._has_loaded = True
        self._update()

    def _after_flush(self) -> None:
        self._tracker.on_kv_cache_reset()
        self._update()

    def _before_batch(self, batch: Any) -> None:
        self._tracker.on_kv_cached()
        if not self.current:  # This KV comes from weights that are half updated.
            self._tracker.on_unhashed_kv_cached()

    def _update(self) -> None:
        if self._weight_calls or not self._patches.can_read_weights():
            return
        if self._tracker.had_worker_call:
            self._rank.weights = self._read_weights()
        name = self._tracker.name([self._rank], self._take_new_version())
        namespaces = {
            pool.name: [self._make_namespace(name, shard.fields) for shard in pool.shards]
            for pool in self.pools.values()
        }
        if name != self._weights_name:
            self._tracker.log_namespace(namespaces[KV][0], is_first=not self._weights_name)
            self._weights_name = name
        self._describe([each for of_pool in namespaces.values() for each in of_pool])
        self.is_private = name.startswith(PRIVATE)
        self.current = {
            pool.name: [
                ShardNamespace(NamespaceId(namespace.id), shard.paged, pool.kind)
                for namespace, shard in zip(namespaces[pool.name], pool.shards, strict=True)
            ]
            for pool in self.pools.values()
        }

    def _take_new_version(self) -> str | None:
        """The engine's version, if it may name the current weights. Each is returned only once.

        An update in several calls has its version from the first call on, even if another fails.
        """
        version: str = get_serving().weight_version
        is_usable = version not in self._used_versions and not self._has_failed_call
        self._used_versions.add(version)
        self._has_failed_call = False
        return version if is_usable else None

    def _make_namespace(self, weights_name: str, shard_fields: dict[str, str]) -> pb.Namespace:
        namespace = make_namespace({**self._fields, **shard_fields, "weights": weights_name})
        namespace.model = display_name(get_serving().served_model_name)
        return namespace

    def _read_weights(self) -> LiveWeights | None:
        try:
            model = (self._runner.model, self._runner.model_config.hidden_size)
            weights = read_live_weights({"": model})
        except Exception as error:  # Quantisers bring tensor types of their own.
            logger.warning("cannot read the weights (%r), so any update ends sharing", error)
            return None
        # A rank sees only its own weights, but its KV depends on those of every rank. So each
        # update counts as a change, even if this rank's stay the same.
        return dataclasses.replace(weights, is_whole=False)
