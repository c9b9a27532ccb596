"""Finds the nodes that are slow from this process, and notices when a troubled one has recovered.

Real transfers raise a suspicion, and probes decide it. A probe is a timed read through the same
transport. It is compared with a probe of another node at the same time, so that a busy client or a
congested NIC of its own does not make a node look slow.
"""

import functools
import logging
import math
import random
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._memory.batches import Batch
from kvpool_client._native import Transfer, Values
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_client._transfer.manager import TransferManager
from kvpool_client._transfer.transports.route import Route

logger = logging.getLogger(__name__)

_SLOW_FACTOR = 5  # A node is slow if others are this many times as fast.
_SAMPLE_S = 0.1  # A link's rate is measured over at least this much time at work.
_TASK_COST_BYTES = 64 << 10  # A task's round trip takes about as long as moving this much.
_LARGE_TASK_BYTES = 256 << 10  # The time of larger tasks depends on the rate and little else.
_RATE_KEPT_S = 600.0
# Where all other nodes are on this host, a node is compared with its own best rate, or with this.
_LEAST_NETWORK_RATE = 400e6
_PROBE_BYTES = 4 << 20
_PING_BYTES = 64
_MIN_PROBE_WAIT_S = 0.05
_BLIND_CHECK_EVERY_S = 5.0  # For a link whose rate has no other to be compared with.
# A slow node is probed again after a pause, which doubles each time that it is still or again slow.
_FIRST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 8.0
# A probe only reads. So a node to which only puts are slow is simply tried again, after longer.
_FIRST_PUT_PAUSE_S = 20.0
_LONGEST_PUT_PAUSE_S = 160.0
_LIST_NODES_EVERY_S = 10.0


class _LinkSample(NamedTuple):
    """The rate of one direction of a link, while it was at work."""

    route: Route
    is_put: bool
    bytes_per_s: float
    has_large_tasks: bool
    at_s: float


@dataclass
class _History:
    """What is known of one segment's speed."""

    best_rate: float = 0.0
    checked_at_s: float = -math.inf
    slow_put_samples: int = 0  # In a row.
    pause_s: float = 0.0
    probe_at_s: float = 0.0


