"""The master's side of the segments' sessions: it reads their messages and builds their orders.

A segment opens its session with a description of itself. It then sends its inventory, and after
that heartbeats and the results of its orders.

A new master knows of earlier purges only from the segments, and the first segment to connect may
have missed one. So recovered blocks do not hit until a grace period has passed, in which the other
segments can report the purges that they recorded.
"""

import logging
from dataclasses import dataclass, field

from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import validation
from kvpool_server.master import checks
from kvpool_server.master._table import CopyPurpose, Table
from kvpool_server.master.admin.pauses import Pauses
from kvpool_server.master.admin.purges import Purges
from kvpool_server.master.admin.registry import Registry
from kvpool_server.master.cluster.durable import DurableSegments
from kvpool_server.master.cluster.members import Members
from kvpool_server.master.cluster.namespaces import Namespaces
from kvpool_server.master.cluster.segments import TICK_S, RegisteredSegment, SegmentRegistry
from kvpool_server.master.cluster.wipes import SegmentWipes

logger = logging.getLogger(__name__)

GRACE_S = 1.0  # The grace period, which begins when the term's first session opens.
# A segment gets orders once a second, even if they are empty. They answer every second heartbeat,
# so that those of many segments are spread over the second.
_ANSWER_HEARTBEAT_AFTER_S = 0.75
_KEEPALIVE_S = 1.5  # For a segment that sends no heartbeat.
# In a pool with more segments, a short log waits for the next orders, and costs no message.
_MAX_SEGMENTS_FOR_PROMPT_LOGS = 32
_LONG_LOG_RECORDS = 1 << 12
# Building a large message holds up all calls, so a long log goes out in parts of _LONG_LOG_RECORDS.
# The parts grow with a backlog of more than this many, so that the backlog stays bounded.
_BACKLOG_PARTS = 64
_MAX_RECORDS_PER_ORDERS = 1 << 15
_MAX_UNSENT_RECORDS = 1 << 21


@dataclass(eq=False)
class SegmentSession:
    """The state of one segment's session: what it has been sent, and what it has confirmed."""

    segment: RegisteredSegment
    recorded_purges: set[int]  # The numbers of those that it has confirmed.
    sent_purges: set[int]  # The same, and those that it has been sent but not confirmed.
    sent_pauses_number: int
    sent_lost_number: int
    sent_members_version: int | None  # None if it keeps another master's list.
    sent_registry_version: int | None  # None if its own copy is out of date.
    sent_purges_version: int | None = 0  # None if more of the same version are due.
    has_sent_blocks: bool = False
    sent_namespaces_version: int = 0
    sent_namespaces: set[NamespaceId] = field(default_factory=set)  # As of that version.
    unsent_copies: list[pb.Copy] = field(default_factory=list)
    since_orders_s: float = 0.0
    awaits_answer: bool = True  # Its last message is to be answered at once.
    awaits_may_leave: bool = False  # It has asked to leave, and has not been told that it may.


