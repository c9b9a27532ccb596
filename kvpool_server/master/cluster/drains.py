"""The Drain RPC, which moves all blocks off a node."""

import weakref

from kvpool_client._common.system.address import Address
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import CopyPurpose, Table
from kvpool_server.master.checks import NotFound
from kvpool_server.master.cluster.names import is_named, not_found
from kvpool_server.master.cluster.segments import RegisteredSegment, SegmentRegistry


class Drains:
    """The progress of the drains that are under way.

    A drain goes over a segment in passes, until no block is left or a pass moves none. The caller
    repeats its request, and each request starts the next pass if the last one has ended.
    """

    def __init__(self, table: Table, segments: SegmentRegistry) -> None:
        self._table, self._segments = table, segments
        self._blocks_before_pass = weakref.WeakKeyDictionary[RegisteredSegment, int]()
        # The pool's count of failed copies when each segment's last pass began.
        self._failures_before = weakref.WeakKeyDictionary[RegisteredSegment, int]()

    def apply(self, request: pb.DrainRequest) -> pb.DrainReply:
        """Start, continue or undo the drain of a node, and say how far it has come."""
        segments = [s for s in self._segments if is_named(s.description, request.node)]
        if not segments:
            if any(is_named(lost, request.node) for lost in self._segments.lost):
                raise NotFound(
                    f"{request.node[:100]!r} is lost, so it has nothing to drain. Start it again, "
                    "or remove it with 'kvpool forget'."
                )
            raise not_found(request.node)
        for segment in segments:  # Close all first, or blocks would move from one to another.
            self._set_draining(segment, not request.undo)
        is_settled = True
        if not request.undo:
            for segment in segments:
                if not self._continue_drain(segment):
                    is_settled = False
        if is_settled:  # So that a later request tries again.
            for segment in segments:
                self._blocks_before_pass.pop(segment, None)
        blocks_left = sum(self._table.usage(segment.slot)[0] for segment in segments)
        stuck = [] if request.undo else [s for s in segments if any(self._table.usage(s.slot))]
        causes = filter(None, (self._obstacle(segment, is_settled) for segment in stuck))
        return pb.DrainReply(blocks_left=blocks_left, settled=is_settled, cause=next(causes, ""))

    def _obstacle(self, segment: RegisteredSegment, is_settled: bool) -> str | None:
        """What keeps a segment's blocks from moving, and what to do about it."""
        blocks, used_bytes, unfinished_blocks = self._table.usage(segment.slot)
        if not segment.is_up:
            return f"{segment} is silent. See whether it runs and can reach the master"
        if segment.trouble:
            return f"{segment} is {segment.trouble} from other hosts. Check its data port and link"
        if not blocks:
            return f"clients are still writing to {segment}" if unfinished_blocks else None
        others = [other for other in self._segments if other.is_open]
        targets = [other for other in others if other.is_disk == segment.is_disk]
        if segment.is_disk and not targets:
            return (
                f"{segment} is the last open disk, and the pool's free memory is too small for "
                "its blocks. Add a disk or a node"
                if is_settled
                else None
            )
        if not targets:
            return "no other node takes blocks. Start one, or undo another drain"
        if not any(target.is_readable for target in targets):
            states = ", ".join(f"{target} is {target.state}" for target in targets[:3])
            return f"no other node can take blocks now: {states}"
        if self._table.copy_totals.failed_blocks > self._failures_before.get(segment, 0):
            address = Address(segment.description.host, segment.description.port)
            return (
                f"copies from {segment} fail. Check that the other nodes can reach {address}, and "
                "see their logs"
            )
        if is_settled:
            return (
                f"the blocks of {segment}, of {used_bytes // blocks:,} bytes on average, find no "
                "room on the other nodes. Add a node that is large enough"
            )
        return None

    def _set_draining(self, segment: RegisteredSegment, is_draining: bool) -> None:
        segment.is_draining = is_draining
        if is_draining:
            self._segments.draining_ids.add(segment.description.segment_id)
        else:
            self._segments.draining_ids.discard(segment.description.segment_id)
        self._table.set_segment_open(segment.slot, segment.is_open)

    def _continue_drain(self, segment: RegisteredSegment) -> bool:
        """Start another pass if one is needed. Returns True if there is no more to do."""
        blocks, _, unfinished_blocks = self._table.usage(segment.slot)
        if segment.is_sending_inventory or self._table.is_emptying(segment.slot):
            return False
        if blocks == 0 or blocks == self._blocks_before_pass.get(segment):
            return not unfinished_blocks
        self._blocks_before_pass[segment] = blocks
        self._failures_before[segment] = self._table.copy_totals.failed_blocks
        self._table.empty_segment(segment.slot, CopyPurpose.drain)
        return False
