"""A simulated node: the real ledger, session protocol and copies, without the daemon's I/O."""

import numpy as np

from kvpool_client._common.protocol.constants import HEARTBEAT_S
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.node.session.copier import run_copy
from kvpool_server.node.session.state import LentSegment, SessionState, StaleTerm
from kvpool_server.node.storage.ledger import Ledger
from system.simulation.world import connect


class Storage:
    """A segment's bytes, and its ledger's file."""

    def __init__(self, size_bytes):
        self.size_bytes, self.memory = size_bytes, np.zeros(size_bytes, np.uint8)
        self.purges = set()  # The purges that the oracle knows were recorded here.
        self.entries = []

    def read(self, ranges, is_urgent):
        yield [self.memory.data[offset : offset + size] for offset, size in ranges]

    def write(self, ranges, fill):
        fill(next(self.read(ranges, True)))

    def written_parts(self, ranges):
        return ranges

    def flush(self):
        pass


class MemoryLedgerStore:
    """A replacement for a ledger's file, which keeps the entries in the Storage."""

    is_stale = False

    def __init__(self, storage):
        self._entries = storage.entries
        self.append = storage.entries.append

    def read(self):
        return list(self._entries)

    def rewrite(self, entries):
        self._entries[:] = entries


class Segment:
    """One segment of a node that can be killed. If it is durable, its storage survives that."""

    def __init__(self, cluster, host, size_bytes, is_disk, is_durable):
        self._cluster, self._world = cluster, cluster.world
        self.host = host
        self.is_disk = is_disk
        self.is_durable = is_durable
        self.storage = Storage(size_bytes)
        self.lent_segment = None  # None while its node is not running.
        self.stream = None

    def start(self):
        if not self.is_durable:
            self.storage = Storage(self.storage.size_bytes)
        node = pb.Node(name=self.host, host=self.host, port=1, protocol="tcp", is_disk=self.is_disk)
        node.segment_id = self._world.rng.getrandbits(64)
        node.capacity_bytes = len(self.storage.memory)
        node.is_durable, node.can_wipe = self.is_durable, True
        node.wipes_expired = self.host == "a"
        node.socket_path = "" if self.is_disk else self.host
        self.lent_segment = LentSegment(
            node, Ledger(MemoryLedgerStore(self.storage), min_backlog_records=32)
        )
        self.connect(self.lent_segment)

    def kill(self):
        self.lent_segment = None
        if self.stream:
            self.stream.close()

    def connect(self, lent_segment):
        if lent_segment is self.lent_segment:
            self.stream = Stream(self._cluster, self, self._cluster.any_master())


class Stream:
    """A segment's Lend stream to one master. When it closes, the segment opens another."""

    def __init__(self, cluster, segment, master):
        self._cluster, self._world, self._master = cluster, cluster.world, master
        self._segment = segment
        self._lent_segment = segment.lent_segment
        self._storage = segment.storage
        self.session_state = SessionState(segment.lent_segment)
        self._master_session = None
        # As of when the first message is sent, and not when it arrives.
        self._recorded_purges = set(self._storage.purges)
        self._is_open = True
        self._last_orders_at = self._world.now
        ends = (self._reach_master, self._reach_node)
        self._to_master, self._to_node = connect(self._world, segment.host, *ends)
        self._to_master.send(self.session_state.greeting)
        self._world.after(HEARTBEAT_S, self._send_heartbeat)

    def close(self):
        if self._is_open:
            self._is_open = False
            self._segment.stream = None
            self._to_master.send(None)
            self._world.after(0.1, self._segment.connect, self._lent_segment)

    def _reach_master(self, message):
        if not self._master.is_running:
            self._to_node.send(None)
        elif self._master_session:
            self._master.receive(self._master_session, message)
        else:
            self._master_session = self._master.open_session(
                message, self._to_node, self._storage, self._recorded_purges
            )

    def _reach_node(self, orders):
        if orders is None or not self._is_open:
            return self.close()
        self._last_orders_at = self._world.now
        term = self._lent_segment.term
        try:
            repeats = 2 if self._world.inject("repeated", 0.02) else 1
            for _ in range(repeats):
                self.session_state.apply(orders)
        except StaleTerm:
            self._world.counts["refused"] += 1
            return self.close()
        assert orders.term >= term, "a node applied the orders of an earlier term"
        for copy in orders.copies:
            seconds = self._world.latency(self._segment.host, copy.source.host)
            self._world.after(seconds, self._copy, copy)
        self._send_messages()

    def _copy(self, copy):
        source = self._cluster.reach(self._segment.host, copy.source.segment_id)
        media = {copy.source.segment_id: source and source.storage}
        is_wanted = self._is_open or self._world.inject("late write", 0.5)
        self._world.counts["wipes"] += copy.is_wipe
        is_copied = bool(source or copy.is_wipe) and run_copy(
            copy, self._storage, media, lambda: is_wanted
        )
        self.session_state.end_copy(copy.number, is_copied)
        self._send_messages()

    def _send_messages(self, at_least_one=False):
        while self._is_open and (at_least_one or self.session_state.has_updates):
            message = self.session_state.next_message()
            at_least_one = False
            is_repeated = not message.inventory and self._world.inject("repeated", 0.02)
            self._to_master.send(message)
            if is_repeated:
                self._to_master.send(message)

    def _send_heartbeat(self):
        if self._world.now - self._last_orders_at > 2:
            self.close()
        if self._is_open:
            self._send_messages(at_least_one=True)
            self._world.after(HEARTBEAT_S, self._send_heartbeat)
