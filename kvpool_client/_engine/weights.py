"""Follows an engine's weights through updates, and names them for its namespaces."""

import logging
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvpool_client._engine.fingerprint import LiveWeights, short_digest
from kvpool_client._engine.rank_info import RankInfo
from kvpool_client._proto import kvpool_pb2 as pb

logger = logging.getLogger(__name__)

PRIVATE = "private"
"""The start of a name that only one engine has for its weights."""

_UNNAMED_VERSION = "default"
_UNREADABLE = (
    "weights did not come from safetensors files that kvpool can read. Set weights_id to share it."
)
_UPDATE_METHOD = re.compile("(load|update|reset)_(weight|model|param)|weight_update")

# The number of updates that the digests could have missed, the experts' number from _Experts, then
# each rank's digest.
_WeightsKey = tuple[int | str | None, ...]


@dataclass
class _LocalCache:
    """What one of the engine's own caches, of KV or of encoder outputs, may hold."""

    predates_call: bool = False  # Entries from before the last call that could change weights.
    is_stale: bool = False  # Entries from weights that did change.


class _Experts:
    """Tells a change of the experts' weights from their movement by expert load balancing.

    With data parallelism an engine holds only some experts at a time, so it remembers all that it
    has seen, of the weights that it started with and of the current ones.
    """

    def __init__(self, initial: frozenset[tuple[str, str]]) -> None:
        self._initial = dict(initial)  # Digests by the expert's name.
        self._current = self._initial
        self._changes = 0

    def number(self, held: frozenset[tuple[str, str]], may_be_updated: bool) -> int:
        """0 if these experts have their initial weights, and a new number after each change.

        After an update, an expert that was never seen before counts as changed.
        """
        is_unchanged = all(
            self._current[name] == digest if name in self._current else not may_be_updated
            for name, digest in held
        )
        if not is_unchanged:
            self._changes += 1
            self._current = self._initial if held <= self._initial.items() else {}
        self._current.update(held)
        return 0 if self._current is self._initial else self._changes


