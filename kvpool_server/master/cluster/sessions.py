"""The master's side of the Lend streams: it takes in inventories, and writes each node's orders."""

import logging
from dataclasses import dataclass, field

from kvpool_client._common.protocol.constants import RECORD
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import checks
from kvpool_server.master._table import Purpose, Table
from kvpool_server.master.admin.pauses import Pauses
from kvpool_server.master.admin.purges import Purges
from kvpool_server.master.cluster.namespaces import Namespaces
from kvpool_server.master.cluster.nodes import TICK_S, Member, Nodes

logger = logging.getLogger(__name__)

# From the first node's greeting, the others have this long to bring word of a purge that it missed.
GRACE_S = 1.0
_QUIET_S = 1.0  # A node hears from its master at least this often.
_ORDER_RECORDS = 1 << 15
_MAX_UNSENT_RECORDS = 1 << 21


@dataclass(eq=False)
class SegmentSession:
    member: Member
    recorded: set[int]  # Numbers of purges.
    told: set[int]
    pauses_number: int
    copies: list[pb.Copy] = field(default_factory=list)
    described: set[bytes] = field(default_factory=set)  # Ids of namespaces, as of the version.
    namespaces_version: int = 0
    purges_version: int = 0
    quiet_s: float = _QUIET_S
    owes_farewell: bool = False


