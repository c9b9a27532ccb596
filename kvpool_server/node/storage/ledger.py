"""What a segment holds, as its masters have told it. A new master rebuilds its index from this."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import numpy.typing as npt

from kvpool_client._common.protocol.constants import MAX_DESCRIBED, RECORD
from kvpool_client._proto import kvpool_pb2 as pb

# Rows of plain words move several times faster than rows with named fields.
_WORDS = RECORD.itemsize // 8
_CHUNK_RECORDS = 1 << 13


class Mirror(Protocol):
    """A copy that outlives the process. Its entries, replayed in order, give the ledger back."""

    is_stale: bool  # A later start may read an old state.

    def read(self) -> list[pb.Orders]: ...

    def append(self, entry: pb.Orders) -> None: ...

    def rewrite(self, entries: Iterator[pb.Orders]) -> None: ...


class Ledger:
    def __init__(self, mirror: Mirror | None = None, least_backlog: int = 1 << 16) -> None:
        self._mirror, self._least_backlog = mirror, least_backlog
        self._rows: npt.NDArray[np.uint64] = np.empty((0, _WORDS), np.uint64)
        self._backlog = bytearray()  # Records that are newer than the rows.
        self._purges: dict[int, pb.PurgeRecord] = {}
        self._forgotten_to = 0
        self.pauses = pb.Pauses()
        self._namespaces: dict[bytes, pb.Namespace] = {}
        self._used: set[bytes] | None = None  # Half of each namespace id in the rows, if known.
        if mirror:
            for entry in mirror.read():
                self._take(entry)
            mirror.rewrite(self._entries())

    @property
    def purges(self) -> pb.Purges:
        return pb.Purges(records=self._purges.values(), forgotten_to=self._forgotten_to)

    @property
    def is_stale(self) -> bool:
        return bool(self._mirror and self._mirror.is_stale)

    def record(self, orders: pb.Orders) -> None:
        entry = pb.Orders(records=orders.records, purges=orders.purges)
        entry.namespaces.extend(x for x in orders.namespaces if x.id not in self._namespaces)
        if orders.pauses.number > self.pauses.number:
            entry.pauses.CopyFrom(orders.pauses)
        if not (entry.records or entry.purges.records or entry.namespaces or entry.pauses.number):
            return
        self._take(entry)
        if self._mirror:
            self._mirror.append(entry)
        if len(self._backlog) // RECORD.itemsize > max(len(self._rows), self._least_backlog):
            self._settle()
            if self._mirror:
                self._mirror.rewrite(self._entries())

    def inventory(self) -> Iterator[bytes]:
        """The records as they stand now, in chunks that split no block."""
        self._settle()
        return _chunks(self._rows)

    def keep_used_namespaces(self) -> list[pb.Namespace]:
        """Only between streams, since each stream describes a namespace once."""
        self._settle()
        if self._used is None:  # A node with no master asks ten times a second.
            self._used = {word.tobytes() for word in np.unique(self._rows[:, 0])}
        self._namespaces = {id_: x for id_, x in self._namespaces.items() if id_[:8] in self._used}
        return list(self._namespaces.values())

    def _take(self, entry: pb.Orders) -> None:
        records = entry.records
        self._backlog += records[: len(records) - len(records) % RECORD.itemsize]
        for namespace in entry.namespaces:
            self._namespaces[namespace.id] = pb.Namespace.FromString(namespace.SerializeToString())
            if len(self._namespaces) > MAX_DESCRIBED:
                del self._namespaces[next(iter(self._namespaces))]
        if entry.pauses.number:
            self.pauses = pb.Pauses.FromString(entry.pauses.SerializeToString())
        for purge in entry.purges.records:
            self._purges[purge.number] = pb.PurgeRecord.FromString(purge.SerializeToString())
        if entry.purges.forgotten_to > self._forgotten_to:
            self._forgotten_to = entry.purges.forgotten_to
            self._purges = {n: p for n, p in self._purges.items() if n > self._forgotten_to}

    def _settle(self) -> None:
        """Keep the last record at each offset, in their order, unless it is a free."""
        if not self._backlog:
            return
        backlog, self._backlog = np.frombuffer(self._backlog, np.uint64), bytearray()
        rows = np.concatenate([self._rows, backlog.reshape(-1, _WORDS)])
        records = rows.reshape(-1).view(RECORD)
        _, from_end = np.unique(records["offset"][::-1], return_index=True)
        last = np.sort(len(rows) - 1 - from_end)
        self._rows = rows.take(last[records["write_id"][last] != 0], axis=0)
        self._used = None

    def _entries(self) -> Iterator[pb.Orders]:
        yield pb.Orders(
            purges=self.purges, pauses=self.pauses, namespaces=self._namespaces.values()
        )
        for chunk in self.inventory():
            yield pb.Orders(records=chunk)


def _chunks(rows: npt.NDArray[np.uint64]) -> Iterator[bytes]:
    extent = rows.reshape(-1).view(RECORD)["extent"]
    start = 0
    while start < len(rows):
        end = start + _CHUNK_RECORDS
        end += int(np.append(extent[end : end + _CHUNK_RECORDS], 0).argmin())
        yield rows[start:end].tobytes()
        start = end
