"""Shares the master's one thread among clients' calls, so that heartbeats never wait behind them.

The event loop runs everything that is ready before it looks for new events. With hundreds of calls
ready, a heartbeat would wait for them all. So calls run for only a short slice in each turn of the
loop, and the rest wait here. The smallest goes first. One that has waited too long is shed: it gets
a quick answer in place of a late one.
"""

import asyncio
import heapq
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvpool_client._common.system.backoff import Backoff

logger = logging.getLogger(__name__)

# Does the next part of a call, and is told whether to shed it. Returns the reply after the last.
Step = Callable[[bool], bytes | None]

_SLICE_S = 0.004
SHED_AFTER_S = 0.15  # Well within an engine's lookup_timeout_s.
# For a while after a call has been shed, the wait is shorter. A queue that stays long serves no
# more calls than a short one, and makes each of them late.
_SHED_AGAIN_AFTER_S = 0.04
_OVERLOAD_LASTS_S = 0.5
# Of any one pause, only this much counts as waiting. So a host that stalls once sheds nothing.
_LONGEST_COUNTED_PAUSE_S = 0.05
_WARN_EVERY_S = 60.0


@dataclass(eq=False)
class _WaitingCall:
    """A call that waits for its next step."""

    step: Step
    reply: "asyncio.Future[bytes]"
    since_s: float  # By the queue's own clock. The call's own steps postpone it.


class SheddingQueue:
    """Runs calls at once while the slice lasts, and queues them after that."""

    def __init__(self, clock_s: Callable[[], float] = time.perf_counter) -> None:
        self._clock_s = clock_s
        self._slice_left_s = _SLICE_S
        self._is_draining = False
        # A call that has ended is removed from each of these once it reaches the front.
        self._by_size: list[tuple[int, int, _WaitingCall]] = []  # A heap.
        self._by_arrival: deque[_WaitingCall] = deque()
        self._numbers = itertools.count()
        self._waited_s = 0.0  # The queue's own clock.
        self._last_read_s = 0.0
        self._overload = Backoff(_OVERLOAD_LASTS_S)
        self._warning_backoff = Backoff(_WARN_EVERY_S)

    async def run(self, step: Step, size_bytes: int) -> bytes:
        """Run a call to its end, and return its reply. `size_bytes` stands for its cost."""
        while self._slice_left_s > 0 and not self._is_draining:
            started_s = self._clock_s()
            try:
                reply = step(False)
            finally:
                self._slice_left_s -= self._clock_s() - started_s
            if reply is not None:
                return reply
        loop = asyncio.get_running_loop()
        if not self._is_draining:
            self._is_draining = True
            self._last_read_s = self._clock_s()
            loop.call_soon(self._drain)
        call = _WaitingCall(step, loop.create_future(), self._now_s())
        heapq.heappush(self._by_size, (size_bytes, next(self._numbers), call))
        self._by_arrival.append(call)
        return await call.reply

    @property
    def is_overloaded(self) -> bool:
        """Whether it has just shed a call."""
        return self._overload.is_active(self._clock_s())

    def _now_s(self) -> float:
        read_s = self._clock_s()
        self._waited_s += min(read_s - self._last_read_s, _LONGEST_COUNTED_PAUSE_S)
        self._last_read_s = read_s
        return self._waited_s

    def _drain(self) -> None:
        """Run one slice. Shedding is quick, so a slice sheds all that is overdue, within reason."""
        began_s = now_s = self._now_s()
        while call := self._next_call(now_s):
            is_shed = self._is_overdue(call, now_s)
            if now_s >= began_s + (_LONGEST_COUNTED_PAUSE_S if is_shed else _SLICE_S):
                asyncio.get_running_loop().call_soon(self._drain)
                return
            self._run_step(call, is_shed)
            started_s, now_s = now_s, self._now_s()
            if not is_shed:
                call.since_s += now_s - started_s
        self._is_draining = False
        self._slice_left_s = _SLICE_S

    def _next_call(self, now_s: float) -> _WaitingCall | None:
        """The oldest if it is overdue, and otherwise the smallest. A cancelled call is done too."""
        while self._by_arrival and self._by_arrival[0].reply.done():
            self._by_arrival.popleft()
        while self._by_size and self._by_size[0][2].reply.done():
            heapq.heappop(self._by_size)
        if len(self._by_size) > 2 * len(self._by_arrival):  # Large calls that were shed pile up.
            self._by_size = [item for item in self._by_size if not item[2].reply.done()]
            heapq.heapify(self._by_size)
        if not self._by_arrival:
            return None
        oldest = self._by_arrival[0]
        return oldest if self._is_overdue(oldest, now_s) else self._by_size[0][2]

    def _is_overdue(self, call: _WaitingCall, now_s: float) -> bool:
        is_overloaded = self._overload.is_active(self._last_read_s)
        return now_s - call.since_s >= (_SHED_AGAIN_AFTER_S if is_overloaded else SHED_AFTER_S)

    def _run_step(self, call: _WaitingCall, is_shed: bool) -> None:
        if is_shed:
            self._overload.start(self._last_read_s)
        if is_shed and not self._warning_backoff.is_active(self._last_read_s):
            self._warning_backoff.start(self._last_read_s)
            logger.warning(
                "the master is overloaded, so some lookups miss and some saves are dropped"
            )
        try:
            reply = call.step(is_shed)
        except Exception as error:
            call.reply.set_exception(error)
            return
        if reply is not None:
            call.reply.set_result(reply)
