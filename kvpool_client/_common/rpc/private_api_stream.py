"""An `Exchange` stream that sends and receives in the caller's own thread.

grpcio's public streams pass each message through more Python threads. Beside an engine's busy
thread, each of those hand-offs waits for the GIL's 5 ms switch interval. grpcio's private layer,
cygrpc, can send and receive in a single wait. No other module uses that layer.

A KeyboardInterrupt inside grpcio can leave a channel's lock held forever. So each stream has its
own channel, which another thread touches only to cancel the stream, and the channel of an
interrupted stream is never closed.
"""

from typing import Any

import grpc

from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._common.rpc.streams import ChannelFactory, StreamEnded
from kvpool_client._proto import kvpool_pb2 as pb

try:
    from grpc._cython import cygrpc
except ImportError:
    cygrpc = None

_METHOD = f"/{SERVICE}/Exchange".encode()
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}
# Each batch of operations is started with a tag, and completes with one event that has that tag.
_OPENED, _REPLIED, _ENDED = _TAGS = ("opened", "replied", "ended")
# What Python raises when a name, a signature or the shape of a result has changed.
_API_ERRORS = (AttributeError, LookupError, NotImplementedError, TypeError, ValueError)


class PrivateApiChanged(Exception):
    """grpcio's private layer is missing, or does not work as this module expects."""


def check_private_api(open_channel: ChannelFactory) -> None:
    """Raise PrivateApiChanged unless a stream can be opened, used, cancelled and closed.

    The trial stream is cancelled before it sends, so no request reaches the master. Without this
    check, a broken `cancel` would be found only when a caller depends on it to stop waiting.
    """
    if cygrpc is None:
        raise PrivateApiChanged("grpc._cython.cygrpc cannot be imported")
    PrivateApiStream(open_channel).self_test()


class PrivateApiStream:
    """An ExchangeStream built on cygrpc. It closes itself before it raises PrivateApiChanged."""

    def __init__(self, open_channel: ChannelFactory) -> None:
        self._channel = open_channel()
        self._end_status = StreamEnded(grpc.StatusCode.UNAVAILABLE, "the stream ended")
        try:
            opening = (
                cygrpc.SendInitialMetadataOperation((), 0),
                cygrpc.ReceiveInitialMetadataOperation(0),
            )
            ending = (cygrpc.ReceiveStatusOnClientOperation(0),)
            self._call = self._channel._channel.segregated_call(
                cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
                _METHOD,
                None,  # Host.
                None,  # Deadline.
                None,  # Metadata.
                None,  # Credentials.
                ((opening, _OPENED), (ending, _ENDED)),
            )
        except _API_ERRORS as error:
            raise self._abandon(error) from error
        self._num_pending_events = 2

    def exchange(self, batch: pb.RequestBatch) -> pb.ReplyBatch:
        request = batch.SerializeToString()
        try:
            reply = self._send_and_receive(request)
            if reply is not None:
                return pb.ReplyBatch.FromString(reply)
            self.wait_closed()
        except _API_ERRORS as error:
            raise self._abandon(error) from error
        raise self._end_status

    def cancel(self, details: str) -> None:
        self._call.cancel(cygrpc.StatusCode.deadline_exceeded, details)

    def wait_closed(self) -> None:
        while self._num_pending_events:  # cygrpc frees the call with its last event.
            self._next_event()
        self._channel.close()

    def self_test(self) -> None:
        """Make each call into cygrpc once. This ends the stream."""
        try:
            self.cancel("a self-test")
            self._send_and_receive(b"")
            self.wait_closed()
        except _API_ERRORS as error:
            raise self._abandon(error) from error

    def _send_and_receive(self, request: bytes) -> bytes | None:
        """Return the reply, or None if the stream is ending."""
        receive = cygrpc.ReceiveMessageOperation(0)
        if not self._call.operate((cygrpc.SendMessageOperation(request, 0), receive), _REPLIED):
            return None
        self._num_pending_events += 1
        while self._next_event().tag != _REPLIED:
            pass
        reply: bytes | None = receive.message()
        return reply

    def _next_event(self) -> Any:
        event = self._call.next_event()
        self._num_pending_events -= 1
        if event.tag not in _TAGS:
            raise ValueError(f"an event has the unknown tag {event.tag!r}")
        if event.tag == _ENDED and event.batch_operations:
            status = event.batch_operations[0]
            self._end_status = StreamEnded(_STATUS_CODES[status.code()], status.details())
        return event

    def _abandon(self, error: Exception) -> PrivateApiChanged:
        """End the stream through the public API alone, and return the error to raise."""
        self._channel.close()
        return PrivateApiChanged(repr(error))
