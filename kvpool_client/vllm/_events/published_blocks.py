"""Publishes KV events, and remembers which of the pool's blocks the readers have been told of."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any

from vllm.distributed.kv_events import KVEventBatch

from kvpool_client._common.protocol.identifiers import BlockHash, NamespaceId
from kvpool_client._vllm_compat.cleared_events import patch_cleared_events
from kvpool_client._vllm_compat.interfaces import KVCacheManager
from kvpool_client.vllm._cache_groups import CacheGroup
from kvpool_client.vllm._events.messages import BlockRun, removed_event, stored_event

_HashesByKey = OrderedDict[bytes, BlockHash]  # The least recently saved come first.


class PublishedBlocks:
    """The blocks that have been published as stored and not yet as removed. For one thread."""

    def __init__(self, publisher: Any, cache_manager: KVCacheManager, max_blocks: int) -> None:
        """`publisher` is vLLM's. Past `max_blocks` in a namespace, the oldest are removed."""
        self._publish = publisher.publish  # As it is before the patch.
        self._cache_manager = cache_manager
        self._max_blocks = max_blocks
        self._namespaces: dict[NamespaceId, tuple[CacheGroup, _HashesByKey]] = {}
        # Readers forget every medium at vLLM's own AllBlocksCleared. The lock puts that wholly
        # before or after each of our batches, and the flag tells which.
        self._lock = threading.Lock()
        self._was_cleared = False
        patch_cleared_events(publisher, self._publish_cleared)

    def keys_by_namespace(self) -> dict[NamespaceId, Collection[bytes]]:
        with self._lock:
            self._forget_if_cleared()
        return {id_: hashes for id_, (_, hashes) in self._namespaces.items() if hashes}

    def add(self, run: BlockRun, new_keys: Collection[bytes]) -> None:
        """Publishes the run's blocks that have these keys, with an event for each stretch."""
        events = []
        for is_new, group in itertools.groupby(enumerate(run.keys), lambda x: x[1] in new_keys):
            if is_new:
                rows = [row for row, _ in group]
                events.append(stored_event(run, range(rows[0], rows[-1] + 1), self._cache_manager))
        with self._lock:
            self._forget_if_cleared()
            self._send(events)
        _, hashes = self._namespaces.setdefault(run.namespace_id, (run.group, _HashesByKey()))
        # Tails first, so that they are removed first.
        for key, block_hash in zip(run.keys[::-1], run.hashes[::-1], strict=True):
            if key in new_keys or key in hashes:
                hashes[key] = block_hash
                hashes.move_to_end(key)
        excess = max(0, len(hashes) - self._max_blocks)
        self.remove(run.namespace_id, itertools.islice(hashes, excess))

    def remove(self, namespace_id: NamespaceId, keys: Iterable[bytes]) -> None:
        group, hashes = self._namespaces[namespace_id]
        if removed := [hashes.pop(key) for key in list(keys)]:
            self._send([removed_event(removed, group)])
        if not hashes:
            del self._namespaces[namespace_id]

    def _send(self, events: list[Any]) -> None:
        if events:
            self._publish(KVEventBatch(ts=time.time(), events=events))

    def _forget_if_cleared(self) -> None:
        if self._was_cleared:
            self._namespaces = {}
            self._was_cleared = False

    def _publish_cleared(self, publish: Callable[[], None]) -> None:
        """Runs in the scheduler's thread."""
        with self._lock:
            self._was_cleared = True
            publish()
