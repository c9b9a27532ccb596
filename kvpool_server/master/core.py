"""The master's core: all of its state, and the way in for every call that uses it.

It uses no network, and takes its clocks and its randomness as arguments, so that a test or a
simulation can drive it.
"""

import math
from collections.abc import Callable

from kvpool_client._common.protocol.constants import COPY_S
from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master import checks
from kvpool_server.master._table import EvictionPolicy, Table
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.admin.pauses import Pauses
from kvpool_server.master.admin.purges import MAX_PURGES, Purges
from kvpool_server.master.admin.quotas import Quotas
from kvpool_server.master.admin.registry import Registry
from kvpool_server.master.cluster.doubts import Doubts
from kvpool_server.master.cluster.drains import Drains
from kvpool_server.master.cluster.names import is_named, not_found
from kvpool_server.master.cluster.namespaces import Namespaces
from kvpool_server.master.cluster.scratch import ScratchSpace
from kvpool_server.master.cluster.segments import SegmentRegistry
from kvpool_server.master.cluster.sessions import GRACE_S, SegmentSessions
from kvpool_server.master.control.deletions import Deletions
from kvpool_server.master.control.pins import Pins
from kvpool_server.master.control.policies import Policies
from kvpool_server.master.control.selection import JobResults
from kvpool_server.master.observe.capture import CallLog
from kvpool_server.master.observe.dump_reports import DumpReports
from kvpool_server.master.observe.misses import MissTracker
from kvpool_server.master.observe.models import ModelUsage
from kvpool_server.master.observe.prompts import PromptUsage
from kvpool_server.master.observe.tenants import TenantUsage
from kvpool_server.master.observe.watch import ChangeLog, ChangeLogLimits
from kvpool_server.master.requests import BatchRun, Requests
from kvpool_server.sizes import parse_size

_MAX_RESERVE_DELAY_S = 0.5  # For how long after a term begins reserves may have to wait.
_RECONNECT_S = 2.0  # How long after a term begins the nodes are expected to have reconnected.


