"""Request and reply on an open gRPC stream, in the caller's own thread.

grpcio's public streams pass each message through two more Python threads, and beside an engine's
busy thread every hand-off waits out the GIL's 5 ms switch interval. Its layer below sends and
receives in one wait. This module alone touches that layer.

A KeyboardInterrupt inside grpcio can leave a channel's lock held for good. So each stream has a
channel of its own, which no other thread touches unless the stream is overdue, and an interrupted
stream's channel is never closed.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
from grpc._cython import cygrpc

from kvpool_client._common.system.interruptible import Bell

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class StreamEnded(grpc.RpcError):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


class _Stream:
    def __init__(self, channel: grpc.Channel, method: str) -> None:
        opening = (
            cygrpc.SendInitialMetadataOperation((), 0),
            cygrpc.ReceiveInitialMetadataOperation(0),
        )
        ending = (cygrpc.ReceiveStatusOnClientOperation(0),)
        self._call = channel._channel.segregated_call(
            cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
            *(method.encode(), None, None, None, None),  # No host, deadline, metadata, credentials.
            ((opening, "opening"), (ending, "ending")),
        )
        self._channel, self._due = channel, 2
        self._ended = StreamEnded(grpc.StatusCode.UNAVAILABLE, "the stream ended")

    def exchange(self, request: bytes) -> bytes:
        receive = cygrpc.ReceiveMessageOperation(0)
        if self._call.operate((cygrpc.SendMessageOperation(request, 0), receive), "reply"):
            self._due += 1
            while self._next_event().tag != "reply":
                pass
            reply: bytes | None = receive.message()
            if reply is not None:
                return reply
        self.drain()
        raise self._ended

    def cancel(self, details: str) -> None:
        self._call.cancel(cygrpc.StatusCode.deadline_exceeded, details)

    def drain(self) -> None:
        """Wait for the end of a stream that is ending, which frees it."""
        while self._due:
            self._next_event()
        self._channel.close()

    def _next_event(self) -> Any:
        event = self._call.next_event()
        self._due -= 1
        if event.tag == "ending" and event.batch_operations:
            status = event.batch_operations[0]
            self._ended = StreamEnded(_CODES[status.code()], status.details())
        return event


class Streams:
    """A stream for each thread that is calling at the moment, and a watch on their deadlines."""

    def __init__(self, connect: Callable[[], grpc.Channel], method: str, timeout_s: float) -> None:
        self._connect, self._method = connect, method
        self._idle: list[_Stream] = []
        self._deadlines: dict[_Stream, float] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._bell = Bell()
        self._timeout_s = timeout_s
        self._next_check = 0.0
        threading.Thread(target=self._watch, name="kvpool-deadlines", daemon=True).start()

    def exchange(self, request: bytes, deadline: float) -> bytes:
        """Raises StreamEnded, by the deadline, if no reply comes."""
        with self._lock:
            if self._closed:
                raise StreamEnded(grpc.StatusCode.UNAVAILABLE, "the connection was closed")
            stream = self._idle.pop() if self._idle else _Stream(self._connect(), self._method)
            self._deadlines[stream] = deadline
            if deadline < self._next_check:
                self._bell.ring()
        try:
            reply = stream.exchange(request)
        except StreamEnded:
            raise
        except BaseException:
            stream.cancel("interrupted")
            raise
        finally:
            with self._lock:
                cancelled = self._deadlines.pop(stream, None) is None
        with self._lock:
            if not cancelled and not self._closed:
                self._idle.append(stream)
                return reply
        stream.cancel("the connection was closed")
        stream.drain()
        return reply

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, []
            active = [*self._deadlines]
        self._bell.ring()
        for stream in (*idle, *active):
            stream.cancel("the connection was closed")
        for stream in idle:
            stream.drain()

    def _watch(self) -> None:
        while not self._closed:
            with self._lock:
                now = time.monotonic()
                overdue = [stream for stream, at in self._deadlines.items() if at <= now]
                for stream in overdue:
                    del self._deadlines[stream]
                # A call that starts from now on with most of its time left needs no waking.
                self._next_check = min([now + self._timeout_s / 2, *self._deadlines.values()])
            for stream in overdue:
                stream.cancel(f"no answer within {self._timeout_s:g} s")
            self._bell.wait(self._next_check - now)
