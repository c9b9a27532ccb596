"""A segment's side of its Lend streams. It does no I/O."""

import threading
from collections.abc import Iterator

from kvpool_client._common.protocol.constants import PROTOCOL_VERSION
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.node.storage.ledger import Ledger


class StaleTerm(Exception):
    pass


class Lendable:
    """What a segment keeps from one stream to the next."""

    def __init__(self, node: pb.Node, ledger: Ledger) -> None:
        self.node, self.ledger = node, ledger
        self.term = 0
        self.is_leaving = False


class Lending:
    """One stream. One thread may call obey while others call the rest."""

    def __init__(self, segment: Lendable) -> None:
        self._segment = segment
        self._lock = threading.Lock()
        self._news = pb.LendRequest()
        self._inventory: Iterator[bytes] | None = None  # While it is being sent.
        self.is_answered = self.is_joined = self.may_leave = False
        self.greeting = pb.LendRequest(
            protocol_version=PROTOCOL_VERSION,
            node=segment.node,
            term=segment.term,
            purges=segment.ledger.purges,
            pauses=segment.ledger.pauses,
            namespaces=segment.ledger.keep_used_namespaces(),
        )

    @property
    def has_news(self) -> bool:
        with self._lock:
            return bool(self._inventory or self._news.ByteSize())

    def obey(self, orders: pb.Orders) -> None:
        """All but the copies, whose ends the caller reports."""
        segment = self._segment
        if 0 < orders.term < segment.term:
            raise StaleTerm(f"it led in term {orders.term}, and term {segment.term} has begun")
        segment.term = max(segment.term, orders.term)
        segment.ledger.record(orders)
        if not self.is_answered:
            self._inventory, self.is_answered = segment.ledger.inventory(), True
        if not segment.ledger.is_stale:
            with self._lock:
                self._news.recorded_purges.extend(purge.number for purge in orders.purges.records)
        self.is_joined, self.may_leave = orders.has_inventory, self.may_leave or orders.may_leave

    def end_copy(self, number: int, is_copied: bool) -> None:
        with self._lock:
            (self._news.finished_copies if is_copied else self._news.failed_copies).append(number)

    def next_message(self) -> pb.LendRequest:
        """Empty, it is a heartbeat."""
        with self._lock:
            message, self._news = self._news, pb.LendRequest()
        if self._inventory:
            message.inventory = next(self._inventory, b"")
            if not message.inventory:
                message.inventory_ends, self._inventory = True, None
        message.leaving = self._segment.is_leaving and self.is_joined
        return message
