"""The thread that publishes the pool's blocks in an engine's KV event stream.

The end of a save and a removal in the master's Watch reach an engine in no certain order. So
the thread publishes neither as it is. It asks the master about those keys, and publishes that.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import KEY
from kvpool_client._common.protocol.identifiers import BlockHash, NamespaceId, PackedKeys
from kvpool_client._common.protocol.messages import marking
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._engine.save_report import SaveReport
from kvpool_client._engine.saves import SaveSpec
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._vllm_compat.interfaces import KVCacheManager, Request
from kvpool_client.vllm._cache_groups import CacheGroup
from kvpool_client.vllm._events.messages import BlockRun
from kvpool_client.vllm._events.published_blocks import PublishedBlocks
from kvpool_client.vllm._options import Options

logger = logging.getLogger(__name__)

_MAX_QUEUED_RUNS = 4096
_KEYS_PER_CALL = 1 << 14
_ABSENT = marking(pb.ABSENT)


class KVEventPublisher:
    """Publishes the blocks that this engine saves, and their removal when they leave the pool."""

    def __init__(self, options: Options, publisher: Any, cache_manager: KVCacheManager) -> None:
        # Not the saves' connection, since a call that fails there ends their reservations.
        self._master = MasterClient(options.settings)
        self._interval_s = options.limits.event_interval_s
        self._published = PublishedBlocks(
            publisher, cache_manager, options.limits.max_published_blocks
        )
        self._saving: dict[SaveReport, list[BlockRun]] = {}
        self._saved: deque[BlockRun] = deque(maxlen=_MAX_QUEUED_RUNS)
        self._namespace_ids: Sequence[NamespaceId] = ()
        self._cursor = b""  # Of the Watch.
        self._next_watch_s = 0.0
        self._wake = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="kvpool-events", daemon=True)
        self._thread.start()

    # These run in the scheduler's thread.

    def set_namespaces(self, namespace_ids: Sequence[NamespaceId]) -> None:
        """The blocks of any other namespace are published as removed."""
        self._namespace_ids = namespace_ids
        self._wake.set()

    def on_save_start(
        self,
        report: SaveReport,
        request: Request,
        group: CacheGroup,
        spec: SaveSpec,
        keys_of: Callable[[list[BlockHash]], PackedKeys],
    ) -> None:
        first = spec.positions.start
        parent = group.hashes(request, range(first - 1, first))[0] if first else None
        hashes = group.hashes(request, spec.positions)
        keys = _unpack(keys_of(hashes))
        run = BlockRun(request, group, spec.namespace_id, first, parent, hashes, keys)
        self._saving.setdefault(report, []).append(run)

    def on_save_end(self, report: SaveReport) -> None:
        """Waits for a request's last save: they end in any order, and parents must go first."""
        if not report.pending_blocks and (runs := self._saving.pop(report, None)):
            self._saved.extend(runs)
            self._wake.set()

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._master.close()
        self._thread.join(self._interval_s)

    # These run in its own thread.

    def _run(self) -> None:
        while not self._is_closing:
            self._wake.clear()
            try:
                self._publish_changes()
            except Exception as error:
                if not (isinstance(error, PoolUnavailable) or self._is_closing):
                    logger.exception("kvpool could not publish KV events")
                time.sleep(self._interval_s)
                continue
            has_blocks = bool(self._published.keys_by_namespace())
            self._wake.wait(self._next_watch_s - time.monotonic() if has_blocks else None)

    def _publish_changes(self) -> None:
        for namespace_id, keys in self._published.keys_by_namespace().items():
            if namespace_id not in self._namespace_ids:
                self._published.remove(namespace_id, keys)
        runs = [self._saved.popleft() for _ in range(len(self._saved))]
        for namespace_id in self._namespace_ids:
            self._publish_stored(namespace_id, [r for r in runs if r.namespace_id == namespace_id])
        if time.monotonic() >= self._next_watch_s:
            self._publish_removed()

    def _publish_stored(self, namespace_id: NamespaceId, runs: list[BlockRun]) -> None:
        published = self._published.keys_by_namespace().get(namespace_id, ())
        new_keys = {key for run in runs for key in run.keys if key not in published}
        new_keys.difference_update(self._missing(namespace_id, list(new_keys)))
        for run in runs:
            self._published.add(run, new_keys)
            new_keys.difference_update(run.keys)

    def _publish_removed(self) -> None:
        if not (published := self._published.keys_by_namespace()):
            self._cursor = b""
            return
        reply = self._master.watch(pb.WatchRequest(cursor=self._cursor, namespace_ids=published))
        removed: dict[bytes, set[bytes]] = {namespace_id: set() for namespace_id in published}
        for changes in reply.changes:
            is_removed = changes.outcomes.translate(_ABSENT)
            removed[changes.namespace_id].update(compress(_unpack(changes.keys), is_removed))
        cleared = {changes.namespace_id for changes in reply.changes if changes.cleared}
        for namespace_id, keys in published.items():
            if reply.resynchronise or namespace_id in cleared:
                to_check = list(keys)
            else:
                to_check = [key for key in removed[namespace_id] if key in keys]
            self._published.remove(namespace_id, self._missing(namespace_id, to_check))
        self._cursor = reply.cursor
        self._next_watch_s = 0.0 if reply.has_more else time.monotonic() + self._interval_s

    def _missing(self, namespace_id: NamespaceId, keys: list[bytes]) -> list[bytes]:
        """Those of these keys that the pool lacks.

        It asks by a commit without tickets, since a lookup would count in the pool's hit rate.
        """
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
