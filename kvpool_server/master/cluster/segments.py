"""The registry of the segments that nodes lend, and of whether each one's heartbeats arrive.

The protocol and the native table both say "node" for a segment, as in `pb.Node` and `add_node`.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.validation import BadRequest

logger = logging.getLogger(__name__)

TICK_S = 0.25  # The period of the master's timers.
DOWN_AFTER_S = 2.0  # After this long without a message, a segment's blocks miss.
GONE_AFTER_S = 30.0  # After this long, it is removed.
MAX_SEGMENTS = 4096


@dataclass(eq=False)
class RegisteredSegment:
    """The master's record of one segment."""

    slot: int
    description: pb.Node
    # The time since its last message. It is counted in the master's own ticks, so that a master
    # which was stalled does not conclude that its segments are down.
    silent_s: float = 0.0
    is_sending_inventory: bool = False  # Until that ends, its free space is not known.
    is_draining: bool = False
    is_leaving: bool = False

    @property
    def is_disk(self) -> bool:
        return self.description.is_disk

    @property
    def is_up(self) -> bool:
        return self.silent_s < DOWN_AFTER_S

    @property
    def is_open(self) -> bool:
        """Whether new blocks may be placed in it."""
        return not (self.is_sending_inventory or self.is_draining or self.is_leaving)

    def __str__(self) -> str:
        return f"{'the disk of ' if self.is_disk else ''}node {self.description.name!r}"


class SegmentRegistry:
    """The segments that are in the pool now. It keeps the native table in step with them."""

    def __init__(self, table: Table, first_version: int) -> None:
        self._table = table
        self.by_slot: dict[int, RegisteredSegment] = {}
        self._slots_by_id: dict[int, int] = {}
        self.draining_ids: set[int] = set()  # Segment ids, so that a drain outlasts a session.
        self.version = first_version  # Rises whenever a segment joins or leaves.

    def __iter__(self) -> Iterator[RegisteredSegment]:
        return iter(self.by_slot.values())

    def has(self, segment: RegisteredSegment) -> bool:
        """False once it has been removed, even if another segment has taken its slot."""
        return self.by_slot.get(segment.slot) is segment

    def add(self, description: pb.Node) -> RegisteredSegment:
        """Register a segment, and write the slot that it gets into `description`."""
        segment_id = description.segment_id
        if segment_id in self._slots_by_id:  # It is back before its old stream was seen to end.
            self.remove(self.by_slot[self._slots_by_id[segment_id]])
        slot = next(slot for slot in itertools.count() if self._table.is_vacant(slot))
        if slot >= MAX_SEGMENTS:
            raise BadRequest(f"a master takes at most {MAX_SEGMENTS} segments; start another pool")
        description.slot = slot
        self._table.add_segment(slot, description.capacity_bytes, description.is_disk)
        for other in self:  # The memory and the disk of one node have the same name.
            if other.description.name == description.name and other.is_disk != description.is_disk:
                self._table.pair_segments(slot, other.slot)
        segment = RegisteredSegment(slot, description, is_draining=segment_id in self.draining_ids)
        self.by_slot[slot] = segment
        self._slots_by_id[segment_id] = slot
        self.version += 1
        logger.info("%s joined with %d bytes", segment, description.capacity_bytes)
        return segment

    def remove(self, segment: RegisteredSegment) -> None:
        """Remove a segment and its blocks, unless it has been removed already."""
        if self.has(segment):
            del self.by_slot[segment.slot]
            del self._slots_by_id[segment.description.segment_id]
            self._table.remove_segment(segment.slot)
            self.version += 1
            logger.info("%s left", segment)

    def on_heartbeat(self, segment: RegisteredSegment) -> None:
        """Note that a message has arrived from the segment. Any message counts as a heartbeat."""
        self._set_silence(segment, 0.0)

    def tick(self) -> None:
        """Mark segments that have been silent for too long as down, and later remove them."""
        for segment in list(self):
            self._set_silence(segment, segment.silent_s + TICK_S)
            if segment.silent_s >= GONE_AFTER_S:
                self.remove(segment)

    def slots_of(self, segment_ids: Iterable[int]) -> list[int]:
        """The slots of these segments. Unknown ids are left out."""
        return [self._slots_by_id[id_] for id_ in segment_ids if id_ in self._slots_by_id]

    def _set_silence(self, segment: RegisteredSegment, silent_s: float) -> None:
        was_up = segment.is_up
        segment.silent_s = silent_s
        if segment.is_up != was_up:
            self._table.set_segment_up(segment.slot, segment.is_up)
            logger.warning("%s is %s", segment, "back" if segment.is_up else "silent")