class WeightsTracker:
    """Knows when the weights may have changed, and what to call them once the ranks have answered.

    Its owner probes the ranks whenever `needs_probe` is set: it calls `start_probe`, and then
    `name` with their answers. Engines share blocks only if their weights have the same name.
    """

    def __init__(self, weights_id: str, has_engine: bool = True) -> None:
        """Without the engine, its owner cannot report calls to the workers."""
        self.needs_probe = True
        self.was_invalidated = False  # Ever. Until then, the ranks need not read the weights again.
        self._weights_id = weights_id
        self._not_found = "" if has_engine else "engine core"  # What is needed to see updates.
        self._key: _WeightsKey | None = None  # Of the weights at the last probe.
        self._experts = _Experts(frozenset())
        self._names: dict[_WeightsKey, str] = {}
        self._private_name = _new_private_name()
        self._used_versions: set[str | None] = {_UNNAMED_VERSION}
        self.had_worker_call = False  # Since the last probe.
        self._had_update_call = False  # One of those calls was named like a weight update.
        self._unseen_updates = 0
        self._has_cached_kv = False
        self._kv_cache = _LocalCache()
        self._encoder_cache = _LocalCache()

    def invalidate(self) -> None:
        """The weights' name may have changed, so it must not be used until the next probe."""
        self.needs_probe = True
        self.was_invalidated = True

    def start_probe(self) -> None:
        self.needs_probe = False

    def on_worker_call(self, method: object, has_encoder_outputs: bool = False) -> None:
        """The engine is about to call a method on its workers, as every weight update does."""
        self.had_worker_call = True
        if isinstance(method, str) and _UPDATE_METHOD.search(method):
            self._had_update_call = True
        self._kv_cache.predates_call = self._has_cached_kv
        self._encoder_cache.predates_call = has_encoder_outputs
        self.invalidate()

    def on_kv_cached(self) -> None:
        """A request is about to add KV to the engine's own cache."""
        self._has_cached_kv = True
        self._kv_cache.is_stale |= self._encoder_cache.is_stale

    def on_unhashed_kv_cached(self) -> None:
        """The engine's own cache has KV that depends on more than its hashes cover."""
        self._kv_cache.is_stale = True
        self.invalidate()

    def on_kv_memory_lost(self) -> None:
        """The engine's own cache goes on listing blocks whose bytes are gone."""
        self._kv_cache.is_stale |= self._kv_cache.predates_call
        self.invalidate()

    def on_kv_cache_reset(self) -> None:
        if self._not_found:  # A reset may then be the only sign of an update.
            self.had_worker_call = self._had_update_call = True
        self._has_cached_kv = False
        self._leave_if_stale(self._kv_cache)
        self._kv_cache = _LocalCache()
        self.invalidate()

    def on_encoder_cache_reset(self) -> None:
        self._leave_if_stale(self._encoder_cache)
        self._encoder_cache = _LocalCache()
        self.invalidate()

    def name(self, ranks: Sequence[RankInfo], version: str | None) -> str:
        """The namespace's `weights` field. It starts with "private" if no other engine has it."""
        origin = f"id {self._weights_id}" if self._weights_id else ranks[0].fingerprint
        if self._key is None:
            self._key = (0, 0, *(_digest(rank.initial_weights) for rank in ranks))
            self._experts = _Experts(_experts_of(rank.initial_weights for rank in ranks))
            if origin:
                self._names[self._key] = origin
        key = self._update_key(ranks)
        if not all(rank.has_worker for rank in ranks):
            self._not_found = self._not_found or "worker"
        if self._not_found:
            return self._private_name

        # A version names only the first weights that are seen with it.
        is_new_version = version not in self._used_versions
        self._used_versions.add(version)
        if version and is_new_version and key not in self._names:
            # The norms keep apart two training runs that happen to use one version name.
            norms = {norm for rank in ranks if rank.weights for norm in rank.weights.norms.items()}
            check = short_digest(repr((version, sorted(norms))))
            self._names[key] = f"{origin or 'unknown'}, version {version[:200]}, {check}"
        # New KV that is computed from stale KV or encoder outputs is right for no weights at all.
        if self._kv_cache.is_stale or self._encoder_cache.is_stale:
            return self._private_name
        return self._names.get(key, self._private_name)

    def log_namespace(self, namespace: pb.Namespace, *, is_first: bool) -> None:
        """Says whether an engine's new namespace is shared, and if not, how to share it."""
        name, weights = namespace.id.hex()[:8], namespace.fields["weights"]
        if self._not_found:
            reason = (
                f"kvpool did not find vLLM's {self._not_found} and so cannot watch for weight "
                "updates. To share it, let vLLM itself construct the connector."
            )
        elif namespace.fields.get("draft_model", "").startswith(PRIVATE):
            reason = f"its draft model's {_UNREADABLE}"
        elif not weights.startswith(PRIVATE):
            logger.info("kvpool namespace %s is shared by engines with weights %r", name, weights)
            return
        elif is_first:
            reason = f"its {_UNREADABLE}"
        elif self._key in self._names:
            reason = "its own caches are out of date. Reset the encoder and prefix caches."
        else:
            reason = (
                "the weights changed. To share it, give the weights a new version name, and reset "
                "the encoder and prefix caches."
            )
        logger.warning("kvpool namespace %s is private to this engine, since %s", name, reason)

    def _leave_if_stale(self, cache: _LocalCache) -> None:
        """What was saved under the private name while a cache was stale must not be loaded now."""
        if cache.is_stale:
            self._private_name = _new_private_name()

    def _update_key(self, ranks: Sequence[RankInfo]) -> _WeightsKey:
        """Notices a change of weights since the last probe, and returns their key."""
        readable = [rank.weights for rank in ranks if rank.weights]
        is_unreadable = len(readable) < len(ranks)
        is_partly_hidden = not all(weights.is_whole for weights in readable)
        if (self.had_worker_call and is_unreadable) or (self._had_update_call and is_partly_hidden):
            self._unseen_updates += 1
        experts = self._experts.number(_experts_of(readable), self._had_update_call)
        self.had_worker_call = self._had_update_call = False

        key = (self._unseen_updates, experts, *(_digest(rank.weights) for rank in ranks))
        has_changed = key != self._key
        if has_changed:
            self._key = key
            self._private_name = _new_private_name()
        for cache in (self._kv_cache, self._encoder_cache):
            cache.is_stale |= has_changed and cache.predates_call
            cache.predates_call = False
        return key


def _experts_of(ranks: Iterable[LiveWeights | None]) -> frozenset[tuple[str, str]]:
    return frozenset(expert for weights in ranks if weights for expert in weights.experts)


def _digest(weights: LiveWeights | None) -> str | None:
    return weights.digest if weights else None


def _new_private_name() -> str:
    return f"{PRIVATE} {secrets.token_hex(16)}"
