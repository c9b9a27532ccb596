"""A real core with real ledgers and sessions, in one thread, whose every part can be restarted."""

from kvpool_client._common.protocol.policy import make_policy, salt_digest
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.api.listing import Listing
from kvpool_server.master.cluster.segments import TICK_S
from kvpool_server.master.core import Core
from kvpool_server.node.session.state import LentSegment, SessionState
from kvpool_server.node.storage.ledger import Ledger
from support.core import BLOCK_BYTES, Master

NAMESPACE = bytes(16)


class Store(list):
    """A ledger's file."""

    is_stale = False

    def read(self):
        return list(self)

    def rewrite(self, updates):
        self[:] = updates


class Segment:
    """A durable segment with no bytes. It notes the ranges that it is told to wipe."""

    def __init__(self, name, blocks, **fields):
        self.node = pb.Node(name=name, host=name, capacity_bytes=blocks * BLOCK_BYTES, port=1)
        self.node.MergeFrom(pb.Node(protocol="tcp", is_durable=True, can_wipe=True, **fields))
        self.store, self.state, self.session = Store(), None, None
        self.wipes, self.holds_wipes = [], False


class LedgerPool(Master):
    """Its segments start at once. Time passes only in `tick`."""

    def __init__(self, *segments, eviction="lru", max_purges=1024, **caps):
        super().__init__()
        self.now, self.all_segments = 1000.0, segments
        self._options = (eviction, Caps(**caps)), {"max_purges": max_purges}
        self.restart()

    def restart(self, without=()):
        """Starts a new master, and all the segments anew."""
        arguments, keywords = self._options
        self.core = Core(lambda: self.now, next(self._segment_ids) << 1, *arguments, **keywords)
        for segment in self.all_segments:
            segment.state = None
        for segment in (each for each in self.all_segments if each not in without):
            self.start(segment)
        self.tick(2)

    def start(self, segment):
        segment.node.segment_id = next(self._segment_ids)
        segment.state = SessionState(LentSegment(segment.node, Ledger(segment.store, 64)))
        segment.session = self.core.sessions.open(segment.state.greeting)
        self.settle()

    def stop(self, segment):
        segment.session.segment.is_stopping = True
        self.core.segments.remove(segment.session.segment)
        segment.state = None
        self.settle()

    def settle(self):
        """Runs all background work, and exchanges messages until there are none."""
        sessions, is_busy = self.core.sessions, True
        while is_busy:
            sessions.do_background_work()
            is_busy = self.core.table.has_work
            for segment in (each for each in self.all_segments if each.state):
                if sessions.has_orders(segment.session):
                    self._apply(segment, sessions.take_orders(segment.session))
                    is_busy = True
                while segment.state.has_updates:
                    sessions.receive(segment.session, segment.state.next_message())
                    is_busy = True

    def tick(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            super().tick(TICK_S)
            self.settle()
        self.core.table.audit()

    def send(self, *requests, **fields):
        return super().send(*requests, **{"sends_policies": True, **fields})

    def supply(self, keys, salt=None, namespace=0, after=b"", **policy):
        """Puts the keys with a policy. Returns the reply to the reserve."""
        message = make_policy(**policy)
        message.salt_digest = salt_digest(salt) if salt else b""
        request, reply = self.reserve(keys, after=after, namespace=namespace, policy=message)
        self.commit(request, reply)
        self.settle()
        return reply

    def describe(self, namespace, tenant):
        described = pb.Namespace(id=bytes([namespace]) * 16, fields={"tenant_id": tenant})
        self.core.namespaces.describe(described)

    def set_quota(self, tenant, blocks=None, **fields):
        quota = pb.Quota(memory_bytes=blocks and blocks * BLOCK_BYTES, **fields)
        self.core.quotas.apply(pb.SetQuotaRequest(tenant=tenant, quota=quota))
        self.tick(0.5)

    def purge(self, wipe=False, keys=None, **selector):
        request = pb.PurgeRequest(namespace_id=NAMESPACE, keys=b"".join(keys or ()), wipe=wipe)
        if selector:
            request = pb.PurgeRequest(selector=selector, wipe=wipe)
        number = self.core.purge(request, int(1e9 * self.now))
        self.settle()
        return self.core.deletions.reply(number)

    def pin(self, seconds, **selector):
        pending = self.core.pins.pin(pb.PinRequest(selector=selector, duration_ms=1000 * seconds))
        self.settle()
        return pending()

    def count(self, keys, **options):
        return sum(self.present(keys, **options))

    def listing(self, **fields):
        listing = Listing(self.core, pb.ListRequest(**fields))
        while not listing.step():
            pass
        return listing.document()

    def _apply(self, segment, orders):
        segment.state.apply(orders)
        for copy in orders.copies:
            if copy.is_wipe:
                segment.wipes.append(copy)
            if not (copy.is_wipe and segment.holds_wipes):
                segment.state.end_copy(copy.number, True)
