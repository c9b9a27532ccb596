"""The Drain RPC, which moves all blocks off a node."""

import weakref

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import CopyPurpose, Table
from kvpool_server.master.checks import NotFound
from kvpool_server.master.cluster.segments import RegisteredSegment, SegmentRegistry


class Drains:
    """The progress of the drains that are under way.

    A drain goes over a segment in passes, until no block is left or a pass moves none. The caller
    repeats its request, and each request starts the next pass if the last one has ended.
    """

    def __init__(self, table: Table, segments: SegmentRegistry) -> None:
        self._table, self._segments = table, segments
        self._blocks_before_pass = weakref.WeakKeyDictionary[RegisteredSegment, int]()

    def apply(self, request: pb.DrainRequest) -> pb.DrainReply:
        """Start, continue or undo the drain of a node, and say how far it has come."""
        segments = [s for s in self._segments if _is_named(s.description, request.node)]
        if not segments:
            raise NotFound(f"no node is named {request.node[:100]!r}; 'kvpool status' lists them")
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
        return pb.DrainReply(blocks_left=blocks_left, settled=is_settled)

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
        self._table.empty_segment(segment.slot, CopyPurpose.drain)
        return False


def _is_named(description: pb.Node, name: str) -> bool:
    """Whether `name` is the node's whole name, or the host in its HOST:PORT."""
    return name in (description.name, description.name.rpartition(":")[0].strip("[]"))
