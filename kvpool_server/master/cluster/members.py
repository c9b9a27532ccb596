"""Tells the next master which segments to expect, so that it notices those that never join it.

A host that fails may take the leader and a node with it. So a few segments, the keepers, hold the
list of all segments, and send it to the next master.
"""

import logging

from kvpool_client._common.protocol.constants import MAX_SEGMENTS
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.cluster.names import Identity, label_of, stable_identity
from kvpool_server.master.cluster.segments import TICK_S, RegisteredSegment, SegmentRegistry

logger = logging.getLogger(__name__)

REJOIN_S = 10.0  # How long after a term's first segment the others must have joined.
_KEEPERS = 4


class Members:
    """The list of a term's segments, and the segments of the last term that are still awaited."""

    def __init__(self, segments: SegmentRegistry) -> None:
        self._segments = segments
        self._awaited: dict[Identity, pb.Node] = {}
        self._joined: set[Identity] = set()  # While segments are awaited.
        self._wait_left_s = REJOIN_S
        self._listed_state: tuple[int, int] | None = None
        self._list = pb.Members()
        self._keepers: set[RegisteredSegment] = set()
        self.version = 0

    def on_joined(self, description: pb.Node, kept: pb.Members) -> None:
        """Take a segment's first message. A list that comes late in the term is out of date."""
        if self._wait_left_s <= 0:
            return
        self._joined.add(stable_identity(description))
        self._awaited.pop(stable_identity(description), None)
        for member in kept.segments:
            if stable_identity(member) not in self._joined and len(self._awaited) < MAX_SEGMENTS:
                # A copy, since a part of the message would keep all of it in memory.
                copy = pb.Node.FromString(member.SerializeToString())
                self._awaited[stable_identity(copy)] = copy

    def version_for(self, segment: RegisteredSegment) -> int:
        """A number that changes with the segment's list. It is 0 if the list is empty."""
        return self.version if segment in self._keepers else 0

    def list_for(self, segment: RegisteredSegment) -> pb.Members:
        return self._list if segment in self._keepers else pb.Members()

    def tick(self) -> None:
        if self._joined:
            self._wait_left_s -= TICK_S
            if self._wait_left_s <= 0:
                self._stop_waiting()
        state = self._segments.version, len(self._awaited)
        if state != self._listed_state:
            self._listed_state = state
            self._make_list()

    def _stop_waiting(self) -> None:
        lost = self._segments.lost
        for identity in self._awaited.keys() - map(stable_identity, lost):
            logger.warning("%s is lost: it has not rejoined", label_of(self._awaited[identity]))
            lost.add(self._awaited[identity])
        self._awaited.clear()
        self._joined.clear()

    def _make_list(self) -> None:
        staying = [segment for segment in self._segments if not segment.is_stopping]
        descriptions = [*(segment.description for segment in staying), *self._awaited.values()]
        self._list = pb.Members(segments=descriptions[:MAX_SEGMENTS])
        self.version += 1
        # The first segment of each host comes before the second of any.
        first_by_host = {segment.description.host: segment for segment in reversed(staying)}
        firsts = sorted(first_by_host.values(), key=lambda segment: segment.slot)
        self._keepers = {*[*dict.fromkeys(firsts + staying)][:_KEEPERS]}