class Prober:
    """Keeps a TransferManager's troubles up to date. Its owner calls tick() twice a second.

    Probes wait for nodes, so they run on a thread that exists only while there are some to make.
    """

    def __init__(
        self,
        transfers: TransferManager,
        list_nodes: Callable[[], Sequence[pb.Node]],
        timeout_s: float,
    ) -> None:
        self._transfers = transfers
        self._troubles = transfers.troubles
        self._list_nodes = list_nodes
        self._timeout_s = timeout_s
        # Only tick() and the thread use these, and never both at once.
        self._rates: dict[tuple[int, bool], _LinkSample] = {}  # By segment id, and whether of puts.
        self._histories: dict[int, _History] = {}  # By segment id.
        self._pings: dict[int, Transfer] = {}  # Those under way, by segment id.
        self._nodes: list[pb.Node] = []
        self._listed_at_s = -math.inf
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()

    def tick(self) -> None:
        if self._thread and self._thread.is_alive():
            return
        suspects = [sample for sample in self._take_samples() if self._is_suspect(sample)]
        if suspects or self._troubles.message is not None:
            self._thread = threading.Thread(
                target=self._run, args=[suspects], name="kvpool-probe", daemon=True
            )
            self._thread.start()

    def close(self) -> None:
        self._closing.set()

    # Suspicions, from real transfers.

    def _take_samples(self) -> list[_LinkSample]:
        now_s, samples = time.monotonic(), []
        for route in self._transfers.transports.routes():
            if route.path in ("shm", "disk", "none"):
                continue
            for is_put in (False, True):
                if usage := route.link.take_usage(is_put, _SAMPLE_S):
                    busy_s, size_bytes, tasks = usage
                    rate = (size_bytes + tasks * _TASK_COST_BYTES) / busy_s
                    is_large = size_bytes >= tasks * _LARGE_TASK_BYTES
                    samples.append(_LinkSample(route, is_put, rate, is_large, now_s))
        if samples:
            self._rates = {k: s for k, s in self._rates.items() if s.at_s > now_s - _RATE_KEPT_S}
            self._rates |= {(s.route.node.segment_id, s.is_put): s for s in samples}
        return samples

    def _is_suspect(self, sample: _LinkSample) -> bool:
        segment_id = sample.route.node.segment_id
        if self._is_troubled(segment_id):
            return False
        history = self._histories.setdefault(segment_id, _History())
        history.best_rate = max(history.best_rate, sample.bytes_per_s)
        if rates := self._rates_of_others(sample, troubled=False):
            is_suspect = sample.bytes_per_s * _SLOW_FACTOR < statistics.median_high(rates)
        else:
            is_suspect = (
                sample.bytes_per_s * _SLOW_FACTOR < history.best_rate
                or sample.at_s > history.checked_at_s + _BLIND_CHECK_EVERY_S
                or history.slow_put_samples > 0
            )
        if sample.is_put and not is_suspect:
            history.slow_put_samples = 0
        return is_suspect

    def _rates_of_others(self, sample: _LinkSample, *, troubled: bool) -> list[float]:
        """The latest rates in the same direction, of the other nodes with or without troubles."""
        return [
            other.bytes_per_s
            for (segment_id, is_put), other in self._rates.items()
            if segment_id != sample.route.node.segment_id
            and (is_put, other.route.path) == (sample.is_put, sample.route.path)
            and self._is_troubled(segment_id) == troubled
        ]

    def _is_troubled(self, segment_id: int) -> bool:
        message = self._troubles.message
        return message is not None and segment_id in (*message.slow, *message.unreachable)

    # Verdicts, from probes.

    def _run(self, suspects: list[_LinkSample]) -> None:
        try:
            self._refresh_nodes()
            for sample in suspects:
                self._judge(sample)
            for node, trouble in self._troubles.troubled():
                if trouble == "unreachable":
                    self._ping(node)
                elif time.monotonic() >= self._histories[node.segment_id].probe_at_s:
                    self._probe_slow(node)
        except Exception:
            if not self._closing.is_set():
                logger.exception("kvpool failed to probe a node")

    def _refresh_nodes(self) -> None:
        """List the pool's segments now and then, and forget those that have left."""
        if time.monotonic() < self._listed_at_s + _LIST_NODES_EVERY_S:
            return
        self._listed_at_s = time.monotonic()
        troubled = self._troubles.troubled()
        try:
            self._nodes = [*self._list_nodes()]
        except PoolUnavailable:
            return
        ids = {node.segment_id for node in self._nodes}
        for node, _ in troubled:
            if node.segment_id not in ids:
                self._troubles.clear(node)
        self._histories = {id_: each for id_, each in self._histories.items() if id_ in ids}
        self._pings = {id_: each for id_, each in self._pings.items() if id_ in ids}

    def _judge(self, sample: _LinkSample) -> None:
        node = sample.route.node
        history = self._histories.setdefault(node.segment_id, _History())
        history.checked_at_s = time.monotonic()
        control_rate = self._control_rate(node)
        if sample.bytes_per_s * _SLOW_FACTOR >= control_rate:
            history.slow_put_samples = 0
            return
        # If this client's puts have only ever been slow, it may itself be the cause.
        rates = self._rates_of_others(sample, troubled=False)
        is_unusual = rates or not self._rates_of_others(sample, troubled=True)
        if sample.is_put and sample.has_large_tasks and is_unusual:
            history.slow_put_samples += 1
        if self._probe_rate(node, control_rate / _SLOW_FACTOR) * _SLOW_FACTOR < control_rate:
            self._mark_slow(node, _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        elif history.slow_put_samples >= 3:
            self._mark_slow(node, _FIRST_PUT_PAUSE_S, _LONGEST_PUT_PAUSE_S)

    def _mark_slow(self, node: pb.Node, first_pause_s: float, longest_pause_s: float) -> None:
        now_s, history = time.monotonic(), self._histories[node.segment_id]
        if now_s > history.probe_at_s + _RATE_KEPT_S:
            history.pause_s = 0.0
        history.pause_s = min(max(2 * history.pause_s, first_pause_s), longest_pause_s)
        history.probe_at_s = now_s + history.pause_s
        history.slow_put_samples = 0
        self._troubles.mark(node, "slow")

    def _probe_slow(self, node: pb.Node) -> None:
        control_rate = self._control_rate(node)
        if self._probe_rate(node, control_rate / _SLOW_FACTOR) * _SLOW_FACTOR < control_rate:
            self._mark_slow(node, _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        else:
            self._recover(node)

    def _ping(self, node: pb.Node) -> None:
        """Start a tiny read or look at the last, without waiting long for a node that is silent."""
        if node.segment_id not in self._pings:
            route = self._transfers.transports.get(node)
            self._pings[node.segment_id] = self._transfers.start_probe(route, _scratch(_PING_BYTES))
            self._pings[node.segment_id].wait_for(0.005)
        if self._pings[node.segment_id].done:
            ping = self._pings.pop(node.segment_id)
            if ping.results()[0] != Result.FAILED:
                self._recover(node)

    def _recover(self, node: pb.Node) -> None:
        link = self._transfers.transports.get(node).link
        for is_put in (False, True):  # What was measured until now is out of date.
            link.take_usage(is_put, 0.0)
            self._rates.pop((node.segment_id, is_put), None)
        self._troubles.clear(node)
        self._troubles.on_doubt(node)  # The master still has this client's complaint.
        self._troubles.on_success(node)
        logger.info("kvpool uses node %s again", node.name)

    def _control_rate(self, suspect: pb.Node) -> float:
        """The rate to expect of a node. It is 0 if the pool has no other to use in its place."""
        others = [
            node
            for node in self._nodes
            if not node.is_disk
            and node.segment_id != suspect.segment_id
            and not self._is_troubled(node.segment_id)
        ]
        random.shuffle(others)
        for node in others:
            if node.protocol == suspect.protocol and not self._transfers.transports.is_local(node):
                return self._probe_rate(node, 3 * _PROBE_BYTES / self._timeout_s)
        best_rate = self._histories[suspect.segment_id].best_rate
        return max(best_rate, _LEAST_NETWORK_RATE) if others else 0.0

    def _probe_rate(self, node: pb.Node, lowest_rate: float) -> float:
        """The median rate of three reads. One that is well below `lowest_rate` counts as 0."""
        scratch = _scratch(min(_PROBE_BYTES, node.capacity_bytes // 2))
        work_bytes = scratch.stored_bytes + _TASK_COST_BYTES
        wait_s = work_bytes / lowest_rate if lowest_rate else self._timeout_s
        route = self._transfers.transports.get(node)
        rates: list[float] = []
        while len(rates) < 3 and rates.count(0.0) < 2 and not self._closing.is_set():
            read = self._transfers.start_probe(route, scratch)
            if not read.wait_for(max(wait_s, _MIN_PROBE_WAIT_S)):
                read.cancel()
                read.wait()
            has_failed = read.results()[0] == Result.FAILED
            rates.append(0.0 if has_failed else work_bytes / read.seconds)
        return statistics.median_low(rates or [0.0])


@functools.lru_cache(maxsize=2)
def _scratch(size_bytes: int) -> Values:
    """A destination for probes. Nothing reads it, so they can all share it."""
    return Batch([bytearray(size_bytes)], 1, writable=True).values
