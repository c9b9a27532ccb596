"""A segment's ledger: the list of its blocks, built from the log that its masters send.

A new master rebuilds its index from the ledgers.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from kvpool_client._common.protocol.constants import MAX_DESCRIBED, RECORD
from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.node.storage.record_table import RecordTable

_Message = TypeVar(
    "_Message", pb.Namespace, pb.Pauses, pb.PurgeRecord, pb.PurgeSummary, pb.Registry
)


class DamagedLedger(Exception):
    """A store cannot be read to its end. None of it may be used, since a purge may be lost."""


class LedgerStore(Protocol):
    """Durable storage for a ledger, as a list of updates that rebuild it when applied in order."""

    is_stale: bool  # An update was lost, and the next start may read the older state.

    def read(self) -> Iterable[pb.Orders]:
        """Yield every update, oldest first. It may raise DamagedLedger at any point."""

    def append(self, update: pb.Orders) -> None:
        """Add one update at the end."""

    def rewrite(self, updates: Iterator[pb.Orders]) -> None:
        """Replace all the updates with these."""


class Ledger:
    """The blocks in one segment, with all else that a new master needs, such as the purges.

    The store is rewritten once it has gained more records than both the ledger's own number and
    `min_backlog_records`, so that the cost for each record stays low.
    """

    def __init__(
        self, store: LedgerStore | None = None, min_backlog_records: int = 1 << 14
    ) -> None:
        self._store = store
        self._min_backlog_records = min_backlog_records
        self._num_appended = 0  # What the store has gained since it was rewritten, in records,
        self._num_rewritten = 0  # and those that it held then.
        self._clear()
        if store is not None:
            try:
                for update in store.read():
                    self._apply(update)
            except DamagedLedger:
                self._clear()
            self._rewrite(store)

    def _clear(self) -> None:
        self._records = RecordTable(self._min_backlog_records)
        self._purges: dict[int, pb.PurgeRecord] = {}
        self._forgotten_to = 0  # Purges up to this number are no longer kept.
        self._summary = pb.PurgeSummary()
        self.pauses = pb.Pauses()
        self.registry = pb.Registry()
        self._namespaces: dict[NamespaceId, pb.Namespace] = {}

    @property
    def purges(self) -> pb.Purges:
        return pb.Purges(
            records=self._purges.values(), forgotten_to=self._forgotten_to, summary=self._summary
        )

    @property
    def is_durable(self) -> bool:
        return self._store is not None

    @property
    def is_stale(self) -> bool:
        return self._store is not None and self._store.is_stale

    def record(self, orders: pb.Orders) -> None:
        """Apply the parts of the orders that a ledger keeps, and append them to the store."""
        update = pb.Orders(records=orders.records, purges=orders.purges)
        update.namespaces.extend(x for x in orders.namespaces if x.id not in self._namespaces)
        if orders.pauses.number > self.pauses.number:
            update.pauses.CopyFrom(orders.pauses)
        if orders.registry.facts:
            update.registry.CopyFrom(orders.registry)
        parts = (update.records, update.purges.records, update.namespaces, update.registry.facts)
        if not (any(parts) or update.pauses.number):
            return
        self._apply(update)
        if self._store is not None:
            self._store.append(update)
            self._num_appended += math.ceil(update.ByteSize() / RECORD.itemsize)
            if self._num_appended > max(self._num_rewritten, self._min_backlog_records):
                self._rewrite(self._store)

    def inventory(self) -> Iterator[bytes]:
        """Return the records as they are now, in chunks that split no block."""
        return self._records.snapshot()

    def keep_used_namespaces(self) -> list[pb.Namespace]:
        """Forget the namespaces that have no block here, and return the rest.

        Call it only between sessions, since a master describes each namespace once in a session.
        """
        prefixes = self._records.namespace_prefixes()
        self._namespaces = {id_: x for id_, x in self._namespaces.items() if id_[:8] in prefixes}
        return list(self._namespaces.values())

    def _apply(self, update: pb.Orders) -> None:
        self._records.add(update.records)
        for namespace in update.namespaces:
            self._namespaces[NamespaceId(namespace.id)] = _copy_of(namespace)
            if len(self._namespaces) > MAX_DESCRIBED:
                # A quota needs its tenant's namespaces, so the oldest of the others goes first.
                others = (id_ for id_, x in self._namespaces.items() if "tenant_id" not in x.fields)
                del self._namespaces[next(others, None) or next(iter(self._namespaces))]
        if update.registry.facts:
            self.registry = _copy_of(update.registry)
        if update.purges.summary.ByteSize():
            self._summary = _copy_of(update.purges.summary)
        if update.pauses.number:
            self.pauses = _copy_of(update.pauses)
        for purge in update.purges.records:
            self._purges[purge.number] = _copy_of(purge)
        if update.purges.forgotten_to > self._forgotten_to:
            self._forgotten_to = update.purges.forgotten_to
            self._purges = {n: p for n, p in self._purges.items() if n > self._forgotten_to}

    def _rewrite(self, store: LedgerStore) -> None:
        store.rewrite(self._snapshot())
        self._num_appended, self._num_rewritten = 0, self._records.num_merged

    def _snapshot(self) -> Iterator[pb.Orders]:
        """Yield updates that rebuild the present state."""
        yield pb.Orders(
            purges=self.purges,
            pauses=self.pauses,
            registry=self.registry,
            namespaces=self._namespaces.values(),
        )
        for chunk in self.inventory():
            yield pb.Orders(records=chunk)


def _copy_of(message: _Message) -> _Message:
    """Copy part of the orders. The original would keep the whole of them in memory."""
    return type(message).FromString(message.SerializeToString())
