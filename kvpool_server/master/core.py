"""The master's decisions. It does no I/O, and takes its clock and randomness as arguments."""

from collections import Counter
from collections.abc import Callable

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master import checks
from kvpool_server.master._table import Policy, Table
from kvpool_server.master.dump_reports import DumpReports
from kvpool_server.master.namespaces import Namespaces
from kvpool_server.master.nodes import Member, Nodes
from kvpool_server.master.sizes import parse_size

EVICTIONS = tuple(Policy.__members__)


class Core:
    def __init__(self, clock_s: Callable[[], float], seed: int, eviction: str = "lru") -> None:
        self._clock_s = clock_s
        self._started_s = clock_s()
        self.eviction = eviction
        self.table = Table(seed, Policy[eviction])
        self.nodes = Nodes(self.table, first_version=seed >> 1)
        self.namespaces = Namespaces()
        self.dump_reports = DumpReports()
        self.looked_up_keys = self.hit_keys = 0
        self.put_outcomes: Counter[int] = Counter()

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

    def lend(self, request: pb.LendRequest) -> Member:
        checks.check_version(request.protocol_version)
        checks.check_node(request.node)
        return self.nodes.add(request.node)

    def exchange(self, batch: pb.RequestBatch, writer: int) -> pb.ReplyBatch:
        checks.check_batch(batch)
        self._advance()
        replies = pb.ReplyBatch(nodes_version=self.nodes.version)
        for request in batch.requests:
            self._run(request, writer, replies.replies.add())
        for report in batch.dump_reports:
            self.dump_reports.add(report)
        return replies

    def tick(self) -> None:
        """Call every nodes.TICK_S."""
        self._advance()
        self.nodes.tick()

    def _advance(self) -> None:
        self.table.advance(int(1000 * (self._clock_s() - self._started_s)))

    def _run(self, request: pb.Request, writer: int, reply: pb.Reply) -> None:
        table, keys = self.table, request.keys
        space = self.namespaces.find(request.namespace_id)
        match request.WhichOneof("operation"):
            case "lookup":
                reply.outcomes = self._count_hits(table.lookup(space, keys))
            case "locate":
                self._count_hits(self._fill(reply, *table.locate(space, keys)))
            case "reserve":
                reserve = request.reserve
                space = self.namespaces.find_or_add(request.namespace_id)
                preferred = self.nodes.slots_of(reserve.preferred_segments)
                answer = table.reserve(
                    space, keys, reserve.sizes, reserve.parent, writer, reserve.lease_ms, preferred
                )
                outcomes = self._fill(reply, *answer)
                self._count_puts(
                    outcomes, pb.PRESENT, pb.BUSY, pb.NO_SPACE, pb.TOO_LARGE, pb.NO_NODE
                )
            case "commit":
                commit = request.commit
                reply.outcomes = outcomes = table.commit(
                    space, keys, commit.write_ids, commit.written
                )
                self._count_puts(outcomes, pb.STORED, pb.TRANSFER_FAILED)
            case "drop":
                table.drop(space, keys, request.drop.write_ids)

    def _fill(
        self, reply: pb.Reply, outcomes: bytes, tickets: bytes, extents: bytes, slots: set[int]
    ) -> bytes:
        reply.outcomes, reply.tickets, reply.extents = outcomes, tickets, extents
        reply.nodes.extend(self.nodes.members[slot].node for slot in slots)
        return outcomes

    def _count_hits(self, outcomes: bytes) -> bytes:
        self.looked_up_keys += len(outcomes)
        self.hit_keys += outcomes.count(pb.PRESENT)
        return outcomes

    def _count_puts(self, outcomes: bytes, *counted: int) -> None:
        for outcome in counted:
            self.put_outcomes[outcome] += outcomes.count(outcome)
