"""The interface of one open `Exchange` stream to the master.

It has two implementations. private_api_stream.py is the fast one, and public_api_stream.py is the
fallback. stream_pool.py chooses between them.
"""

from collections.abc import Callable
from typing import Protocol

import grpc

from kvpool_client._proto import kvpool_pb2 as pb

ChannelFactory = Callable[[], grpc.Channel]


class StreamEnded(grpc.RpcError):
    """A gRPC call ended without the reply that its caller was waiting for."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self._code = code
        self._details = details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


class ExchangeStream(Protocol):
    """A stream on a channel of its own, which one thread at a time uses."""

    def exchange(self, batch: pb.RequestBatch) -> pb.ReplyBatch:
        """Send a batch and wait for its reply, with no time limit.

        Raises StreamEnded if the stream ends first, in which case it has freed its resources.
        """

    def cancel(self, details: str) -> None:
        """End the stream with DEADLINE_EXCEEDED. Any thread may call this. It does not wait."""

    def wait_closed(self) -> None:
        """Wait until a cancelled stream has ended and its channel is closed."""
