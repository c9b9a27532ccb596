"""A simulated master: a real core, with a replacement for its gRPC service and asyncio tasks."""

import itertools
from typing import NamedTuple

from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.cluster.segments import TICK_S
from kvpool_server.master.core import Core

TENANT = "team"


class SessionPeer(NamedTuple):
    """The other end of a session: the wire to its segment, and that segment's storage."""

    wire: object
    storage: object


class Master:
    """One master for one term, with random caps and a random eviction policy."""

    def __init__(self, world, term, **core_options):
        self._world, rng = world, world.rng
        caps = Caps(rng.choice([0, 20_000]), rng.choice([0, 0, 60_000]))
        seed, eviction = rng.getrandbits(64), rng.choice(EVICTIONS)
        self.core = Core(world.monotonic, seed, eviction, caps, term, **core_options)
        self._over_quota_s = 0.0
        self.is_running = True
        self.stream_ids = itertools.count(1)
        self.peers = {}  # By session.
        self.session_openings = []  # When, and the purges that the segment had recorded by then.
        self.needs_audit = False
        self.overloads = 0  # While there are any, it sheds most batches.
        self._is_dispatch_scheduled = False
        world.after(TICK_S, self._tick)

    def stop(self, closes_connections):
        self.is_running = False
        if closes_connections:
            for peer in self.peers.values():
                peer.wire.send(None)

    def open_session(self, message, wire, storage, recorded_purges):
        session = self.core.sessions.open(message)
        self.peers[session] = SessionPeer(wire, storage)
        self.session_openings.append((self._world.now, recorded_purges))
        self.notify()
        return session

    def receive(self, session, message):
        """Handle a later message of a session. None is the end of its stream."""
        if message is None:
            self.core.segments.remove(session.segment, "its connection ended")
        else:
            self.core.sessions.receive(session, message)
        if message != pb.LendRequest():  # An empty one is only a heartbeat.
            self.notify()

    def exchange(self, batch, stream_id):
        is_shed = self.overloads > 0 and self._world.inject("shed", 0.7)
        run = self.core.begin_batch(batch, stream_id)
        while not run.step(is_shed):
            pass
        self._world.counts["renewals"] += len(batch.renewals)
        return run.replies

    def notify(self):
        """Note that the core has changed, and send any new orders soon."""
        self.needs_audit = True
        if not self._is_dispatch_scheduled:
            self._is_dispatch_scheduled = True
            self._world.after(self._world.rng.uniform(0, 0.02), self._dispatch)

    def _tick(self):
        if self.is_running:
            self.core.tick()
            self._dispatch()
            self._check_quota()
            self._world.after(TICK_S, self._tick)

    def _check_quota(self):
        """A tenant may be over only briefly, when a segment has brought blocks or a quota is new.

        Unfinished writes cannot be evicted, nor can the blocks before them.
        """
        core, quota = self.core, self.core.quotas.by_tenant.get(TENANT)
        usage = core.tenants.usage()[TENANT] if quota else None
        is_over = usage and max(usage["used_bytes"], usage["disk_used_bytes"]) > quota.memory_bytes
        is_writing = is_over and any(core.table.usage(s.slot)[2] for s in core.segments)
        self._world.counts["at the quota"] += bool(
            usage and usage["used_bytes"] > quota.memory_bytes - 9000
        )
        self._over_quota_s = self._over_quota_s + TICK_S if is_over and not is_writing else 0.0
        assert self._over_quota_s < 1.5, "a tenant is over its quota"

    def _dispatch(self):
        self._is_dispatch_scheduled = False
        self.needs_audit = True
        if not self.is_running:
            return
        sessions = self.core.sessions
        sessions.do_background_work()
        for session, peer in list(self.peers.items()):
            if not self.core.segments.has(session.segment):
                peer.wire.send(None)
                del self.peers[session]
            elif sessions.has_orders(session):
                peer.wire.send(sessions.take_orders(session))
        if self.core.table.has_work:
            self.notify()
