"""The `Exchange` streams to one master, and the deadlines of the calls on them."""

import logging
import threading
import time

import grpc

from kvpool_client._common.rpc.private_api_stream import (
    PrivateApiChanged,
    PrivateApiStream,
    check_private_api,
)
from kvpool_client._common.rpc.public_api_stream import PublicApiStream
from kvpool_client._common.rpc.streams import ChannelFactory, ExchangeStream, StreamEnded
from kvpool_client._common.system.interruptible import Wakeup
from kvpool_client._proto import kvpool_pb2 as pb

logger = logging.getLogger(__name__)

_CLOSED = "the connection was closed"


class _StreamFactory:
    """Opens streams on grpcio's private layer until that fails once, and then on its public API."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._has_checked = False
        self._has_fallen_back = False

    def open(self, open_channel: ChannelFactory) -> ExchangeStream:
        if not self._has_fallen_back:
            try:
                if not self._has_checked:  # Two threads may both check, which does no harm.
                    check_private_api(open_channel)
                    self._has_checked = True
                return PrivateApiStream(open_channel)
            except PrivateApiChanged as error:
                self.fall_back(error)
        return PublicApiStream(open_channel)

    def fall_back(self, error: PrivateApiChanged) -> None:
        with self._lock:
            if self._has_fallen_back:
                return
            self._has_fallen_back = True
        logger.warning(
            "kvpool: the private layer of grpcio %s is not as expected (%s). Calls to the master "
            "use grpcio's public API, which is slower. Upgrade kvpool, or install an older grpcio.",
            grpc.__version__,
            error,
        )


_stream_factory = _StreamFactory()  # A process has one grpcio, so it decides once.


class StreamPool:
    """A thread-safe pool with one stream for each call that is in progress.

    A stream outlives its calls, so gRPC cannot give each call a deadline. Instead, a background
    thread cancels the stream of any call that is overdue.
    """

    def __init__(self, open_channel: ChannelFactory, timeout_s: float) -> None:
        self._open_channel = open_channel
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._idle: list[ExchangeStream] = []
        self._deadlines: dict[ExchangeStream, float] = {}  # Of the streams that are in use.
        self._is_closed = False
        self._next_check_at = 0.0
        self._check_now = Wakeup()
        threading.Thread(target=self._cancel_overdue, name="kvpool-deadlines", daemon=True).start()

    def exchange(self, batch: pb.RequestBatch, deadline: float) -> pb.ReplyBatch:
        """Send a batch and return its reply. Raises StreamEnded by the deadline if none comes."""
        with self._lock:
            if self._is_closed:
                raise StreamEnded(grpc.StatusCode.UNAVAILABLE, _CLOSED)
            stream = self._idle.pop() if self._idle else _stream_factory.open(self._open_channel)
            self._deadlines[stream] = deadline
            if deadline < self._next_check_at:
                self._check_now.notify()
        try:
            reply = stream.exchange(batch)
        except StreamEnded:
            raise
        except PrivateApiChanged as error:
            # The master may get the batch twice, as it may after any broken connection.
            _stream_factory.fall_back(error)
            return self.exchange(batch, deadline)
        except BaseException:
            stream.cancel("interrupted")
            raise
        finally:
            with self._lock:
                was_overdue = self._deadlines.pop(stream, None) is None
        with self._lock:
            if not was_overdue and not self._is_closed:
                self._idle.append(stream)
                return reply
        stream.cancel(_CLOSED)
        stream.wait_closed()
        return reply

    def close(self) -> None:
        """End every stream. Calls in progress raise StreamEnded, and free their own streams."""
        with self._lock:
            self._is_closed = True
            idle, self._idle = self._idle, []
            in_use = list(self._deadlines)
        self._check_now.notify()
        for stream in idle + in_use:
            stream.cancel(_CLOSED)
        for stream in idle:
            stream.wait_closed()

    def _cancel_overdue(self) -> None:
        while not self._is_closed:
            with self._lock:
                now = time.monotonic()
                overdue = [stream for stream, at in self._deadlines.items() if at <= now]
                for stream in overdue:
                    del self._deadlines[stream]
                # With a check every half timeout, a new call seldom has to wake this thread.
                self._next_check_at = min([now + self._timeout_s / 2, *self._deadlines.values()])
            for stream in overdue:
                stream.cancel(f"no answer within {self._timeout_s:g} s")
            self._check_now.wait(self._next_check_at - now)
