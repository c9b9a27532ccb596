"""Records where one request's time went in the engine. kvpool.proto describes the result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvpool_client._engine.jobs import JobResult
from kvpool_client._proto import kvpool_pb2 as pb

Phase = Literal["queue", "load", "prefill", "decode"]
SpanName = Literal[Phase, "lookup", "save"]

_MAX_SEPARATE_SPANS = 10  # After these, a span is added to the last one of its name.
_MAX_TRANSFERS = 8  # In a span's message. The quickest ones share the last row.
_MAX_NAME_LENGTH = 200
_MIN_REQUEUE_S = 0.001  # A load is followed by a moment in the queue, which is not worth a span.
_OTHERS = "(others)"


@dataclass(slots=True)
class _Interval:
    """Some work that may have been done in several parts, at once or one after another."""

    start_s: float
    end_s: float
    seconds: float = 0.0  # For how long any part was under way.

    def extend(self, start_s: float, end_s: float) -> None:
        self.seconds += max(0, end_s - max(start_s, self.end_s)) + max(0, self.start_s - start_s)
        self.start_s, self.end_s = min(self.start_s, start_s), max(self.end_s, end_s)


@dataclass(slots=True)
class _NodeTransfer(_Interval):
    """What all the ranks moved to or from one node, by one path."""

    moved_bytes: int = 0
    failed_blocks: int = 0


@dataclass(slots=True)
class _TimelineSpan(_Interval):
    """One row of a timeline."""

    name: str = ""
    count: int = 0
    has_failed: bool = False
    # By the node's name, the path, and whether the segment is a disk.
    transfers: dict[tuple[str, str, bool], _NodeTransfer] = field(default_factory=dict)


class RequestTimeline:
    """The spans of one request. Its size does not grow with the request's length.

    The request is in one phase at a time, and begins in the queue. Lookups and saves run beside
    the phases.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.phase: Phase | None = "queue"  # None once the request has ended.
        self.prefill_tokens = 0  # All that the engine ran during this request's prefill.
        self.prefill_seconds = 0.0
        self._arrived_s = self._phase_start_s = clock()
        self._arrived_wall_s = time.time()
        self._spans: list[_TimelineSpan] = []

    def enter(
        self, phase: Phase | None, *, has_failed: bool = False, results: Sequence[JobResult] = ()
    ) -> None:
        """Ends the present phase, which the other arguments describe, and begins this one."""
        if self.phase in (None, phase):
            return
        assert self.phase
        now_s, start_s = self.clock(), self._phase_start_s
        is_requeue = self.phase == "queue" and start_s > self._arrived_s
        if not (is_requeue and now_s - start_s < _MIN_REQUEUE_S):
            self.add(self.phase, start_s, now_s, has_failed=has_failed, results=results)
        self.phase, self._phase_start_s = phase, now_s

    def add(
        self,
        name: SpanName,
        start_s: float,
        end_s: float,
        *,
        has_failed: bool = False,
        results: Sequence[JobResult] = (),
    ) -> None:
        """Records some work, with the transfers in the ranks' `results`. All saves share a span."""
        span = None
        if name == "save" or len(self._spans) >= _MAX_SEPARATE_SPANS:
            span = next((each for each in reversed(self._spans) if each.name == name), None)
        if span is None:
            span = _TimelineSpan(start_s, start_s, name=name)
            self._spans.append(span)
        span.extend(start_s, end_s)
        span.count += 1
        span.has_failed |= has_failed
        for result in results:
            # A rank may be on a host whose clock differs, so its times are kept inside the span.
            began_s = self._arrived_s + result.started_wall_s - self._arrived_wall_s
            began_s = max(start_s, min(began_s, end_s - result.seconds))
            for share in result.shares:
                key = share.node, share.path, share.is_disk
                if not (transfer := span.transfers.get(key)):
                    transfer = span.transfers[key] = _NodeTransfer(began_s, began_s)
                transfer.extend(began_s, min(end_s, began_s + share.seconds))
                transfer.moved_bytes += share.moved_bytes
                transfer.failed_blocks += share.failed_blocks

    def write_to(self, message: pb.Timeline) -> None:
        """Fills in the spans that have ended. With none, it leaves the message unset."""
        if not self._spans:
            return
        message.arrived_us = _microseconds(self._arrived_wall_s)
        message.prefill_tokens = self.prefill_tokens
        message.prefill_us = _microseconds(self.prefill_seconds)
        for span in sorted(self._spans, key=lambda each: each.start_s):
            row = message.spans.add(
                name=span.name,
                start_us=_microseconds(span.start_s - self._arrived_s),
                duration_us=_microseconds(span.seconds),
                count=span.count,
                has_failed=span.has_failed,
            )
            for (node, path, is_disk), transfer in _slowest_first(span):
                row.transfers.add(
                    node=node[:_MAX_NAME_LENGTH],
                    path=path,
                    tier="" if is_disk is None else "disk" if is_disk else "memory",
                    start_us=_microseconds(transfer.start_s - self._arrived_s),
                    duration_us=_microseconds(transfer.seconds),
                    moved_bytes=transfer.moved_bytes,
                    failed_blocks=transfer.failed_blocks,
                )


def _slowest_first(
    span: _TimelineSpan,
) -> Sequence[tuple[tuple[str, str, bool | None], _NodeTransfer]]:
    rows = sorted(span.transfers.items(), key=lambda row: -row[1].seconds)
    if len(rows) <= _MAX_TRANSFERS:
        return rows
    rest = [transfer for _, transfer in rows[_MAX_TRANSFERS - 1 :]]
    others = _NodeTransfer(
        rest[0].start_s,
        rest[0].end_s,
        rest[0].seconds,
        sum(each.moved_bytes for each in rest),
        sum(each.failed_blocks for each in rest),
    )
    return [*rows[: _MAX_TRANSFERS - 1], ((_OTHERS, "", None), others)]


def _microseconds(seconds: float) -> int:
    return max(0, round(1e6 * seconds))
