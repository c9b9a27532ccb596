"""Publishes the pool's blocks in the engine's stream, and remembers which its readers know of."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, KVEventBatch

from kvpool_client._vllm_compat.engine import wrap
from kvpool_client.vllm._cache_groups import Group
from kvpool_client.vllm._events import messages
from kvpool_client.vllm._events.messages import StoredRun

# Past this many in a cache group, the least recently offered are announced as removed.
MAX_BLOCKS = 1 << 18

Page = OrderedDict[bytes, bytes]  # Block hashes by key, the least recently offered first.


class PublishedBlocks:
    """For one thread. It publishes directly, since an idle engine would not call `take_events`."""

    def __init__(self, publisher: Any, cache_manager: Any) -> None:
        self._publish, self._cache_manager = publisher.publish, cache_manager
        self._pages: dict[bytes, tuple[Group, Page]] = {}  # By namespace.
        # Readers forget every medium at vLLM's own AllBlocksCleared. The lock puts that wholly
        # before or after each of our batches, and the flag tells which.
        self._lock = threading.Lock()
        self._was_cleared = False
        wrap(publisher, "publish", self._publish_for_vllm)

    def known(self) -> dict[bytes, Collection[bytes]]:
        """The keys that readers know of, by namespace."""
        with self._lock:
            self._forget_if_cleared()
        return {namespace_id: page for namespace_id, (_, page) in self._pages.items() if page}

    def add(self, span: StoredRun, news: Collection[bytes]) -> None:
        """Announce the span's blocks that have these keys. Each run of them names its parent."""
        runs = itertools.groupby(range(len(span.keys)), lambda row: span.keys[row] in news)
        rows = [list(run) for is_news, run in runs if is_news]
        events = [messages.stored(span, range(r[0], r[-1] + 1), self._cache_manager) for r in rows]
        with self._lock:
            self._forget_if_cleared()
            self._send(events)
        _, page = self._pages.setdefault(span.namespace_id, (span.group, Page()))
        # Tails first, so that they are withdrawn first.
        for key, block_hash in zip(span.keys[::-1], span.hashes[::-1], strict=True):
            if key in news or key in page:
                page[key] = block_hash
                page.move_to_end(key)
        self.remove(span.namespace_id, itertools.islice(page, max(0, len(page) - MAX_BLOCKS)))

    def remove(self, namespace_id: bytes, keys: Iterable[bytes]) -> None:
        group, page = self._pages[namespace_id]
        if hashes := [page.pop(key) for key in list(keys)]:
            self._send([messages.removed(hashes, group)])
        if not page:
            del self._pages[namespace_id]

    def _send(self, events: list[Any]) -> None:
        if events:
            self._publish(KVEventBatch(ts=time.time(), events=events))

    def _forget_if_cleared(self) -> None:
        if self._was_cleared:
            self._pages, self._was_cleared = {}, False

    def _publish_for_vllm(self, publish: Any) -> None:
        if AllBlocksCleared not in map(type, publish.args[0].events):
            publish()
            return
        with self._lock:
            self._was_cleared = True
            publish()
