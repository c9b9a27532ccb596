"""The registry of the segments that nodes lend, and of whether each one's heartbeats arrive.

The protocol and the native table both say "node" for a segment, as in `pb.Node` and `add_node`.
"""

import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from kvpool_client._common.protocol.constants import MAX_SEGMENTS
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.master.cluster.lost import LostSegments
from kvpool_server.master.cluster.names import label_of, stable_identity
from kvpool_server.validation import BadRequest

logger = logging.getLogger(__name__)

TICK_S = 0.25  # The period of the master's timers.
DOWN_AFTER_S = 2.0  # After this long without a message, a segment's blocks miss.
GONE_AFTER_S = 30.0  # After this long, it is removed.
STATES = ("up", "draining", "slow", "unreachable", "silent", "lost")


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
    is_stopping: bool = False  # It has asked to leave.
    is_leaving: bool = False  # The master has begun to let it leave.
    # "slow" or "unreachable", if most of the clients that have tried it lately say so.
    trouble: str | None = None
    is_in_doubt: bool = False  # Whether the master is collecting clients' votes on it.
    troubled_clients: int = 0  # How many clients say so now.
    is_avoided: bool = False  # Whether every client is steered away from it for its trouble.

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

    @property
    def is_readable(self) -> bool:
        """Whether its blocks count as hits."""
        return self.is_up and not (self.is_avoided and self.trouble == "unreachable")

    @property
    def state(self) -> str:
        """One of STATES."""
        if not self.is_up:
            return "silent"
        return self.trouble or ("draining" if self.is_draining else "up")

    def __str__(self) -> str:
        return label_of(self.description)


class SegmentRegistry:
    """The segments that are in the pool now. It keeps the native table in step with them."""

    def __init__(self, table: Table, first_version: int) -> None:
        self._table = table
        self.by_slot: dict[int, RegisteredSegment] = {}
        self._slots_by_id: dict[int, int] = {}
        self.draining_ids: set[int] = set()  # Segment ids, so that a drain outlasts a session.
        self.version = first_version  # Rises whenever a segment joins or leaves.
        self.disk_count = 0
        self.lost = LostSegments(sender=first_version)
        self.on_drained: Callable[[pb.Node], None] = lambda _: None  # When such a segment leaves.

    def __iter__(self) -> Iterator[RegisteredSegment]:
        return iter(self.by_slot.values())

    def has(self, segment: RegisteredSegment) -> bool:
        """False once it has been removed, even if another segment has taken its slot."""
        return self.by_slot.get(segment.slot) is segment

    def add(self, description: pb.Node) -> RegisteredSegment:
        """Register a segment, and write the slot that it gets into `description`."""
        segment_id = description.segment_id
        if segment_id in self._slots_by_id:  # It is back before its old stream was seen to end.
            self.remove(self.by_slot[self._slots_by_id[segment_id]], "it opened a new session")
        slot = next(slot for slot in itertools.count() if self._table.is_vacant(slot))
        if slot >= MAX_SEGMENTS:
            raise BadRequest(f"a master takes at most {MAX_SEGMENTS} segments; start another pool")
        description.slot = slot
        self._table.add_segment(
            slot, description.capacity_bytes, description.is_disk, _host_number(description)
        )
        for other in self:  # The memory and the disks of one node have the same name.
            if other.description.name != description.name:
                continue
            if other.description.host != description.host:
                logger.warning(
                    "%s is at both %r and %r. Unless it has moved, give each its own --node-name",
                    other,
                    other.description.host,
                    description.host,
                )
            elif other.is_disk != description.is_disk:
                self._table.pair_segments(slot, other.slot)
        segment = RegisteredSegment(slot, description, is_draining=segment_id in self.draining_ids)
        self.by_slot[slot] = segment
        self._slots_by_id[segment_id] = slot
        self.disk_count += segment.is_disk
        self.version += 1
        self.lost.on_joined(description)
        logger.info("%s joined with %d bytes", segment, description.capacity_bytes)
        return segment

    def remove(self, segment: RegisteredSegment, cause: str | None = None) -> None:
        """Remove a segment and its blocks, unless it has been removed already.

        With a `cause`, the segment counts as lost, unless it was stopping or drained.
        """
        if not self.has(segment):
            return
        is_drained = segment.is_draining and not self._table.usage(segment.slot)[0]
        del self.by_slot[segment.slot]
        del self._slots_by_id[segment.description.segment_id]
        self._table.remove_segment(segment.slot)
        self.disk_count -= segment.is_disk
        self.version += 1
        if is_drained and segment.is_stopping and not segment.is_sending_inventory:
            self.on_drained(segment.description)
        if cause is None or segment.is_stopping or is_drained:
            logger.info("%s left", segment)
            return
        logger.warning("%s is lost: %s", segment, cause)
        # Its node may have restarted and joined again before the old stream was seen to end.
        identity = stable_identity(segment.description)
        if all(stable_identity(other.description) != identity for other in self):
            self.lost.add(segment.description)

    def by_id(self, segment_id: int) -> RegisteredSegment | None:
        return self.by_slot.get(self._slots_by_id.get(segment_id, -1))

    def set_trouble(
        self, segment: RegisteredSegment, trouble: str | None, is_avoided: bool
    ) -> None:
        if (trouble, is_avoided) == (segment.trouble, segment.is_avoided):
            return
        if trouble != segment.trouble:
            logger.warning("%s is %s, its clients say", segment, trouble or "healthy again")
        segment.trouble, segment.is_avoided = trouble, is_avoided
        self._table.set_segment_up(segment.slot, segment.is_readable)
        self._table.set_segment_slow(segment.slot, is_avoided)

    def on_heartbeat(self, segment: RegisteredSegment) -> None:
        """Note that a message has arrived from the segment. Any message counts as a heartbeat."""
        self._set_silence(segment, 0.0)

    def tick(self) -> None:
        """Mark segments that have been silent for too long as down, and later remove them."""
        for segment in list(self):
            self._set_silence(segment, segment.silent_s + TICK_S)
            if segment.silent_s >= GONE_AFTER_S:
                self.remove(segment, f"it was silent for {GONE_AFTER_S:g} s")

    def slots_of(self, segment_ids: Iterable[int]) -> list[int]:
        """The slots of these segments. Unknown ids are left out."""
        return [self._slots_by_id[id_] for id_ in segment_ids if id_ in self._slots_by_id]

    def _set_silence(self, segment: RegisteredSegment, silent_s: float) -> None:
        has_changed = (silent_s < DOWN_AFTER_S) != (segment.silent_s < DOWN_AFTER_S)
        segment.silent_s = silent_s
        if has_changed:
            self._table.set_segment_up(segment.slot, segment.is_readable)
            logger.warning("%s is %s", segment, "back" if segment.is_up else "silent")


def _host_number(description: pb.Node) -> int:
    """A number that the segments of one host share: they have one address and one socket folder."""
    folder = PurePosixPath(description.socket_path).parent
    return zlib.crc32(f"{description.host} {folder}".encode())
