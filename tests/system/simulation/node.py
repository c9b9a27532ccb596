"""What the daemon does for a real ledger, stream and copy."""

import numpy as np

from kvpool_client._common.protocol.constants import HEARTBEAT_S
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.node.session.copier import carry_out
from kvpool_server.node.session.protocol import Lendable, Lending, StaleTerm
from kvpool_server.node.storage.ledger import Ledger
from system.simulation.world import connect


class Storage:
    """A segment's bytes, and its ledger's file."""

    def __init__(self, size_bytes):
        self.size_bytes, self.memory = size_bytes, np.zeros(size_bytes, np.uint8)
        self.purges = set()  # The oracle's own note of what was recorded here.
        self.entries = []

    def read(self, ranges, is_urgent):
        yield [self.memory.data[offset : offset + size] for offset, size in ranges]

    def write(self, ranges, fill):
        fill(next(self.read(ranges, True)))


class Mirror:
    is_stale = False

    def __init__(self, storage):
        self._entries = storage.entries
        self.append = storage.entries.append

    def read(self):
        return list(self._entries)

    def rewrite(self, entries):
        self._entries[:] = entries


class Segment:
    def __init__(self, cluster, host, size_bytes, is_disk, is_durable):
        self._cluster, self._world = cluster, cluster.world
        self.host, self.is_disk, self._is_durable = host, is_disk, is_durable
        self.storage, self.lendable, self.stream = Storage(size_bytes), None, None

    def start(self):
        if not self._is_durable:
            self.storage = Storage(self.storage.size_bytes)
        node = pb.Node(name=self.host, host=self.host, port=1, protocol="tcp", is_disk=self.is_disk)
        node.segment_id, node.capacity_bytes = (
            self._world.rng.getrandbits(64),
            len(self.storage.memory),
        )
        node.socket_path = "" if self.is_disk else self.host
        self.lendable = Lendable(node, Ledger(Mirror(self.storage), least_backlog=32))
        self.connect(self.lendable)

    def kill(self):
        self.lendable = None
        if self.stream:
            self.stream.close()

    def connect(self, lendable):
        if lendable is self.lendable:
            self.stream = Stream(self._cluster, self, self._cluster.any_master())


class Stream:
    def __init__(self, cluster, segment, master):
        self._cluster, self._world, self._master = cluster, cluster.world, master
        self._segment, self._lendable, self._storage = segment, segment.lendable, segment.storage
        self.lending, self._lender = Lending(segment.lendable), None
        self._recorded = set(self._storage.purges)  # As the greeting leaves, not as it arrives.
        self._is_open, self._heard_at = True, self._world.now
        ends = (self._reach_master, self._reach_node)
        self._up, self._down = connect(self._world, segment.host, *ends)
        self._up.send(self.lending.greeting)
        self._world.after(HEARTBEAT_S, self._beat)

    def close(self):
        if self._is_open:
            self._is_open, self._segment.stream = False, None
            self._up.send(None)
            self._world.after(0.1, self._segment.connect, self._lendable)

    def _reach_master(self, message):
        if not self._master.is_running:
            self._down.send(None)
        elif self._lender:
            self._master.hear(self._lender, message)
        else:
            self._lender = self._master.greet(message, self._down, self._storage, self._recorded)

    def _reach_node(self, orders):
        if orders is None or not self._is_open:
            return self.close()
        self._heard_at, term = self._world.now, self._lendable.term
        try:
            for _ in range(1 + self._world.mishap("repeated", 0.02)):
                self.lending.obey(orders)
        except StaleTerm:
            self._world.counts["refused"] += 1
            return self.close()
        assert orders.term >= term, "a node obeyed a deposed leader"
        for copy in orders.copies:
            self._world.after(self._world.latency(), self._copy, copy)
        self._speak()

    def _copy(self, copy):
        source = self._cluster.reach(self._segment.host, copy.source.segment_id)
        media = {copy.source.segment_id: source and source.storage}
        is_wanted = self._is_open or self._world.mishap("late write", 0.5)
        is_copied = bool(source) and carry_out(copy, self._storage, media, lambda: is_wanted)
        self.lending.end_copy(copy.number, is_copied)
        self._speak()

    def _speak(self, anyway=False):
        while self._is_open and (anyway or self.lending.has_news):
            message, anyway = self.lending.next_message(), False
            for _ in range(1 + (not message.inventory and self._world.mishap("repeated", 0.02))):
                self._up.send(message)

    def _beat(self):
        if self._world.now - self._heard_at > 2:
            self.close()
        if self._is_open:
            self._speak(anyway=True)
            self._world.after(HEARTBEAT_S, self._beat)