class SegmentSessions:
    """The sessions of all the segments in one term."""

    def __init__(
        self,
        table: Table,
        segments: SegmentRegistry,
        purges: Purges,
        pauses: Pauses,
        namespaces: Namespaces,
        registry: Registry,
        term: int,
        grace_s: float,
    ) -> None:
        self._table = table
        self._segments = segments
        self._purges = purges
        self._pauses = pauses
        self._namespaces = namespaces
        self._members = Members(segments)
        self._registry = registry
        self._wipes = SegmentWipes(table, segments, purges)
        self.durable = DurableSegments(registry, segments)
        self._term = term
        self._by_slot: dict[int, SegmentSession] = {}  # Some of their segments may have left.
        self._grace_left_s = grace_s + TICK_S  # The first tick may come at once.
        self._has_grace_begun = False
        self._writable_at_last_tick: set[RegisteredSegment] = set()
        self._changed: set[SegmentSession] = set()
        self._last_shared_state: object = None
        self.disk_errors = 0
        table.trust_recovered(False)

    @property
    def in_grace(self) -> bool:
        return self._has_grace_begun and self._grace_left_s > 0

    def active(self) -> list[SegmentSession]:
        """The sessions whose segments are still registered."""
        return [
            session for session in self._by_slot.values() if self._segments.has(session.segment)
        ]

    def is_any_away(self) -> bool:
        """Whether a segment may yet bring blocks whose purge it has missed."""
        segments = self._segments
        is_known_away = self.durable.absent() or next(iter(segments.lost), None) is not None
        return bool(is_known_away) or any(not s.is_up or s.is_sending_inventory for s in segments)

    def lacking_purge(self, number: int) -> list[SegmentSession]:
        """The active sessions whose segments have not recorded this purge."""
        if number in self._purges.records:
            return [s for s in self.active() if number not in s.recorded_purges]
        # The purge is forgotten, so any later one stands for it.
        return [s for s in self.active() if max(s.recorded_purges, default=0) < number]

    def open(self, request: pb.LendRequest) -> SegmentSession:
        """Handle a session's first message: register the segment, and merge what it recorded."""
        checks.check_node(request.node)
        checks.check_lost(request.lost)
        checks.check_members(request.members)
        validation.check_segment_metadata(request)
        is_registry_current = self._registry.merge(request.registry)
        registry_version = self._registry.version
        for namespace in request.namespaces:
            self._namespaces.restore(namespace)
        self._pauses.merge(request.pauses)
        self._merge_purges(request.purges)
        self._segments.lost.merge(request.lost, (s.description for s in self._segments))
        # A copy, since a part of the request would keep all of it in memory.
        segment = self._segments.add(pb.Node.FromString(request.node.SerializeToString()))
        self._members.on_joined(segment.description, request.members)
        segment.is_sending_inventory = True
        self._has_grace_begun = True
        self._table.set_segment_open(segment.slot, False)
        self._table.open_log(segment.slot)
        purge_numbers = {record.number for record in request.purges.records}
        self.durable.on_joined(segment.description)
        self._wipes.on_joined(segment, purge_numbers, request.is_unused)
        session = SegmentSession(
            segment,
            recorded_purges=purge_numbers,
            sent_purges=set(purge_numbers),
            sent_pauses_number=request.pauses.number,
            sent_lost_number=request.lost.number,
            sent_members_version=None if request.members.segments else 0,
            sent_registry_version=registry_version if is_registry_current else None,
        )
        self._by_slot[segment.slot] = session
        return session

    def receive(self, session: SegmentSession, request: pb.LendRequest) -> None:
        """Handle any message of a session but its first."""
        segment = session.segment
        checks.check_segment_message(request)
        if not self._segments.has(segment):
            return
        self._segments.on_heartbeat(segment)
        if session.since_orders_s >= _ANSWER_HEARTBEAT_AFTER_S:
            session.awaits_answer = True
        if segment.is_sending_inventory:
            self._receive_inventory(session, request)
        if not request.ByteSize():
            return
        self._changed.add(session)
        session.recorded_purges |= session.sent_purges.intersection(request.recorded_purges)
        for numbers, is_done in ((request.finished_copies, True), (request.failed_copies, False)):
            for number in numbers:
                self._table.finish_copy(number, segment.slot, is_done)
                self._wipes.on_copy_end(segment, number, is_done)
        self.disk_errors += request.disk_errors
        if request.leaving and not segment.is_leaving:
            self._begin_leaving(session)

    def tick(self) -> None:
        """Count down the grace period, and remove the segments whose logs have grown too long."""
        if self.in_grace:
            self._grace_left_s -= TICK_S
        self._table.trust_recovered(self._grace_left_s <= 0)
        self._save_backlog()
        self._members.tick()
        for session in self.active():
            session.since_orders_s += TICK_S
            if session.since_orders_s >= _KEEPALIVE_S or session.awaits_may_leave:
                self._changed.add(session)
        for slot in self._table.slots_with_log(_MAX_UNSENT_RECORDS):
            session = self._by_slot[slot]
            # One request with long tags can pass the limit. A node that takes orders catches up.
            limit = _MAX_UNSENT_RECORDS * (1 if session.since_orders_s > 1 else 4)
            if self._table.log_size(slot) > limit:
                self._segments.remove(session.segment, "it does not keep up with its log")

    def do_background_work(self) -> None:
        """Sweep the table and plan copies, one bounded slice. Repeat while `table.has_work`."""
        self._table.sweep()
        for number, source, target, source_ranges, target_ranges in self._table.plan_copies():
            copy = pb.Copy(
                number=number,
                source=self._segments.by_slot[source].description,
                source_ranges=source_ranges,
                target_ranges=target_ranges,
            )
            self._add_copy(self._by_slot[target], copy)
        for slot, wipe in self._wipes.plan():
            self._add_copy(self._by_slot[slot], wipe)
        for segment in self._wipes.advance():
            self._by_slot[segment.slot].sent_purges_version = None
            self._changed.add(self._by_slot[segment.slot])

    def flush_logs(self) -> None:
        """Have every log sent with the next orders, however short it is."""
        for slot in self._table.slots_with_log(1):
            self._by_slot[slot].awaits_answer = True
            self._changed.add(self._by_slot[slot])

    def take_changed(self) -> set[SegmentSession] | None:
        """The sessions that may have got orders since the last call. None means that any may."""
        changed, self._changed = self._changed, set()
        shared_state = (
            self._segments.version,
            self._pauses.number,
            self._registry.version,
            self._members.version,
            self._purges.version,
            self._purges.is_removing,
            self.in_grace,
        )
        if shared_state != self._last_shared_state:
            self._last_shared_state = shared_state
            return None
        slots = self._table.slots_with_log(self._min_log_records())
        return changed.union(self._by_slot[slot] for slot in slots)

    def has_orders(self, session: SegmentSession) -> bool:
        """Whether there is something to send. Also True if the segment left, to end its stream."""
        return bool(
            not self._segments.has(session.segment)
            or session.awaits_answer
            or session.since_orders_s >= _KEEPALIVE_S
            or session.unsent_copies
            or self._table.log_size(session.segment.slot) >= self._min_log_records()
            or session.sent_pauses_number != self._pauses.number
            or session.sent_registry_version != self._registry.version
            or self._has_members_due(session)
            or self._has_purges_due(session)
            or self._may_leave(session)
        )

    def take_orders(self, session: SegmentSession) -> pb.Orders:
        """Build the segment's next orders, and count them as sent."""
        slot = session.segment.slot
        records = self._table.take_log(slot, self._max_records(session))
        orders = pb.Orders(term=self._term, records=records, copies=session.unsent_copies)
        orders.has_inventory = not session.segment.is_sending_inventory
        session.unsent_copies = []
        session.since_orders_s = 0.0
        session.awaits_answer = False
        if session.sent_namespaces_version != self._namespaces.version:
            self._add_namespaces(session, orders)
        if session.sent_pauses_number != self._pauses.number:
            orders.pauses.CopyFrom(self._pauses.message())
            session.sent_pauses_number = self._pauses.number
        if session.sent_lost_number != self._segments.lost.number:
            orders.lost.CopyFrom(self._segments.lost.message())
            session.sent_lost_number = orders.lost.number
        if session.sent_registry_version != self._registry.version:
            orders.registry.CopyFrom(self._registry.message())
            session.sent_registry_version = self._registry.version
        if self._has_members_due(session):
            orders.members.CopyFrom(self._members.list_for(session.segment))
            session.sent_members_version = self._members.version_for(session.segment)
        if not self._table.log_size(slot):
            if self._has_purges_due(session):
                self._add_purges(session, orders)
            if self._may_leave(session):
                orders.may_leave = True
                session.awaits_may_leave = False
        return orders

    def _add_copy(self, session: SegmentSession, copy: pb.Copy) -> None:
        session.unsent_copies.append(copy)
        self._changed.add(session)

    def _max_records(self, session: SegmentSession) -> int:
        """How much of a segment's log its next orders may take."""
        if self._has_purges_due(session) or self._may_leave(session):
            return _MAX_RECORDS_PER_ORDERS  # These wait for the end of the log.
        backlog_part = self._table.log_size(session.segment.slot) // _BACKLOG_PARTS
        return min(max(_LONG_LOG_RECORDS, backlog_part), _MAX_RECORDS_PER_ORDERS)

    def _min_log_records(self) -> int:
        """How long a log must be to get a message of its own."""
        is_small_pool = len(self._segments.by_slot) <= _MAX_SEGMENTS_FOR_PROMPT_LOGS
        return 1 if is_small_pool else _LONG_LOG_RECORDS

    def _merge_purges(self, purges: pb.Purges) -> None:
        forgotten_to = self._purges.forgotten_to
        self._purges.merge(purges)
        if self._purges.forgotten_to > forgotten_to:
            # Some inventories were accepted too soon. A removed segment sends its inventory again.
            for session in self.active():
                if self._purges.may_have_missed_forgotten(session.sent_purges):
                    self._segments.remove(session.segment)

    def _receive_inventory(self, session: SegmentSession, request: pb.LendRequest) -> None:
        segment = session.segment
        recorded = session.recorded_purges
        if request.inventory:
            purged = self._purges.mask(request.inventory, recorded)
            missed_tags = self._purges.missed_tags(recorded)
            self._table.recover(segment.slot, request.inventory, purged, *missed_tags)
            if not session.has_sent_blocks and (excess := self._purges.describe_excess(recorded)):
                logger.warning("%s has missed too many purges, so it loses %s", segment, excess)
            session.has_sent_blocks = True
        if request.inventory_ends:
            segment.is_sending_inventory = False
            session.awaits_answer = True  # It waits for `has_inventory`.
        self._table.set_segment_open(segment.slot, segment.is_open)

    def _begin_leaving(self, session: SegmentSession) -> None:
        """Close the segment, and if it is memory, start to save its blocks to the pool's disks."""
        segment = session.segment
        has_disk = self._segments.disk_count > 0
        segment.is_stopping = True
        if has_disk and self.in_grace:
            return  # Recovered blocks cannot be saved yet. The segment will ask again.
        segment.is_leaving = True
        session.awaits_may_leave = True
        self._table.set_segment_open(segment.slot, False)
        if has_disk and not segment.is_disk:
            self._table.empty_segment(segment.slot, CopyPurpose.save)

    def _save_backlog(self) -> None:
        """Queue all unsaved blocks for disk when a disk, or memory with blocks, becomes writable.

        Blocks stay unsaved while the pool has no disk, and the queue is lost when a master dies.
        """
        has_disk = self._segments.disk_count > 0
        segments = self._segments if has_disk and not self.in_grace else ()
        writable = {segment for segment in segments if segment.is_readable and segment.is_open}
        may_have_backlog = any(
            segment.is_disk or self._table.usage(segment.slot)[0]
            for segment in writable - self._writable_at_last_tick
        )
        if may_have_backlog and any(segment.is_disk for segment in writable):
            self._table.save_all()
        self._writable_at_last_tick = writable

    def _add_namespaces(self, session: SegmentSession, orders: pb.Orders) -> None:
        namespaces = self._namespaces
        unsent_ids = [id_ for id_ in namespaces.fields if id_ not in session.sent_namespaces]
        orders.namespaces.extend(map(namespaces.message, unsent_ids))
        session.sent_namespaces = set(namespaces.fields)
        session.sent_namespaces_version = namespaces.version

    def _has_members_due(self, session: SegmentSession) -> bool:
        version = self._members.version_for(session.segment)
        # Another master's list is kept until this one's keepers have had time to get theirs.
        is_kept = session.sent_members_version is None and not version and self.in_grace
        return session.sent_members_version != version and not is_kept

    def _has_purges_due(self, session: SegmentSession) -> bool:
        # A segment that has recorded a purge is trusted to hold nothing that it covered. So the
        # purge is sent only once the frees of all those blocks are in the segment's log.
        return session.sent_purges_version != self._purges.version and not (
            session.segment.is_sending_inventory or self._purges.is_removing
        )

    def _add_purges(self, session: SegmentSession, orders: pb.Orders) -> None:
        purges = self._purges
        session.sent_purges_version = purges.version
        unsent = purges.records.keys() - session.sent_purges
        if first_unwiped := self._wipes.first_unwiped(session.segment):
            unsent = {number for number in unsent if number < first_unwiped}
        if unsent:
            orders.purges.CopyFrom(purges.message(unsent))
            session.sent_purges = (session.sent_purges | unsent) & purges.records.keys()
            session.recorded_purges &= session.sent_purges

    def _may_leave(self, session: SegmentSession) -> bool:
        segment = session.segment
        return session.awaits_may_leave and (
            segment.is_disk or not self._table.is_emptying(segment.slot)
        )
