"""An `Exchange` stream that uses only grpcio's public API.

It is the fallback for private_api_stream.py, and is slower: each message passes through helper
threads. The caller's thread touches only SimpleQueues and never enters grpcio, so a
KeyboardInterrupt cannot leave one of grpcio's locks held.
"""

import queue
import threading
import weakref
from collections.abc import Iterator

import grpc

from kvpool_client._common.rpc.streams import ChannelFactory, StreamEnded
from kvpool_client._common.system.interruptible import Wakeup
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._proto.kvpool_pb2_grpc import MasterStub

# Closing a channel does not wait for the master, so this limit is only a safeguard.
_CLOSE_TIMEOUT_S = 1.0


class PublicApiStream:
    """An ExchangeStream built on the generated stub."""

    def __init__(self, open_channel: ChannelFactory) -> None:
        self._call = _BackgroundCall(open_channel)
        # An interrupt can make the caller lose this object without cancelling it. The threads
        # refer only to the call, so the object is then collected, and that stops them.
        weakref.finalize(self, self._call.stop.notify).atexit = False
        threading.Thread(target=self._call.run, name="kvpool-stream", daemon=True).start()

    def exchange(self, batch: pb.RequestBatch) -> pb.ReplyBatch:
        self._call.requests.put(batch)
        reply = self._call.replies.get()
        if isinstance(reply, StreamEnded):
            raise reply
        return reply

    def cancel(self, details: str) -> None:
        self._call.replies.put(StreamEnded(grpc.StatusCode.DEADLINE_EXCEEDED, details))
        self._call.stop.notify()

    def wait_closed(self) -> None:
        self._call.closed.wait(_CLOSE_TIMEOUT_S)


class _BackgroundCall:
    """The gRPC call behind a PublicApiStream, and the queues that lead to and from its threads."""

    def __init__(self, open_channel: ChannelFactory) -> None:
        self._open_channel = open_channel
        self.requests = queue.SimpleQueue[pb.RequestBatch | None]()  # None is the end.
        self.replies = queue.SimpleQueue[pb.ReplyBatch | StreamEnded]()
        self.stop = Wakeup()
        self.closed = Wakeup()

    def run(self) -> None:
        """Open the call, and keep it open until `stop` is notified."""
        channel = self._open_channel()
        try:
            call = MasterStub(channel).Exchange(iter(self.requests.get, None))
            threading.Thread(
                target=self._forward_replies, args=(call,), name="kvpool-replies", daemon=True
            ).start()
            self.stop.wait()
        finally:
            channel.close()  # This cancels the call, even if it is blocked in a send.
            self.requests.put(None)  # This ends the thread in which grpcio reads the requests.
            self.closed.notify()

    def _forward_replies(self, call: Iterator[pb.ReplyBatch]) -> None:
        try:
            for reply in call:
                self.replies.put(reply)
            self.replies.put(StreamEnded(grpc.StatusCode.OK, "the stream ended"))
        except grpc.RpcError as error:
            self.replies.put(StreamEnded(error.code(), error.details()))
        finally:
            self.stop.notify()
