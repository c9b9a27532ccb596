"""A segment's ledger: the list of its blocks, built from the log that its masters send.

A new master rebuilds its index from the ledgers.
"""

from collections.abc import Iterator
from typing import Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from kvpool_client._common.protocol.constants import MAX_DESCRIBED, RECORD
from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb

# Records are kept as rows of uint64, which numpy moves several times faster than named fields.
_WORDS_PER_RECORD = RECORD.itemsize // 8
_CHUNK_RECORDS = 1 << 13

_Message = TypeVar("_Message", pb.Namespace, pb.Pauses, pb.PurgeRecord)


class LedgerStore(Protocol):
    """Durable storage for a ledger, as a list of updates that rebuild it when applied in order."""

    is_stale: bool  # An update was lost, and the next start may read the older state.

    def read(self) -> list[pb.Orders]:
        """Return every update, oldest first."""

    def append(self, update: pb.Orders) -> None:
        """Add one update at the end."""

    def rewrite(self, updates: Iterator[pb.Orders]) -> None:
        """Replace all the updates with these."""


class Ledger:
    """The blocks in one segment, with the purges, pauses and namespaces that a new master needs.

    New records are appended to a backlog. It is merged into the rows once it is longer than both
    the rows and `min_backlog_records`, so that the cost for each record stays low.
    """

    def __init__(
        self, store: LedgerStore | None = None, min_backlog_records: int = 1 << 16
    ) -> None:
        self._store = store
        self._min_backlog_records = min_backlog_records
        self._rows: npt.NDArray[np.uint64] = np.empty((0, _WORDS_PER_RECORD), np.uint64)
        self._backlog = bytearray()  # Records that are newer than the rows.
        self._purges: dict[int, pb.PurgeRecord] = {}
        self._forgotten_to = 0  # Purges up to this number are no longer kept.
        self.pauses = pb.Pauses()
        self._namespaces: dict[NamespaceId, pb.Namespace] = {}
        # The first 8 bytes of each namespace id in the rows, or None if the rows have changed.
        self._used_prefixes: set[bytes] | None = None
        if store:
            for update in store.read():
                self._apply(update)
            store.rewrite(self._snapshot())

    @property
    def purges(self) -> pb.Purges:
        return pb.Purges(records=self._purges.values(), forgotten_to=self._forgotten_to)

    @property
    def is_stale(self) -> bool:
        return bool(self._store and self._store.is_stale)

    def record(self, orders: pb.Orders) -> None:
        """Apply the parts of the orders that a ledger keeps, and append them to the store."""
        update = pb.Orders(records=orders.records, purges=orders.purges)
        update.namespaces.extend(x for x in orders.namespaces if x.id not in self._namespaces)
        if orders.pauses.number > self.pauses.number:
            update.pauses.CopyFrom(orders.pauses)
        if not (
            update.records or update.purges.records or update.namespaces or update.pauses.number
        ):
            return
        self._apply(update)
        if self._store:
            self._store.append(update)
        if len(self._backlog) // RECORD.itemsize > max(len(self._rows), self._min_backlog_records):
            self._compact()
            if self._store:
                self._store.rewrite(self._snapshot())

    def inventory(self) -> Iterator[bytes]:
        """Return the records as they are now, in chunks that split no block."""
        self._compact()
        return _chunks(self._rows)

    def keep_used_namespaces(self) -> list[pb.Namespace]:
        """Forget the namespaces that have no block here, and return the rest.

        Call it only between sessions, since a master describes each namespace once in a session.
        """
        self._compact()
        if self._used_prefixes is None:  # Cached: a node with no master calls ten times a second.
            self._used_prefixes = {word.tobytes() for word in np.unique(self._rows[:, 0])}
        self._namespaces = {
            id_: x for id_, x in self._namespaces.items() if id_[:8] in self._used_prefixes
        }
        return list(self._namespaces.values())

    def _apply(self, update: pb.Orders) -> None:
        records = update.records
        self._backlog += records[: len(records) - len(records) % RECORD.itemsize]
        for namespace in update.namespaces:
            self._namespaces[NamespaceId(namespace.id)] = _copy_of(namespace)
            if len(self._namespaces) > MAX_DESCRIBED:
                oldest_id = next(iter(self._namespaces))
                del self._namespaces[oldest_id]
        if update.pauses.number:
            self.pauses = _copy_of(update.pauses)
        for purge in update.purges.records:
            self._purges[purge.number] = _copy_of(purge)
        if update.purges.forgotten_to > self._forgotten_to:
            self._forgotten_to = update.purges.forgotten_to
            self._purges = {n: p for n, p in self._purges.items() if n > self._forgotten_to}

    def _compact(self) -> None:
        """Merge the backlog into the rows: keep each offset's last record, unless it is a free.

        The records that remain keep their order.
        """
        if not self._backlog:
            return
        backlog = np.frombuffer(self._backlog, np.uint64)
        self._backlog = bytearray()
        rows = np.concatenate([self._rows, backlog.reshape(-1, _WORDS_PER_RECORD)])
        records = rows.reshape(-1).view(RECORD)
        # np.unique finds each offset's first index, so search from the end to get its last.
        _, from_end = np.unique(records["offset"][::-1], return_index=True)
        last = np.sort(len(rows) - 1 - from_end)
        is_commit = records["write_id"][last] != 0  # A free has the write id 0.
        self._rows = rows.take(last[is_commit], axis=0)
        self._used_prefixes = None

    def _snapshot(self) -> Iterator[pb.Orders]:
        """Yield updates that rebuild the present state."""
        yield pb.Orders(
            purges=self.purges, pauses=self.pauses, namespaces=self._namespaces.values()
        )
        for chunk in self.inventory():
            yield pb.Orders(records=chunk)


def _copy_of(message: _Message) -> _Message:
    """Copy part of the orders. The original would keep the whole of them in memory."""
    return type(message).FromString(message.SerializeToString())


def _chunks(rows: npt.NDArray[np.uint64]) -> Iterator[bytes]:
    extent_numbers = rows.reshape(-1).view(RECORD)["extent"]
    start = 0
    while start < len(rows):
        end = start + _CHUNK_RECORDS
        # A block has a record for each extent, numbered from 0. Extend the chunk to the next 0.
        following = np.append(extent_numbers[end : end + _CHUNK_RECORDS], 0)
        end += int(following.argmin())
        yield rows[start:end].tobytes()
        start = end