class Core:
    """The master's state for one term. It starts empty, and the segments' inventories fill it."""

    def __init__(
        self,
        clock_s: Callable[[], float],
        seed: int,
        eviction: str = "lru",
        caps: Caps = Caps(),  # noqa: B008
        term: int = 0,
        *,
        wall_clock_s: Callable[[], float] | None = None,
        grace_s: float = GRACE_S,
        max_purges: int = MAX_PURGES,
        change_log_limits: ChangeLogLimits = ChangeLogLimits(),  # noqa: B008
    ) -> None:
        """`wall_clock_s` gives the time since 1970, for expiry. By default it is `clock_s`."""
        self._clock_s = clock_s
        self._wall_clock_s = wall_clock_s or clock_s
        self._started_s = clock_s()
        self.eviction = eviction
        self.term = term
        self.table = table = Table(seed, EvictionPolicy[eviction], copy_timeout_s=COPY_S)
        table.client_cap_bytes = caps.client_bytes
        table.set_defaults(
            caps.namespace_bytes, math.ceil(1000 * caps.default_ttl_s), caps.retain_share
        )
        self._advance_clock()
        self.segments = SegmentRegistry(table, first_version=seed >> 1)
        self.changes = ChangeLog(table, seed, change_log_limits)
        self.purges = Purges(
            table, seed, self.changes.on_namespace_purged, max_purges, self._is_any_segment_away
        )
        registry = Registry(lambda: 1_000_000 * self.wall_ms)
        self.quotas = Quotas(table, registry)
        self.namespaces = Namespaces(table, caps, self.quotas)
        self.call_log = CallLog(self.namespaces, clock_s, seed)
        self.pauses = Pauses()
        self.sessions = SegmentSessions(
            table, self.segments, self.purges, self.pauses, self.namespaces, registry, term, grace_s
        )
        self.drains = Drains(table, self.segments)
        self.dump_reports = DumpReports()
        self._jobs = JobResults(table)
        self.deletions = Deletions(table, self.purges, self.sessions, self.dump_reports, self._jobs)
        self.pins = Pins(table, self.segments, self.dump_reports, self._jobs)
        self.models = ModelUsage(table, self.namespaces)
        self.prompts = PromptUsage(self.models)
        self.tenants = TenantUsage(table, self.namespaces, self.quotas)
        self.misses = MissTracker(table, self.segments, self.namespaces, self.pauses, clock_s)
        self.doubts = Doubts(self.segments)
        self.policies = Policies(table, self.dump_reports)
        self.requests = Requests(
            table,
            self.segments,
            self.pauses,
            self.policies,
            self.models,
            self.tenants,
            self.misses,
            self.prompts,
            ScratchSpace(table, self.segments, clock_s),
        )

    @property
    def age_s(self) -> float:
        return self._clock_s() - self._started_s

    @property
    def wall_ms(self) -> int:
        return int(1000 * self._wall_clock_s())

    @property
    def delays_reserves(self) -> bool:
        """Whether reserves should wait, because the term is new and nodes are still reconnecting.

        A put at that time could evict from the first segment to return, although the next has room.
        """
        if self.age_s >= _MAX_RESERVE_DELAY_S:
            return False
        has_memory = any(segment.is_open and not segment.is_disk for segment in self.segments)
        return not has_memory or self.table.totals.recovered_blocks > 0

    @property
    def delays_admin_commands(self) -> bool:
        """Whether an admin's command should wait for segments to bring their purges and pauses."""
        expects_first_segment = not self.segments.by_slot and self.age_s < _RECONNECT_S
        return expects_first_segment or self.delays_reserves or self.sessions.in_grace

    def is_rebuilding(self) -> bool:
        """Whether blocks that miss now may be about to come back with their segments."""
        awaits_inventory = any(segment.is_sending_inventory for segment in self.segments)
        return self.age_s < _RECONNECT_S or self.sessions.in_grace or awaits_inventory

    def hello(self, request: pb.HelloRequest) -> pb.HelloReply:
        """Register a client's namespaces, parse its size settings, and list the segments."""
        checks.check_hello(request)
        sizes = {name: parse_size(name[:64], text) for name, text in request.sizes.items()}
        for namespace in request.namespaces:
            self.namespaces.describe(namespace)
        return pb.HelloReply(
            size_bytes=sizes,
            nodes=[segment.description for segment in self.segments],
            nodes_version=self.segments.version,
            warnings=self.namespaces.warnings(*request.namespaces),
            knows_policies=True,
            lends_scratch=True,
        )

    def exchange(self, batch: pb.RequestBatch, stream_id: int) -> pb.ReplyBatch:
        """Run a whole batch at once. Its reservations belong to the stream `stream_id`."""
        run = self.begin_batch(batch, stream_id)
        while not run.step(is_shed=False):
            pass
        return run.replies

    def begin_batch(self, batch: pb.RequestBatch, stream_id: int) -> BatchRun:
        """Check a batch, and return it ready to be run a request at a time."""
        checks.check_batch(batch)
        self._advance_clock()
        return BatchRun(
            self.requests, self.segments, self.dump_reports, self.call_log, batch, stream_id
        )

    def forget(self, request: pb.ForgetRequest) -> pb.ForgetReply:
        """Forget a node's lost and absent segments, and what clients have said of its live ones."""
        lost_count = max(
            self.segments.lost.forget(request.node), self.sessions.durable.forget(request.node)
        )
        live = [s for s in self.segments if is_named(s.description, request.node)]
        if not (lost_count or live):
            raise not_found(request.node)
        return pb.ForgetReply(forgotten_segments=lost_count + sum(map(self.doubts.forget, live)))

    def purge(self, request: pb.PurgeRequest, now_ns: int) -> int:
        """Begin to remove the blocks. Returns the purge's number, which segments record."""
        return self.deletions.start(request, now_ns)

    def is_purge_recorded(self, number: int) -> bool:
        """Whether every segment that is up has recorded this purge."""
        if self.delays_admin_commands or not self.deletions.has_removed(number):
            return False
        return not any(session.segment.is_up for session in self.sessions.lacking_purge(number))

    def tick(self) -> None:
        """Do the periodic work. Call it every TICK_S."""
        self._advance_clock()
        self.collect_evictions()
        self._jobs.collect()
        self.dump_reports.advance(self.age_s)
        self.segments.tick()
        self.doubts.tick()
        self.sessions.tick()
        self.changes.tick()
        self.call_log.tick()

    def collect_evictions(self) -> None:
        """Add the table's latest evictions to the figures of models and tenants."""
        for id_, count in self.table.take_evictions():
            self.models.count_evictions(NamespaceId(id_), count)
            self.tenants.count(NamespaceId(id_), evictions=count)

    def _is_any_segment_away(self) -> bool:
        return self.sessions.is_any_away()

    def _advance_clock(self) -> None:
        now_ms = int(1000 * (self._clock_s() - self._started_s))
        self.table.advance(now_ms, int(1000 * self._wall_clock_s()))
