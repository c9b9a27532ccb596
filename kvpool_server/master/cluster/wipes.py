"""Has segments overwrite the bytes of purged and expired blocks."""

import itertools
from dataclasses import dataclass

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.master.admin.purges import Purges
from kvpool_server.master.cluster.segments import RegisteredSegment, SegmentRegistry

_FIRST_NUMBER = 1 << 62  # A wipe is sent as a copy, and no copy has so high a number.


@dataclass
class _WipeState:
    """How far one segment has come."""

    wiped: set[int]  # The numbers of the purges for which it needs no more wiping.
    needs_pass: bool  # For another reason than a purge on record.
    wiping: set[int] | None = None  # Those of the pass that is under way.
    order_number: int | None = None


class SegmentWipes:
    """The wipes of all segments.

    After a purge with `wipe`, each segment makes a pass over its free space. Only then is it sent
    the purge to record. So one that stops midway has missed the purge, and starts again.
    """

    def __init__(self, table: Table, segments: SegmentRegistry, purges: Purges) -> None:
        self._table = table
        self._segments = segments
        self._purges = purges
        self._states: dict[RegisteredSegment, _WipeState] = {}  # Of those that can wipe.
        self._busy: dict[RegisteredSegment, None] = {}  # Those that may need a pass, or are in one.
        self._seen_purges_version = 0
        self._numbers = itertools.count(_FIRST_NUMBER)

    def on_joined(self, segment: RegisteredSegment, recorded: set[int], is_unused: bool) -> None:
        node = segment.description
        self._states = {s: state for s, state in self._states.items() if self._segments.has(s)}
        if not node.can_wipe:
            return
        self._table.enable_wipes(segment.slot, node.wipes_expired)
        wiped = set(self._purges.wipe_numbers if is_unused else recorded)
        needs_pass = node.wipes_expired or self._purges.has_forgotten_wipe(recorded)
        self._states[segment] = _WipeState(wiped, needs_pass and not is_unused)
        self._busy[segment] = None

    def first_unwiped(self, segment: RegisteredSegment) -> int | None:
        """The number of the first purge that the segment may not record yet."""
        if not (self._purges.wipe_numbers and (state := self._states.get(segment))):
            return None
        return min(self._purges.wipe_numbers - state.wiped, default=None)

    def advance(self) -> list[RegisteredSegment]:
        """Starts the passes that are due. Returns the segments whose pass has ended."""
        has_new = (
            bool(self._purges.wipe_numbers) and self._seen_purges_version != self._purges.version
        )
        if has_new:
            self._seen_purges_version = self._purges.version
            self._busy = dict.fromkeys(self._states)
        ended = []
        for segment in [*self._busy]:
            if not self._segments.has(segment):
                del self._busy[segment]
            elif not self._table.is_wiping(segment.slot):
                if self._end_pass(segment):
                    ended.append(segment)
                self._begin_pass_if_due(segment)
        if has_new or ended:
            self._forget_finished()
        return ended

    def plan(self) -> list[tuple[int, pb.Copy]]:
        """Returns new orders, each with its segment's slot."""
        orders = []
        for slot, ranges in self._table.plan_wipes():
            state = self._states[self._segments.by_slot[slot]]
            state.order_number = number = next(self._numbers)
            orders.append((slot, pb.Copy(number=number, target_ranges=ranges, is_wipe=True)))
        return orders

    def on_copy_end(self, segment: RegisteredSegment, number: int, is_done: bool) -> None:
        state = self._states.get(segment)
        if state and number == state.order_number:
            state.order_number = None
            self._table.finish_wipe(segment.slot, is_done)

    def _forget_finished(self) -> None:
        """Forgets the wipes that are no longer on record, and that no segment has yet to make."""
        purges = self._purges
        if finished := purges.wipe_numbers.difference(purges.records):
            live = (state for segment, state in self._states.items() if self._segments.has(segment))
            purges.wipe_numbers -= finished.intersection(*(state.wiped for state in live))

    def _end_pass(self, segment: RegisteredSegment) -> bool:
        state = self._states[segment]
        if state.wiping is None:
            return False
        state.wiped = (state.wiped | state.wiping) & self._purges.wipe_numbers
        state.wiping = None
        return True

    def _begin_pass_if_due(self, segment: RegisteredSegment) -> None:
        state = self._states[segment]
        if segment.is_sending_inventory or self._purges.is_removing:
            return
        due = self._purges.wipe_numbers - state.wiped
        if due or state.needs_pass:
            state.wiping, state.needs_pass = due, False
            self._table.wipe_free_space(segment.slot)
        else:
            del self._busy[segment]
