"""A client of the master for a caller that must never wait, such as an engine's scheduler."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent import futures

from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import MAX_BATCH_REQUESTS, MAX_MESSAGE_BYTES
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._common.rpc.overload import OverloadPause
from kvpool_client._common.system.backoff import Backoff
from kvpool_client._proto import kvpool_pb2 as pb

logger = logging.getLogger(__name__)

_RECONNECT_S = 0.5
# How long a call that is not urgent waits for another, with which it can share a round trip. An
# engine commits at the end of one step and reserves at the start of the next, well within this.
LINGER_S = 0.005
_NEW_WORK = ("lookup", "locate", "reserve")
_MAX_UNSENT_REPORTS = 1024
_MAX_PROGRESS_REPORTS = 256

Replies = Sequence[pb.Reply]


class PendingCall(futures.Future[Replies | None]):
    """Some requests to the master. Its result is their replies, or None if no master answered."""

    def __init__(
        self,
        requests: Sequence[pb.Request],
        dump_reports: Sequence[pb.DumpReport],
        renewals: Sequence[pb.Renewal] = (),
    ) -> None:
        super().__init__()
        self.requests = requests
        self.dump_reports = dump_reports
        self.renewals = renewals
        self.progress_reports: Sequence[pb.DumpReport] = ()  # These are never sent again.
        self.made_at_s = self.done_at_s = time.monotonic()
        self.due_at_s = self.made_at_s  # It is sent by then, or with any call that is due earlier.

    def set_result(self, result: Replies | None) -> None:
        self.done_at_s = time.monotonic()
        super().set_result(result)

    def wait(self, timeout_s: float) -> None:
        futures.wait([self], timeout_s)


class AsyncMasterClient:
    """Sends calls to the master from a thread of its own, in order and many in one round trip.

    While the master is down, calls fail at once, and the thread tries to connect again. While
    it is overloaded, so do some of the calls that would give it new work.
    """

    def __init__(self, master: MasterClient, slow_s: float) -> None:
        self._master = master
        self._slow_s = slow_s
        self._queue: deque[PendingCall] = deque()
        # Sent when the master returns, or it would show their requests as pending for good.
        self._unsent_reports: deque[pb.DumpReport] = deque(maxlen=_MAX_UNSENT_REPORTS)
        self._progress_reports: deque[pb.DumpReport] = deque(maxlen=_MAX_PROGRESS_REPORTS)
        self._wake = threading.Event()
        self._is_up = True
        self._is_closing = False
        self._backoff = Backoff(_RECONNECT_S)
        self._overload_pause = OverloadPause()
        self._sent_at_s: float | None = None  # Of the round trip that is under way.
        self._thread = threading.Thread(target=self._run, name="kvpool-master", daemon=True)
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        """False while the master is down, or a round trip is taking longer than `slow_s`."""
        sent_at_s = self._sent_at_s
        return self._is_up and (sent_at_s is None or time.monotonic() - sent_at_s < self._slow_s)

    def send(
        self,
        requests: Sequence[pb.Request] = (),
        dump_reports: Sequence[pb.DumpReport] = (),
        *,
        is_urgent: bool = True,
    ) -> PendingCall:
        call = PendingCall(requests, dump_reports)
        if not is_urgent:
            call.due_at_s += LINGER_S
        if self._progress_reports:
            call.progress_reports = [*self._progress_reports]
            self._progress_reports.clear()
        if self._is_up and not (self._is_closing or self._is_held_back(call)):
            self._enqueue(call)
        else:
            call.set_result(None)
            if dump_reports:
                self._enqueue(PendingCall((), dump_reports))
        return call

    def send_with_next_call(self, report: pb.DumpReport) -> None:
        """For a report that is not worth a round trip, and that may be lost."""
        self._progress_reports.append(report)

    def renew(self, renewals: Sequence[pb.Renewal]) -> None:
        if self._is_up and not self._is_closing:
            self._enqueue(PendingCall((), (), renewals))

    def set_troubles(self, troubles: pb.SegmentTroubles | None) -> None:
        """Has later calls avoid these segments."""
        self._master.troubles = troubles

    def describe(self, namespaces: Sequence[pb.Namespace]) -> None:
        """Tells the master of these namespaces, in place of the earlier ones, at the next call."""
        self._master.describe(namespaces)

    def local_segment_ids(self) -> list[int]:
        """The memory segments on this host, as the master last listed them."""
        return [node.segment_id for node in self._master.local_nodes]

    def close(self) -> None:
        """Gives a healthy master a moment to take the last calls."""
        self._is_closing = True
        self._wake.set()
        self._thread.join(self._slow_s)
        self._master.close()

    def _is_held_back(self, call: PendingCall) -> bool:
        return time.monotonic() < self._overload_pause.ends_at_s and any(
            request.WhichOneof("operation") in _NEW_WORK and request.purpose != pb.RETAIN
            for request in call.requests
        )

    def _enqueue(self, call: PendingCall) -> None:
        self._queue.append(call)
        self._wake.set()

    def _run(self) -> None:
        while self._queue or not self._is_closing:
            if not self._queue:
                reconnect_in_s = self._backoff.remaining_s(time.monotonic())
                self._wake.wait(None if self._is_up else reconnect_in_s)
                self._wake.clear()
            self._wait_until_due()
            if calls := self._take_batch():
                self._complete(calls, self._exchange(calls) if self._is_up else None)
            may_reconnect = not (self._is_up or self._queue or self._is_closing)
            if may_reconnect and not self._backoff.is_active(time.monotonic()):
                self._exchange([])
            while self._is_up and self._unsent_reports:
                self._queue.appendleft(PendingCall((), [self._unsent_reports.pop()]))

    def _wait_until_due(self) -> None:
        while self._queue and not self._is_closing:
            wait_s = min(call.due_at_s for call in self._queue.copy()) - time.monotonic()
            if wait_s <= 0:
                return
            self._wake.wait(wait_s)
            self._wake.clear()

    def _take_batch(self) -> list[PendingCall]:
        calls, count, size_bytes = [], 0, 0
        # Half of each limit, which leaves room for the call that crosses it.
        while self._queue and 2 * count < MAX_BATCH_REQUESTS and 2 * size_bytes < MAX_MESSAGE_BYTES:
            call = self._queue.popleft()
            if self._is_held_back(call):
                self._complete([call], None)
                continue
            calls.append(call)
            for message in (
                *call.requests,
                *call.progress_reports,
                *call.dump_reports,
                *call.renewals,
            ):
                count += 1
                size_bytes += message.ByteSize()
        return calls

    def _exchange(self, calls: list[PendingCall]) -> Replies | None:
        """One round trip for all of these calls. None if it failed."""
        self._sent_at_s = sent_at_s = time.monotonic()
        try:
            replies = self._master.exchange(
                [request for call in calls for request in call.requests],
                [
                    report
                    for call in calls
                    for report in (*call.progress_reports, *call.dump_reports)
                ],
                [renewal for call in calls for renewal in call.renewals],
            )
        except Exception as error:  # If this thread ended, its calls would never be done.
            if self._is_up and not self._is_closing:
                is_expected = isinstance(error, PoolUnavailable)
                logger.warning("going on without the pool: %s", error, exc_info=not is_expected)
            self._is_up = False
            self._backoff.start(time.monotonic())
            return None
        finally:
            self._sent_at_s = None
        if not self._is_up:
            logger.info("joined the pool")
        self._is_up = True
        self._overload_pause.on_reply(sent_at_s, time.monotonic(), self._master.was_shed)
        return replies

    def _complete(self, calls: list[PendingCall], replies: Replies | None) -> None:
        start = 0
        for call in calls:
            if replies is None:
                self._unsent_reports.extend(call.dump_reports)
                call.set_result(None)
            else:
                call.set_result(replies[start : start + len(call.requests)])
                start += len(call.requests)
