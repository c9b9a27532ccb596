"""A test's client of the master's real core, with no network, on a clock that the test moves."""

import hashlib

import numpy as np

from kvpool_client._common.protocol.constants import TICKET
from kvpool_client._common.protocol.messages import commit_request, outcomes_of, unsettled
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.cluster.segments import TICK_S
from kvpool_server.master.core import Core
from kvpool_server.master.status import MasterStatus

BLOCK_BYTES = 4096


def chain(name, count):
    """The keys of a prompt of `count` blocks. The same name gives the same keys."""
    return [hashlib.sha256(f"{name} {i}".encode()).digest() for i in range(count)]


def tickets_of(reply):
    return np.frombuffer(reply.tickets, TICKET)


def places_of(reply):
    """For each key, the (slot, offset, size) of its extents."""
    extents = np.frombuffer(reply.extents, np.uint64).reshape(-1, 2).tolist()
    places = []
    for _, offset, size, slot, count in tickets_of(reply).tolist():
        # With several extents, the offset is an index into the reply's list of them.
        ranges = [(offset, size)] if count == 1 else extents[offset : offset + count]
        places.append([(slot, *extent) for extent in ranges])
    return places


class Master:
    """A core with a memory segment of each given size in bytes, and an agent's calls to it.

    A namespace is given as a small number. A `writer` is both a stream and a client. `prefer` lists
    the ids of the segments on the caller's host.
    """

    def __init__(self, *capacities, seed=0, eviction="lru", **options):
        self.now = 0.0
        self.core = Core(lambda: self.now, seed, eviction, **options)
        self._segment_ids = iter(range(1, 1 << 20))
        self.segments = [self.add_node(capacity) for capacity in capacities]

    def add_node(self, capacity, is_disk=False, inventory=b"", **fields):
        """Open a session for a new segment with these fields, and send its whole inventory."""
        segment_id = next(self._segment_ids)
        node = pb.Node(segment_id=segment_id, capacity_bytes=capacity, port=1, protocol="tcp")
        node.MergeFrom(pb.Node(is_disk=is_disk, **fields))
        session = self.core.sessions.open(pb.LendRequest(node=node))
        self.core.sessions.receive(
            session, pb.LendRequest(inventory=inventory, inventory_ends=True)
        )
        return session.segment

    def wait(self, seconds):
        """Move the clock, and let the core see the new time."""
        self.now += seconds
        self.send()

    def tick(self, seconds):
        """Run the periodic work for this long, with a heartbeat from every segment."""
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for segment in self.core.segments:
                self.core.segments.on_heartbeat(segment)
            self.core.tick()

    def copy_all(self):
        """Finish every copy as soon as it is ordered."""
        table = self.core.table
        while table.has_work:
            table.sweep()
            for number, _, target, *_ in table.plan_copies():
                table.finish_copy(number, target, True)

    def status(self):
        return MasterStatus(self.core).document()

    def send(self, *requests, writer=1, prefer=(), **fields):
        batch = pb.RequestBatch(
            requests=requests, local_segments=prefer, client_id=writer, **fields
        )
        return self.core.exchange(batch, writer).replies

    def ask(self, keys, namespace=0, writer=1, prefer=(), troubles=None, **operation):
        """Send one request. Returns it and its reply."""
        request = pb.Request(namespace_id=bytes([namespace]) * 16, keys=b"".join(keys), **operation)
        return request, self.send(request, writer=writer, prefer=prefer, troubles=troubles)[0]

    def present(self, keys, **options):
        return [bool(o) for o in self.ask(keys, lookup=pb.Empty(), **options)[1].outcomes]

    def match(self, keys):
        """How many leading keys are present."""
        return [*self.present(keys), False].index(False)

    def locate(self, keys, **options):
        return self.ask(keys, locate=pb.Empty(), **options)[1]

    def reserve(self, keys, size=BLOCK_BYTES, after=b"", lease_s=5, **options):
        sizes = np.broadcast_to(np.uint32(size), len(keys)).tobytes()
        reserve = pb.Reserve(parent=after, sizes=sizes, lease_ms=int(1000 * lease_s))
        return self.ask(keys, reserve=reserve, **options)

    def commit(self, request, reply, written=True):
        """Commit a reservation. Returns the final outcome of each of its keys."""
        outcomes = outcomes_of(reply).copy()
        rows = unsettled(outcomes)
        commit = commit_request(request, reply, rows, np.broadcast_to(written, len(rows)))
        outcomes[rows] = outcomes_of(self.send(commit)[0])
        return outcomes.tolist()

    def put(self, keys, *arguments, **options):
        return self.commit(*self.reserve(keys, *arguments, **options))

    def remove(self, keys, **options):
        """Drop these blocks, as if they had failed their checksums."""
        self.ask(keys, drop=pb.Drop(tickets=self.locate(keys, **options).tickets), **options)
