"""The Watch RPC: one bounded log of what came and went, which each watcher reads at its own pace.

The master keeps nothing for a watcher, so a slow one costs it nothing.
"""

import struct
from collections.abc import Callable, Iterator

import numpy as np

from kvpool_client._common.protocol.constants import KEY, MAX_BATCH_REQUESTS
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import checks
from kvpool_server.master._table import Table
from kvpool_server.master.cluster.nodes import TICK_S

MAX_LOG_BYTES, MAX_LOG_PIECES = 32 << 20, 1 << 16
# Recording stops when nobody has asked for this long.
IDLE_S = 60.0
_PIECE_KEYS = 1 << 14
_REPLY_BYTES, _REPLY_PIECES = 1 << 20, 4096
_CURSOR = struct.Struct("<QQ")  # The log's id, and the number of the next piece.
_CHANGE = np.dtype([("namespace", "<u8", 2), ("key", KEY), ("outcome", "u1")])


class ChangeLog:
    def __init__(self, table: Table, log_id: int) -> None:
        self._table, self._id = table, log_id
        # By number: a namespace id, and a WatchReply with only changes. Joined, they are one reply.
        self._pieces: dict[int, tuple[bytes, bytes]] = {}
        self._end = self._size_bytes = 0
        self._record_for_s = 0.0

    def tick(self) -> None:
        if self._record_for_s > 0:
            self._collect()
            self._record_for_s -= TICK_S
            if self._record_for_s <= 0:
                self._table.record_changes(False)
                self._pieces, self._size_bytes = {}, 0
                self._end += 1  # No cursor from before the gap is good after it.

    def note_cleared(self, namespace_id: bytes) -> None:
        if self._record_for_s > 0:
            self._collect()
            self._append(pb.Changes(namespace_id=namespace_id, cleared=True))

    def read(
        self, request: pb.WatchRequest, is_rebuilding: Callable[[], bool]
    ) -> tuple[bytes, pb.WatchReply]:
        """The reply in two parts: its changes as bytes, and the rest."""
        _check(request)
        if self._record_for_s <= 0:
            self._table.record_changes(True)
        self._record_for_s = IDLE_S
        log_id, number = _CURSOR.unpack(request.cursor) if request.cursor else (None, 0)
        if log_id != self._id or not (number in self._pieces or number == self._end):
            if request.cursor and is_rebuilding():  # Its lookups would miss returning blocks.
                return b"", pb.WatchReply(cursor=request.cursor)
            return b"", pb.WatchReply(cursor=_CURSOR.pack(self._id, self._end), resynchronise=True)
        wanted, changes = set(request.namespace_ids), bytearray()
        end = min(self._end, number + _REPLY_PIECES)
        while number < end and len(changes) < _REPLY_BYTES:
            namespace_id, piece = self._pieces[number]
            if not wanted or namespace_id in wanted:
                changes += piece
            number += 1
        rest = pb.WatchReply(cursor=_CURSOR.pack(self._id, number), has_more=number < self._end)
        return bytes(changes), rest

    def _collect(self) -> None:
        for changes in _by_namespace(self._table.take_changes()):
            self._append(changes)

    def _append(self, changes: pb.Changes) -> None:
        piece = pb.WatchReply(changes=[changes]).SerializeToString()
        self._pieces[self._end] = changes.namespace_id, piece
        self._end += 1
        self._size_bytes += len(piece)
        while self._size_bytes > MAX_LOG_BYTES or len(self._pieces) > MAX_LOG_PIECES:
            self._size_bytes -= len(self._pieces.pop(self._end - len(self._pieces))[1])


def _by_namespace(packed: bytes) -> Iterator[pb.Changes]:
    if not len(changes := np.frombuffer(packed, _CHANGE)):
        return
    order = np.lexsort(changes["namespace"].T)  # It is stable.
    low, high = (column[order] for column in changes["namespace"].T)
    for rows in np.split(
        order, 1 + np.flatnonzero((low[1:] != low[:-1]) | (high[1:] != high[:-1]))
    ):
        for start in range(0, len(rows), _PIECE_KEYS):
            some = rows[start : start + _PIECE_KEYS]
            yield pb.Changes(
                namespace_id=changes["namespace"][some[0]].tobytes(),
                keys=changes["key"][some].tobytes(),
                outcomes=changes["outcome"][some].tobytes(),
            )


def _check(request: pb.WatchRequest) -> None:
    checks.check_wait(request.wait_ms)
    if len(request.cursor) not in (0, _CURSOR.size):
        raise checks.BadRequest("cursor must be empty, or that of an earlier reply")
    checks.check_namespace_ids(request.namespace_ids, MAX_BATCH_REQUESTS)
