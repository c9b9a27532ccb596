"""The node's side of the session protocol: how it applies orders, and what it sends in return.

Nothing here uses the network or a clock, so the simulation runs this same code.
"""

import threading
from collections.abc import Iterator

from kvpool_client._common.protocol.constants import PROTOCOL_VERSION
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.node.storage.ledger import Ledger


class StaleTerm(Exception):
    """The orders came from a master that a later leader has replaced."""


class LentSegment:
    """The state that a segment keeps from one session to the next."""

    def __init__(self, node: pb.Node, ledger: Ledger) -> None:
        self.node = node  # The message that describes this segment to masters and agents.
        self.ledger = ledger
        self.term = 0  # The highest in any orders so far.
        # The master's two lists, to pass on to the next master.
        self.lost = pb.LostSegments()
        self.members = pb.Members()
        self.is_unused = not node.is_durable  # Until a master may have placed a block in it.
        self.is_leaving = False  # The node is stopping.


class SessionState:
    """The node's state of one session, which is one segment's Lend stream to a master.

    The node sends `greeting`. Once the master has answered, the node sends its inventory, and the
    segment has joined when the master has all of it. One thread may call `apply` while others
    call the rest.
    """

    def __init__(self, segment: LentSegment) -> None:
        self._segment = segment
        self._lock = threading.Lock()
        self._unsent = pb.LendRequest()  # The results of purges and copies. The lock guards it.
        self._inventory: Iterator[bytes] | None = None  # Its remaining chunks, while it is sent.
        self.is_answered = False
        self.is_joined = False
        self.may_leave = False  # The master has no more copies or records for a leaving segment.
        self.greeting = pb.LendRequest(
            protocol_version=PROTOCOL_VERSION,
            node=segment.node,
            term=segment.term,
            purges=segment.ledger.purges,
            pauses=segment.ledger.pauses,
            lost=segment.lost,
            members=segment.members,
            registry=segment.ledger.registry,
            is_unused=segment.is_unused,
            namespaces=segment.ledger.keep_used_namespaces(),
        )

    @property
    def has_updates(self) -> bool:
        """Whether the next message would be more than a heartbeat."""
        with self._lock:
            return bool(self._inventory or self._unsent.ByteSize())

    def apply(self, orders: pb.Orders) -> None:
        """Apply all but the copies. The caller runs those, and reports each with `end_copy`."""
        segment = self._segment
        if 0 < orders.term < segment.term:  # A master without etcd always has the term 0.
            raise StaleTerm(f"it led in term {orders.term}, and term {segment.term} has begun")
        segment.term = max(segment.term, orders.term)
        segment.is_unused = False
        segment.ledger.record(orders)
        if orders.HasField("lost"):
            segment.lost = pb.LostSegments.FromString(orders.lost.SerializeToString())
        if orders.HasField("members"):
            segment.members = pb.Members.FromString(orders.members.SerializeToString())
        if not self.is_answered:
            self._inventory = segment.ledger.inventory()
            self.is_answered = True
        # A stale ledger file could bring purged blocks back, so no purge is confirmed then.
        if not segment.ledger.is_stale:
            numbers = [purge.number for purge in orders.purges.records]
            with self._lock:
                self._unsent.recorded_purges.extend(numbers)
        self.is_joined = orders.has_inventory
        if orders.may_leave:
            self.may_leave = True

    def end_copy(self, number: int, is_copied: bool) -> None:
        """Put a copy's result in the next message."""
        with self._lock:
            if is_copied:
                self._unsent.finished_copies.append(number)
            else:
                self._unsent.failed_copies.append(number)

    def next_message(self) -> pb.LendRequest:
        """Take the unsent results and the next chunk of inventory. With none, it is a heartbeat."""
        with self._lock:
            message, self._unsent = self._unsent, pb.LendRequest()
        if self._inventory:
            message.inventory = next(self._inventory, b"")
            if not message.inventory:
                message.inventory_ends = True
                self._inventory = None
        message.leaving = self._segment.is_leaving and self.is_joined
        return message
