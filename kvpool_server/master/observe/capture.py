"""The log of recent calls, which the Capture RPC reads. It is kept only while it has a reader."""

import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvpool_client._common.protocol.constants import KEY_BYTES, TICKET
from kvpool_client._common.protocol.encoder_keys import ENCODER_GROUP
from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.cluster.namespaces import Namespaces

MAX_BYTES = 32 << 20
IDLE_S = 10.0  # Recording stops this long after the last read.
_CHUNK_BYTES = 1 << 20  # About the most that one reply holds.
_CURSOR = struct.Struct("<QQ")  # The recording's number, and a count of its bytes.
_MISSES = bytes(code != pb.PRESENT for code in range(256))


@dataclass
class _CallChunk:
    """Consecutive calls, serialised as the `calls` of a CaptureReply."""

    start: int  # How many bytes were recorded before it.
    calls: bytearray

    @property
    def end(self) -> int:
        return self.start + len(self.calls)


class CallLog:
    """Clients' locates, reserves and admits, without their ids, tags and salts.

    All readers share it. It never waits for one: when it is full, it drops its oldest calls.
    """

    def __init__(self, namespaces: Namespaces, clock_s: Callable[[], float], seed: int) -> None:
        self._namespaces = namespaces
        self._clock_s = clock_s
        self.is_on = False
        self._recording = seed % (1 << 63)  # So that another master's cursor does not match.
        self._chunks: deque[_CallChunk] = deque()
        self._read_at_s = 0.0

    @property
    def size_bytes(self) -> int:
        return self._chunks[-1].end - self._chunks[0].start if self._chunks else 0

    def record(self, request: pb.Request, reply: pb.Reply, client_id: int) -> None:
        """Add a request that has been answered. Call it only while `is_on`."""
        operation, namespace_id = request.WhichOneof("operation"), NamespaceId(request.namespace_id)
        if operation not in ("locate", "reserve", "admit"):
            return
        if self._namespaces.fields.get(namespace_id, {}).get("cache_group") == ENCODER_GROUP:
            return
        message = pb.CaptureReply()
        call = message.calls.add(
            time_ms=int(1000 * self._clock_s()),
            client_id=client_id,
            namespace_id=namespace_id,
            is_engine=namespace_id in self._namespaces.models,
        )
        if operation == "admit":
            call.keys = request.keys[-KEY_BYTES:]
            for name in ("prompt_tokens", "held_tokens", "block_tokens", "barred_tokens"):
                setattr(call.admit, name, getattr(request.admit, name))
        else:
            call.keys = request.keys
            call.found_keys = (reply.outcomes.translate(_MISSES) + b"\1").index(1)
            if operation == "locate":
                call.locate.SetInParent()
                sizes = np.frombuffer(reply.tickets, TICKET)["size"]
            else:
                call.reserve.SetInParent()
                call.reserve.parent = request.reserve.parent
                sizes = np.frombuffer(request.reserve.sizes, "<u4")
            call.block_bytes = int(sizes.sum()) // max(1, int(np.count_nonzero(sizes)))
        self._append(message.SerializeToString())

    def read(self, cursor: bytes) -> bytes:
        """The serialised CaptureReply that follows a cursor. It starts a recording if none runs."""
        self._read_at_s = self._clock_s()
        if not self.is_on:
            self.is_on = True
            self._recording += 1
            self._chunks.append(_CallChunk(0, bytearray()))
        oldest, newest = self._chunks[0].start, self._chunks[-1].end
        recording, position = _CURSOR.unpack(cursor) if len(cursor) == _CURSOR.size else (0, 0)
        is_known = recording == self._recording and oldest <= position <= newest
        if not is_known:
            position = oldest if cursor else newest
        chunk = next((each for each in self._chunks if position < each.end), self._chunks[-1])
        rest = pb.CaptureReply(
            cursor=_CURSOR.pack(self._recording, chunk.end),
            has_gap=bool(cursor) and not is_known,
            has_more=chunk.end < newest,
        )
        return bytes(chunk.calls[position - chunk.start :]) + rest.SerializeToString()

    def tick(self) -> None:
        if self.is_on and self._clock_s() > self._read_at_s + IDLE_S:
            self.is_on = False
            self._chunks.clear()

    def _append(self, call: bytes) -> None:
        if len(self._chunks[-1].calls) >= _CHUNK_BYTES:
            self._chunks.append(_CallChunk(self._chunks[-1].end, bytearray()))
        self._chunks[-1].calls += call
        while self.size_bytes > MAX_BYTES:
            self._chunks.popleft()