class SegmentSessions:
    def __init__(
        self,
        table: Table,
        nodes: Nodes,
        purges: Purges,
        pauses: Pauses,
        namespaces: Namespaces,
        term: int,
    ) -> None:
        self._pauses, self._namespaces = pauses, namespaces
        self._table, self._nodes, self._purges, self._term = table, nodes, purges, term
        self._lenders: dict[int, SegmentSession] = {}  # By slot. Some may have left.
        self._grace_s = GRACE_S + TICK_S  # The first tick may come at once.
        self._is_greeted = False
        self._ready: set[Member] = set()
        self.disk_errors = 0
        table.trust_recovered(False)

    @property
    def in_grace(self) -> bool:
        return self._is_greeted and self._grace_s > 0

    def all(self) -> list[SegmentSession]:
        return [lender for lender in self._lenders.values() if self._nodes.has(lender.member)]

    def unrecorded(self, purge: int) -> list[SegmentSession]:
        is_known = purge in self._purges.records  # Otherwise any later one stands for it.
        return [
            lender
            for lender in self.all()
            if (
                purge not in lender.recorded
                if is_known
                else max(lender.recorded, default=0) < purge
            )
        ]

    def greet(self, request: pb.LendRequest) -> SegmentSession:
        checks.check_node(request.node)
        checks.check_memory(request)
        for namespace in request.namespaces:
            self._namespaces.recall(namespace)
        self._pauses.learn(request.pauses)
        forgotten_to = self._purges.forgotten_to
        self._purges.learn(request.purges)
        if self._purges.forgotten_to > forgotten_to:
            for other in self.all():  # They were trusted too soon, and must report again.
                if self._purges.is_too_old(other.told):
                    self._nodes.remove(other.member)
        # A copy, which lets go of the greeting.
        member = self._nodes.add(pb.Node.FromString(request.node.SerializeToString()))
        member.is_reporting = self._is_greeted = True
        self._table.set_node_open(member.node.slot, False)
        self._table.open_log(member.node.slot)
        numbers = {record.number for record in request.purges.records}
        lender = SegmentSession(member, numbers, set(numbers), request.pauses.number)
        self._lenders[member.node.slot] = lender
        return lender

    def receive(self, lender: SegmentSession, request: pb.LendRequest) -> None:
        table, member, slot = self._table, lender.member, lender.member.node.slot
        checks.check_inventory(request.inventory)
        if not self._nodes.has(member):
            return
        self._nodes.heard_from(member)
        if member.is_reporting:
            purged = self._purges.mask(request.inventory, lender.recorded)
            table.recover(slot, request.inventory, purged)
            member.is_reporting = not request.inventory_ends
            table.set_node_open(slot, member.is_open)
            lender.quiet_s += _QUIET_S * request.inventory_ends  # It waits to hear that.
        lender.recorded |= lender.told.intersection(request.recorded_purges)
        for number in request.finished_copies:
            table.finish_copy(number, slot, True)
        for number in request.failed_copies:
            table.finish_copy(number, slot, False)
        self.disk_errors += request.disk_errors
        has_disk = request.leaving and any(x.member.node.is_disk for x in self.all())
        # Nothing that was recovered can be saved during the grace. The node will ask again.
        if request.leaving and not member.is_leaving and not (has_disk and self.in_grace):
            member.is_leaving = lender.owes_farewell = True
            table.set_node_open(slot, False)
            if has_disk and not member.node.is_disk:
                table.empty_node(slot, Purpose.save)

    def tick(self) -> None:
        self._grace_s -= TICK_S * self.in_grace
        self._table.trust_recovered(self._grace_s <= 0)
        self._save_backlog()
        for lender in self.all():
            lender.quiet_s += TICK_S
            if self._table.log_size(lender.member.node.slot) > _MAX_UNSENT_RECORDS:
                logger.warning("%s does not keep up with its log", lender.member)
                self._nodes.remove(lender.member)

    def work(self) -> None:
        """Do a slice of what no call waits for. Call it again while the table has_work."""
        self._table.sweep()
        for number, source, target, source_ranges, target_ranges in self._table.plan_copies():
            copy = pb.Copy(number=number, source=self._nodes.members[source].node)
            copy.source_ranges, copy.target_ranges = source_ranges, target_ranges
            self._lenders[target].copies.append(copy)

    def has_orders(self, lender: SegmentSession) -> bool:
        """Also True for one that has left, whose stream should end."""
        return bool(
            not self._nodes.has(lender.member)
            or lender.quiet_s >= _QUIET_S
            or lender.copies
            or self._table.log_size(lender.member.node.slot)
            or lender.pauses_number != self._pauses.number
            or self._has_purges_due(lender)
            or self._may_leave(lender)
        )

    def take_orders(self, lender: SegmentSession) -> pb.Orders:
        records = self._table.take_log(lender.member.node.slot, _ORDER_RECORDS)
        orders = pb.Orders(term=self._term, records=records, copies=lender.copies)
        orders.has_inventory = not lender.member.is_reporting
        lender.copies, lender.quiet_s = [], 0.0
        if lender.namespaces_version != (namespaces := self._namespaces).version:
            untold_ids = [id_ for id_ in namespaces.fields if id_ not in lender.described]
            orders.namespaces.extend(map(namespaces.message, untold_ids))
            lender.described, lender.namespaces_version = {*namespaces.fields}, namespaces.version
        if lender.pauses_number != self._pauses.number:
            orders.pauses.CopyFrom(self._pauses.message())
            lender.pauses_number = self._pauses.number
        if len(records) < _ORDER_RECORDS * RECORD.itemsize:  # Nothing is left in the log.
            if self._has_purges_due(lender):
                self._tell_purges(lender, orders)
            if self._may_leave(lender):
                orders.may_leave, lender.owes_farewell = True, False
        return orders

    def _save_backlog(self) -> None:
        """Blocks wait unsaved while no disk is there, and a master's death drops its queue."""
        members = [lender.member for lender in self.all()] if not self.in_grace else []
        ready = {member for member in members if member.up and member.is_open}
        news = (
            m for m in ready - self._ready if m.node.is_disk or self._table.usage(m.node.slot)[0]
        )
        if any(news) and any(member.node.is_disk for member in ready):
            self._table.save_all()
        self._ready = ready

    def _has_purges_due(self, lender: SegmentSession) -> bool:
        # A segment that has recorded a purge is trusted to hold nothing that it covered.
        return lender.purges_version != self._purges.version and not (
            lender.member.is_reporting or self._table.is_purging
        )

    def _tell_purges(self, lender: SegmentSession, orders: pb.Orders) -> None:
        purges, lender.purges_version = self._purges, self._purges.version
        if untold := purges.records.keys() - lender.told:
            orders.purges.records.extend(purges.records[number] for number in sorted(untold))
            orders.purges.forgotten_to = purges.forgotten_to
            lender.told = set(purges.records)
            lender.recorded &= lender.told

    def _may_leave(self, lender: SegmentSession) -> bool:
        member = lender.member
        return lender.owes_farewell and (
            member.node.is_disk or not self._table.is_emptying(member.node.slot)
        )
