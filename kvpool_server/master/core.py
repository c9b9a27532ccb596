"""The master's decisions. It does no I/O, and takes its clock and randomness as arguments."""

from collections import Counter
from collections.abc import Callable

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import checks
from kvpool_server.master._table import Policy, Table
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.admin.drains import Drains
from kvpool_server.master.admin.pauses import Pauses, refuse_load, refuse_save
from kvpool_server.master.admin.purges import Purges
from kvpool_server.master.cluster.namespaces import Namespaces
from kvpool_server.master.cluster.nodes import Nodes
from kvpool_server.master.cluster.sessions import SegmentSessions
from kvpool_server.master.observe.dump_reports import DumpReports
from kvpool_server.master.observe.misses import Misses
from kvpool_server.master.observe.models import Models
from kvpool_server.master.observe.watch import ChangeLog
from kvpool_server.sizes import parse_size

REFUSALS = (pb.NO_SPACE, pb.TOO_LARGE, pb.NO_NODE, pb.THROTTLED, pb.OVER_CAP)
_SETTLING_S = 0.5
_RETURNING_S = 2.0


class Core:
    """The state of one term in office. A new one starts empty, and the nodes fill it."""

    def __init__(
        self,
        clock_s: Callable[[], float],
        seed: int,
        eviction: str = "lru",
        caps: Caps = Caps(),  # noqa: B008
        term: int = 0,
    ) -> None:
        self._clock_s = clock_s
        self._started_s = clock_s()
        self.eviction, self.term = eviction, term
        self.table = table = Table(seed, Policy[eviction])
        table.client_cap_bytes, table.default_cap_bytes = caps.client_bytes, caps.namespace_bytes
        self.nodes = Nodes(table, first_version=seed >> 1)
        self.changes = ChangeLog(table, seed)
        self.purges = Purges(table, seed, self.changes.note_cleared)
        self.namespaces = Namespaces(table, caps)
        self.pauses = Pauses()
        self.lenders = SegmentSessions(
            table, self.nodes, self.purges, self.pauses, self.namespaces, term
        )
        self.drains = Drains(table, self.nodes)
        self.dump_reports = DumpReports()
        self.models = Models(table, self.namespaces)
        self.misses = Misses(table, self.nodes, self.namespaces, self.pauses, clock_s)
        self.looked_up_keys = self.hit_keys = 0
        self.put_outcomes: Counter[int] = Counter()

    @property
    def age_s(self) -> float:
        return self._clock_s() - self._started_s

    @property
    def is_settling(self) -> bool:
        """True in a term's first moments, while the nodes are on their way back."""
        if self.age_s >= _SETTLING_S:
            return False
        members = self.nodes.members.values()
        has_memory = any(member.is_open and not member.node.is_disk for member in members)
        # A put now could evict from the first node back, although the next has room.
        return not has_memory or self.table.totals.recovered_blocks > 0

    @property
    def awaits_nodes(self) -> bool:
        """Whether an admin's command should wait for what the nodes remember."""
        is_alone = not self.nodes.members and self.age_s < _RETURNING_S
        return is_alone or self.is_settling or self.lenders.in_grace

    def is_rebuilding(self) -> bool:
        """Whether blocks that miss now may be about to come back with their nodes."""
        is_reporting = any(member.is_reporting for member in self.nodes.members.values())
        return self.age_s < _RETURNING_S or self.lenders.in_grace or is_reporting

    def hello(self, request: pb.HelloRequest) -> pb.HelloReply:
        checks.check_version(request.protocol_version)
        sizes = {name: parse_size(name[:64], text) for name, text in request.sizes.items()}
        for namespace in request.namespaces:
            checks.check_namespace(namespace)
        for namespace in request.namespaces:
            self.namespaces.describe(namespace)
        return pb.HelloReply(
            size_bytes=sizes,
            nodes=[member.node for member in self.nodes.members.values()],
            nodes_version=self.nodes.version,
            warnings=self.namespaces.warnings(request.namespaces[0]) if request.namespaces else [],
        )

    def exchange(self, batch: pb.RequestBatch, stream: int) -> pb.ReplyBatch:
        checks.check_batch(batch)
        self._advance()
        replies = pb.ReplyBatch(nodes_version=self.nodes.version)
        local = self.nodes.slots_of(batch.local_segments)
        for request in batch.requests:
            self._run(request, (stream, batch.client_id), local, replies.replies.add())
        for report in batch.dump_reports:
            self.dump_reports.add(report)
        return replies

    def purge(self, request: pb.PurgeRequest, now_ns: int) -> int:
        """The blocks miss from now on. Returns the number that the segments will record."""
        checks.check_purge(request)
        return self.purges.add(request, now_ns)

    def is_recorded(self, purge: int) -> bool:
        """Whether no live segment has yet to record it."""
        return not (self.awaits_nodes or any(x.member.up for x in self.lenders.unrecorded(purge)))

    def tick(self) -> None:
        """Call every nodes.TICK_S."""
        self._advance()
        self.models.tick()
        self.nodes.tick()
        self.lenders.tick()
        self.changes.tick()

    def _advance(self) -> None:
        self.table.advance(int(1000 * self.age_s))

    def _run(
        self, request: pb.Request, writer: tuple[int, int], local: list[int], reply: pb.Reply
    ) -> None:
        table, space, keys = self.table, request.namespace_id, request.keys
        match request.WhichOneof("operation"):
            case "lookup" | "locate" if self.pauses.covers("loads", space):
                self._count_hits(request, refuse_load(request, reply))
            case "reserve" if self.pauses.covers("saves", space):
                self._count_puts(refuse_save(table, request, reply), pb.PRESENT, pb.PAUSED)
            case "lookup":
                reply.outcomes = self._count_hits(request, table.lookup(space, keys))
            case "locate":
                self._count_hits(request, self._fill(reply, *table.locate(space, keys, local)))
            case "reserve":
                reserve = request.reserve
                answer = table.reserve(
                    space, keys, reserve.sizes, reserve.parent, writer, reserve.lease_ms, local
                )
                self._count_puts(self._fill(reply, *answer), pb.PRESENT, pb.BUSY, *REFUSALS)
            case "commit":
                commit = request.commit
                reply.outcomes = outcomes = table.commit(
                    space, keys, commit.write_ids, commit.written
                )
                self._count_puts(outcomes, pb.STORED, pb.TRANSFER_FAILED)
            case "drop":
                table.drop(space, keys, request.drop.tickets)
            case "admit":
                self.models.admit(space, request.admit)
                self.misses.admit(request)

    def _fill(
        self, reply: pb.Reply, outcomes: bytes, tickets: bytes, extents: bytes, slots: set[int]
    ) -> bytes:
        reply.outcomes, reply.tickets, reply.extents = outcomes, tickets, extents
        reply.nodes.extend(self.nodes.members[slot].node for slot in slots)
        return outcomes

    def _count_hits(self, request: pb.Request, outcomes: bytes) -> bytes:
        self.misses.hear(request, outcomes)
        self.looked_up_keys += len(outcomes)
        self.hit_keys += outcomes.count(pb.PRESENT)
        return outcomes

    def _count_puts(self, outcomes: bytes, *counted: int) -> None:
        for outcome in counted:
            if outcome in outcomes:
                self.put_outcomes[outcome] += outcomes.count(outcome)
