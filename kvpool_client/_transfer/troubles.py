"""Records which segments this process cannot reach or finds slow, and which it finds healthy."""

import logging
import threading
from collections.abc import Callable
from typing import Literal

from kvpool_client._proto import kvpool_pb2 as pb

logger = logging.getLogger(__name__)

Trouble = Literal["slow", "unreachable"]


class TroubleLog:
    """A thread-safe record of this process's troubles with segments.

    A failed transfer marks its segment as unreachable at once. The prober in _agent/prober.py finds
    the slow segments, and it alone clears a mark.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._troubled: dict[int, tuple[pb.Node, Trouble]] = {}  # By segment id.
        self._healthy: set[int] = set()  # The ids of those that have gone well since the last take.
        self._doubted: set[int] = set()  # The ids of those that the master has complaints of.
        self._is_closed = False
        # The troubles as the master takes them, or None if there are none. It is replaced whole.
        self.message: pb.SegmentTroubles | None = None
        self.on_change: Callable[[pb.SegmentTroubles | None], None] = lambda _: None

    def troubled(self) -> list[tuple[pb.Node, Trouble]]:
        with self._lock:
            return [*self._troubled.values()]

    def on_failure(self, node: pb.Node) -> None:
        self.mark(node, "unreachable")

    def on_success(self, node: pb.Node) -> None:
        """Note that bytes have moved over the network."""
        self._healthy.add(node.segment_id)

    def on_doubt(self, node: pb.Node) -> None:
        """Note that the master has complaints of a segment, so a success with it is news."""
        with self._lock:
            self._doubted.add(node.segment_id)

    def has_news(self) -> bool:
        """Whether the master should hear from this process now."""
        with self._lock:
            return bool(self._troubled or self._doubted & self._healthy)

    def mark(self, node: pb.Node, trouble: Trouble) -> None:
        """A probe that ends after a transfer has failed does not make the segment merely slow."""
        with self._lock:
            _, earlier = self._troubled.get(node.segment_id, (None, None))
            if self._is_closed or earlier in (trouble, "unreachable"):
                return
            self._troubled[node.segment_id] = node, trouble
            self._publish()
        logger.warning("kvpool avoids node %s, which is %s from here", node.name, trouble)

    def clear(self, node: pb.Node) -> None:
        """End the trouble with a segment, since it has recovered or has left the pool."""
        with self._lock:
            if self._troubled.pop(node.segment_id, None):
                self._publish()

    def take_healthy(self) -> list[int]:
        """Return the ids of the segments that have gone well since the last call."""
        with self._lock:
            healthy, self._healthy = self._healthy, set()
            self._doubted -= healthy
            return [*healthy.copy().difference(self._troubled)]

    def forget_healthy(self) -> None:
        """Discard the successes that are not news."""
        with self._lock:
            self._healthy &= self._doubted

    def close(self) -> None:
        """Ignore later failures, which come from closing the links."""
        self._is_closed = True

    def _publish(self) -> None:
        message = pb.SegmentTroubles()
        for segment_id, (_, trouble) in self._troubled.items():
            getattr(message, trouble).append(segment_id)
        self.message = message if self._troubled else None
        self.on_change(self.message)


class RankTroubles:
    """The troubles of an engine's ranks, for its scheduler, which calls the master for them all.

    Ranks can report only with a step. What an idle engine last heard may be out of date, so an old
    "unreachable" counts as "slow": puts still avoid that segment, but loads try it again.
    """

    REPEAT_S = 0.5  # How often a rank repeats its troubles, if there are steps.
    _FRESH_S = 2.0

    def __init__(self) -> None:
        self._by_rank: dict[int, tuple[pb.SegmentTroubles, float]] = {}  # With when they came.

    def update(self, rank: int, troubles: pb.SegmentTroubles | None, now_s: float) -> None:
        if troubles is None:
            self._by_rank.pop(rank, None)
        else:
            self._by_rank[rank] = troubles, now_s

    def merged(self, now_s: float) -> pb.SegmentTroubles | None:
        if not self._by_rank:
            return None
        slow: set[int] = set()
        unreachable: set[int] = set()
        for troubles, at_s in self._by_rank.values():
            slow.update(troubles.slow)
            (unreachable if now_s < at_s + self._FRESH_S else slow).update(troubles.unreachable)
        return pb.SegmentTroubles(slow=slow - unreachable, unreachable=unreachable)
