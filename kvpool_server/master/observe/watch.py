"""The change log behind the Watch RPC: which keys entered and left the pool.

There is one bounded log, which each watcher reads at its own pace with a cursor. The master keeps
nothing for a watcher, so a slow one costs it nothing.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kvpool_client._common.protocol.constants import KEY, MAX_BATCH_REQUESTS
from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master import checks
from kvpool_server.master._table import Table
from kvpool_server.master.cluster.segments import TICK_S
from kvpool_server.validation import BadRequest, check_namespace_ids

IDLE_S = 60.0  # Recording stops when no watcher has called for this long.
_CURSOR = struct.Struct("<QQ")  # The log's id, and the number of the next chunk.
# One change, as the table packs it. The namespace id is two integers here, so that numpy sorts it.
_CHANGE = np.dtype([("namespace", "<u8", 2), ("key", KEY), ("outcome", "u1")])


@dataclass(frozen=True)
class ChangeLogLimits:
    """The largest sizes of the whole log, of one chunk, and of one reply."""

    log_bytes: int = 32 << 20
    log_chunks: int = 1 << 16
    chunk_keys: int = 1 << 14
    reply_bytes: int = 1 << 20  # A reply ends with the chunk that reaches this.
    reply_chunks: int = 4096


class ChangeLog:
    """A log of numbered chunks, each with some changes in one namespace.

    A chunk is stored as a serialised WatchReply that has only `changes`. Protobuf merges messages
    that are concatenated, so a reply is made by joining chunks, with no encoding for each watcher.
    """

    def __init__(self, table: Table, log_id: int, limits: ChangeLogLimits) -> None:
        self._table = table
        self._id = log_id
        self._limits = limits
        self._chunks: dict[int, tuple[NamespaceId, bytes]] = {}  # By number.
        self._next_number = 0
        self._size_bytes = 0
        self._record_for_s = 0.0

    def tick(self) -> None:
        """Collect the table's latest changes, and stop recording if no watcher is left."""
        if self._record_for_s > 0:
            self._collect()
            self._record_for_s -= TICK_S
            if self._record_for_s <= 0:
                self._table.record_changes(False)
                self._chunks = {}
                self._size_bytes = 0
                self._next_number += 1  # So that no cursor from before the gap is valid after it.

    def on_namespace_purged(self, namespace_id: NamespaceId) -> None:
        if self._record_for_s > 0:
            self._collect()
            self._append(pb.Changes(namespace_id=namespace_id, cleared=True))

    def read(
        self, request: pb.WatchRequest, is_rebuilding: Callable[[], bool]
    ) -> tuple[bytes, pb.WatchReply]:
        """Answer a watcher, in two parts: the serialised changes, and the reply's other fields."""
        _check_request(request)
        if self._record_for_s <= 0:
            self._table.record_changes(True)
        self._record_for_s = IDLE_S
        log_id, number = _CURSOR.unpack(request.cursor) if request.cursor else (None, 0)
        is_valid = log_id == self._id and (number in self._chunks or number == self._next_number)
        if not is_valid:
            # A watcher resynchronises by lookups, which would miss blocks that are about to return.
            if request.cursor and is_rebuilding():
                return b"", pb.WatchReply(cursor=request.cursor)
            return b"", pb.WatchReply(cursor=self._cursor(self._next_number), resynchronise=True)
        wanted_ids = set(request.namespace_ids)
        changes = bytearray()
        end = min(self._next_number, number + self._limits.reply_chunks)
        while number < end and len(changes) < self._limits.reply_bytes:
            namespace_id, chunk = self._chunks[number]
            if not wanted_ids or namespace_id in wanted_ids:
                changes += chunk
            number += 1
        rest = pb.WatchReply(cursor=self._cursor(number), has_more=number < self._next_number)
        return bytes(changes), rest

    def _cursor(self, number: int) -> bytes:
        return _CURSOR.pack(self._id, number)

    def _collect(self) -> None:
        for changes in _split_by_namespace(self._table.take_changes(), self._limits.chunk_keys):
            self._append(changes)

    def _append(self, changes: pb.Changes) -> None:
        chunk = pb.WatchReply(changes=[changes]).SerializeToString()
        self._chunks[self._next_number] = NamespaceId(changes.namespace_id), chunk
        self._next_number += 1
        self._size_bytes += len(chunk)
        limits = self._limits
        while self._size_bytes > limits.log_bytes or len(self._chunks) > limits.log_chunks:
            _, oldest = self._chunks.pop(self._next_number - len(self._chunks))
            self._size_bytes -= len(oldest)


def _split_by_namespace(packed: bytes, max_keys: int) -> Iterator[pb.Changes]:
    """Group the table's packed changes by namespace, keeping their order within each."""
    changes = np.frombuffer(packed, _CHANGE)
    if not len(changes):
        return
    order = np.lexsort(changes["namespace"].T)  # The sort is stable.
    low, high = (column[order] for column in changes["namespace"].T)
    group_starts = 1 + np.flatnonzero((low[1:] != low[:-1]) | (high[1:] != high[:-1]))
    for group in np.split(order, group_starts):
        for start in range(0, len(group), max_keys):
            rows = group[start : start + max_keys]
            yield pb.Changes(
                namespace_id=changes["namespace"][rows[0]].tobytes(),
                keys=changes["key"][rows].tobytes(),
                outcomes=changes["outcome"][rows].tobytes(),
            )


def _check_request(request: pb.WatchRequest) -> None:
    checks.check_wait(request.wait_ms)
    if len(request.cursor) not in (0, _CURSOR.size):
        raise BadRequest("cursor must be empty, or that of an earlier reply")
    check_namespace_ids(request.namespace_ids, MAX_BATCH_REQUESTS)
