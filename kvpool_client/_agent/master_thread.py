"""The thread that makes all of an AsyncAgent's calls to the master."""

import threading
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._common.protocol.constants import MAX_BATCH_REQUESTS, MAX_MESSAGE_BYTES
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._common.system.interruptible import Wakeup
from kvpool_client._proto import kvpool_pb2 as pb


class _QueuedCall(NamedTuple):
    """A message that waits to be sent, and the future of its reply."""

    message: pb.Request | pb.Renewal
    reply: Future[pb.Reply]


class MasterThread:
    """Sends messages to the master in order. Those that are waiting share one round trip.

    A future gets the reply, or the error of MasterClient. If it is cancelled while it waits, its
    message is never sent. Thread-safe.
    """

    def __init__(self, master: MasterClient) -> None:
        self._master = master
        self._queue: deque[_QueuedCall] = deque()
        self._wakeup = Wakeup()  # It is notified once for each message.
        self._lock = threading.RLock()  # A garbage collection can submit inside a submit.
        self._is_closed = False
        threading.Thread(target=self._run, name="kvpool-calls", daemon=True).start()

    def submit(self, message: pb.Request | pb.Renewal, *, first: bool = False) -> Future[pb.Reply]:
        """Queues a message, ahead of the others if `first`. A renewal's reply is empty."""
        call = _QueuedCall(message, Future())
        with self._lock:
            if self._is_closed:
                call.reply.set_exception(PoolUnavailable("the connection to the pool is closed"))
            elif first:
                self._queue.appendleft(call)
            else:
                self._queue.append(call)
        self._wakeup.notify()
        return call.reply

    def close(self) -> None:
        """Has the thread end after the messages that are queued. It does not wait."""
        with self._lock:
            self._is_closed = True
        self._wakeup.notify()

    def _run(self) -> None:
        while not self._is_closed or self._queue:
            self._wakeup.wait()
            self._exchange(self._take_batch())

    def _take_batch(self) -> list[_QueuedCall]:
        calls: list[_QueuedCall] = []
        size_bytes = 0  # It stops at half of the limit, which leaves room for the last message.
        while (
            self._queue and len(calls) < MAX_BATCH_REQUESTS and 2 * size_bytes < MAX_MESSAGE_BYTES
        ):
            call = self._queue.popleft()
            if call.reply.set_running_or_notify_cancel():
                calls.append(call)
                size_bytes += call.message.ByteSize()
        return calls

    def _exchange(self, calls: list[_QueuedCall]) -> None:
        if not calls:
            return
        requests = [call.message for call in calls if isinstance(call.message, pb.Request)]
        renewals = [call.message for call in calls if isinstance(call.message, pb.Renewal)]
        try:
            replies = iter(self._master.exchange(requests, renewals=renewals))
        except Exception as error:  # If this thread ended, no later call would be answered.
            for call in calls:
                if isinstance(error, ConfigError) and len(calls) > 1:
                    self._exchange([call])  # Only the call that was refused must fail.
                else:
                    call.reply.set_exception(error)
            return
        for message, reply in calls:
            reply.set_result(next(replies) if isinstance(message, pb.Request) else pb.Reply())
