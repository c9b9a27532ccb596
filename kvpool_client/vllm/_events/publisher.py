"""Keeps the engine's KV event stream true to the pool, from a thread of its own.

A finished save and a removal in the master's watch reach an engine in no certain order. So each is
only a reason to ask the master about those keys, and one thread asks and publishes in turn.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import KEY
from kvpool_client._common.protocol.messages import marking
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.vllm._events.messages import StoredRun
from kvpool_client.vllm._events.published_blocks import PublishedBlocks
from kvpool_client.vllm._namespace.tracker import GroupNamespace
from kvpool_client.vllm._scheduler.reports import Report
from kvpool_client.vllm._scheduler.request_state import RequestState
from kvpool_client.vllm._scheduler.saves import SaveSpec

logger = logging.getLogger(__name__)

_WATCH_S = 0.5
_MAX_WAITING_SPANS = 4096
_KEYS_PER_CALL = 1 << 14
_ABSENT = marking(pb.ABSENT)


class KVEventPublisher:
    def __init__(self, settings: Settings, publisher: Any, cache_manager: Any) -> None:
        # Not the saves' connection, since a call that fails there ends their reservations.
        self._master = MasterClient(settings)
        self._ledger = PublishedBlocks(publisher, cache_manager)
        self._saving: dict[Report, list[StoredRun]] = {}
        self._saved: deque[StoredRun] = deque(maxlen=_MAX_WAITING_SPANS)
        self._namespace_ids: Sequence[bytes] = ()
        self._cursor, self._watch_at = b"", 0.0
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="kvpool-events", daemon=True)
        self._thread.start()

    # The scheduler's thread.

    def use(self, shelves: Sequence[GroupNamespace]) -> None:
        """Blocks of any other namespace are no use to this engine, and are withdrawn."""
        self._namespace_ids = [shelf.namespace.id for shelf in shelves]
        self._wake.set()

    def follow(self, tracked: RequestState, offers: Sequence[SaveSpec]) -> None:
        for offer in offers:
            group, request, blocks = offer.shelf.group, tracked.request, offer.span
            before = range(blocks.start - 1, blocks.start)
            parent = group.hashes(request, before)[0] if blocks.start else None
            hashes = group.hashes(request, blocks)
            place = (request, group, offer.shelf.namespace.id, blocks.start)
            span = StoredRun(*place, parent, hashes, _unpack(tracked.keys(hashes)))
            self._saving.setdefault(tracked.report, []).append(span)

    def settle(self, report: Report) -> None:
        """A request's saves can end in any order, and readers need parents first."""
        if not report.open_offers and (spans := self._saving.pop(report, None)):
            self._saved.extend(spans)
            self._wake.set()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._master.close()
        self._thread.join(_WATCH_S)

    # Its own thread.

    def _run(self) -> None:
        while not self._closing:
            self._wake.clear()
            try:
                self._work()
            except Exception as error:
                if not (isinstance(error, PoolUnavailable) or self._closing):
                    logger.exception("kvpool could not publish KV events")
                time.sleep(_WATCH_S)
                continue
            has_blocks = bool(self._ledger.known())
            self._wake.wait(self._watch_at - time.monotonic() if has_blocks else None)

    def _work(self) -> None:
        for namespace_id, keys in self._ledger.known().items():
            if namespace_id not in self._namespace_ids:
                self._ledger.remove(namespace_id, keys)
        spans = [self._saved.popleft() for _ in range(len(self._saved))]
        for namespace_id in self._namespace_ids:
            self._announce(namespace_id, [s for s in spans if s.namespace_id == namespace_id])
        if time.monotonic() >= self._watch_at:
            self._watch()

    def _announce(self, namespace_id: bytes, spans: list[StoredRun]) -> None:
        known = self._ledger.known().get(namespace_id, ())
        news = {key for span in spans for key in span.keys if key not in known}
        news.difference_update(self._missing(namespace_id, list(news)))
        for span in spans:
            self._ledger.add(span, news)
            news.difference_update(span.keys)

    def _watch(self) -> None:
        if not (known := self._ledger.known()):
            self._cursor = b""
            return
        request = pb.WatchRequest(cursor=self._cursor, namespace_ids=known)
        reply = self._master.watch(request)
        gone: dict[bytes, set[bytes]] = {namespace_id: set() for namespace_id in known}
        for changes in reply.changes:
            keys = _unpack(changes.keys)
            gone[changes.namespace_id].update(compress(keys, changes.outcomes.translate(_ABSENT)))
        cleared = {changes.namespace_id for changes in reply.changes if changes.cleared}
        for namespace_id, page in known.items():
            doubts_all = reply.resynchronise or namespace_id in cleared
            doubted = page if doubts_all else filter(page.__contains__, gone[namespace_id])
            self._ledger.remove(namespace_id, self._missing(namespace_id, list(doubted)))
        self._cursor = reply.cursor
        self._watch_at = 0.0 if reply.has_more else time.monotonic() + _WATCH_S

    def _missing(self, namespace_id: bytes, keys: list[bytes]) -> list[bytes]:
        """Asks by a commit without tickets, since a lookup would count in the pool's hit rate."""
        missing: list[bytes] = []
        for start in range(0, len(keys), _KEYS_PER_CALL):
            some = keys[start : start + _KEYS_PER_CALL]
            commit = pb.Commit(write_ids=bytes(8 * len(some)), written=bytes(len(some)))
            request = pb.Request(namespace_id=namespace_id, keys=b"".join(some), commit=commit)
            (reply,) = self._master.exchange([request])
            missing += compress(some, map(pb.PRESENT.__ne__, reply.outcomes))
        return missing


def _unpack(keys: bytes) -> list[bytes]:
    return list(np.frombuffer(keys, KEY).tolist())
