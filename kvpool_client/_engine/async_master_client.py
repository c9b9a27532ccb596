"""Talks to the master from a thread of its own, for a caller that cannot afford to wait."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import MAX_BATCH_REQUESTS, MAX_MESSAGE_BYTES
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb

logger = logging.getLogger(__name__)

_PROBE_S = 0.5
_MAX_UNSENT_REPORTS = 1024


@dataclass(eq=False, slots=True)
class PendingCall:
    """Poll `done`. `replies` is then None if the master did not answer."""

    requests: Sequence[pb.Request]
    dump_reports: Sequence[pb.DumpReport]
    replies: Sequence[pb.Reply] | None = None
    done: bool = False


class AsyncMasterClient:
    """Sends letters in order, many in one round trip. With the master down, they fail at once."""

    def __init__(self, master: MasterClient, slow_s: float) -> None:
        self._master, self._slow_s = master, slow_s
        self._letters: deque[PendingCall] = deque()
        # Sent when the master returns, or it would show their requests as pending for good.
        self._unsent: deque[pb.DumpReport] = deque(maxlen=_MAX_UNSENT_REPORTS)
        self._wake = threading.Event()
        self._answered = threading.Condition()
        self._up, self._closing = True, False
        self._probe_at = 0.0
        self._sent_at: float | None = None
        self._thread = threading.Thread(target=self._run, name="kvpool-courier", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        """False while the master is down, or a round trip is taking longer than `slow_s`."""
        sent_at = self._sent_at
        return self._up and (sent_at is None or time.monotonic() - sent_at < self._slow_s)

    def send(
        self, requests: Sequence[pb.Request] = (), dump_reports: Sequence[pb.DumpReport] = ()
    ) -> PendingCall:
        letter = PendingCall(requests, dump_reports, done=not self._up or self._closing)
        if not letter.done or dump_reports:
            self._letters.append(PendingCall((), dump_reports) if letter.done else letter)
            self._wake.set()
        return letter

    def wait_for(self, letter: PendingCall, seconds: float) -> None:
        with self._answered:
            self._answered.wait_for(lambda: letter.done, seconds)

    def close(self) -> None:
        """Gives a healthy master a moment to take the last letters."""
        self._closing = True
        self._wake.set()
        self._thread.join(self._slow_s)
        self._master.close()

    def _run(self) -> None:
        while self._letters or not self._closing:
            if not self._letters:
                self._wake.wait(None if self._up else self._probe_at - time.monotonic())
                self._wake.clear()
            letters = self._take()
            if self._up and letters:
                self._deliver(letters)
            for letter in letters:
                self._unsent.extend(letter.dump_reports if letter.replies is None else ())
                letter.done = True
            with self._answered:
                self._answered.notify_all()
            if (
                not (self._up or self._letters or self._closing)
                and time.monotonic() >= self._probe_at
            ):
                self._deliver([])
            while self._up and self._unsent:
                self._letters.appendleft(PendingCall((), [self._unsent.pop()]))

    def _take(self) -> list[PendingCall]:
        letters, count, size_bytes = [], 0, 0
        # Half of each limit, which leaves room for the letter that crosses it.
        while (
            self._letters and 2 * count < MAX_BATCH_REQUESTS and 2 * size_bytes < MAX_MESSAGE_BYTES
        ):
            letters.append(letter := self._letters.popleft())
            for message in (*letter.requests, *letter.dump_reports):
                count, size_bytes = count + 1, size_bytes + message.ByteSize()
        return letters

    def _deliver(self, letters: list[PendingCall]) -> None:
        self._sent_at = time.monotonic()
        try:
            replies = self._master.exchange(
                [request for letter in letters for request in letter.requests],
                [report for letter in letters for report in letter.dump_reports],
            )
        except Exception as error:  # If this thread ended, its letters would never be done.
            if self._up and not self._closing:
                expected = isinstance(error, PoolUnavailable)
                logger.warning("going on without the pool: %s", error, exc_info=not expected)
            self._up, self._probe_at = False, time.monotonic() + _PROBE_S
            return
        finally:
            self._sent_at = None
        if not self._up:
            logger.info("joined the pool")
        self._up = True
        remaining = iter(replies)
        for letter in letters:
            letter.replies = [reply for _, reply in zip(letter.requests, remaining, strict=False)]
