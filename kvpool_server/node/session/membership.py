"""Keeps a segment lent to whichever master leads."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from kvpool_client._common.protocol.constants import HEARTBEAT_S, SERVICE
from kvpool_client._common.rpc.connect_errors import stranger_in
from kvpool_client._common.system.address import Address
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.node.session.copier import Copier
from kvpool_server.node.session.protocol import Lendable, Lending, StaleTerm
from kvpool_server.node.storage.faults import Faults
from kvpool_server.node.storage.medium import Medium

logger = logging.getLogger(__name__)

Dial = Callable[[Address], grpc.Channel]

_TICK_S = 0.1
# How long a master may be silent: when it is the only one, when there are others to try, and when
# it has not even taken the connection. Each rejoin costs an inventory.
_ALONE_S, _AMONG_OTHERS_S, _CONNECT_S = 5.0, 2.0, 0.5


class Membership:
    def __init__(
        self,
        segment: Lendable,
        media: dict[int, Medium],
        masters: list[Address],
        dial: Dial,
        faults: Faults,
    ) -> None:
        """`media` has this node's segments by id."""
        self._segment, self._masters, self._dial = segment, masters, dial
        self._media, self._faults = media, faults
        self._stream: _Stream | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._stay, name="membership", daemon=True)
        self._thread.start()

    @property
    def is_lending(self) -> bool:
        stream = self._stream
        return bool(stream and stream.lending.is_joined and not self._segment.is_leaving)

    def leave(self, deadline: float) -> None:
        """Take no new blocks, and wait while the master has this segment's own saved."""
        self._segment.is_leaving = True
        if stream := self._stream:
            stream.wake()
        while stream and stream is self._stream and stream.lending.is_answered:
            if stream.lending.may_leave:
                return
            if time.monotonic() >= deadline:
                logger.warning("stopping with blocks unsaved; --stop-timeout gives it more time")
                return
            time.sleep(0.005)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1)  # Long enough to tell a live master.

    def _stay(self) -> None:
        problems: dict[Address, str] = {}
        answered_at = time.monotonic()
        for master in itertools.cycle(self._masters):
            with self._dial(master) as channel:
                self._stream = stream = _Stream(self._segment, self._media, master, self._faults)
                # A search that goes on may be one in which connecting is slow.
                connect_s = min(_ALONE_S, max(_CONNECT_S, (time.monotonic() - answered_at) / 5))
                patience_s = (connect_s, _AMONG_OTHERS_S) if self._masters[1:] else (_ALONE_S,) * 2
                stream.run(channel, *patience_s, self._closing)
            answered_at = time.monotonic() if stream.lending.is_answered else answered_at
            self._stream = None
            if self._closing.is_set():
                return
            if stream.lending.is_joined or problems.get(master) != stream.problem:
                logger.warning("waiting for a master at %s: %s", master, stream.problem)
            problems[master] = stream.problem
            self._closing.wait(_TICK_S * (master == self._masters[-1]))


class _Stream:
    def __init__(
        self, segment: Lendable, media: dict[int, Medium], master: Address, faults: Faults
    ) -> None:
        self.lending, self.problem = Lending(segment), ""
        self._master, self._faults = master, faults
        self._medium = media[segment.node.segment_id]
        self._copier = Copier(self._medium, media, self._end_copy)
        self._stirred = threading.Event()
        self.wake = self._stirred.set
        self._is_over = self._is_obeying = False
        self._is_sending = False
        self._silent_s = 0.0  # In this thread's own ticks: its own pause is not the master's.

    def run(
        self, channel: grpc.Channel, connect_s: float, answer_s: float, closing: threading.Event
    ) -> None:
        call = channel.stream_stream(f"/{SERVICE}/Lend")(self._messages())
        listening = threading.Thread(target=self._listen, args=[call], name="orders", daemon=True)
        listening.start()
        while listening.is_alive() and not closing.is_set():
            listening.join(_TICK_S)
            self._silent_s += _TICK_S * (not self._is_obeying)
            if self._silent_s > (answer_s if self._is_sending else connect_s):
                self.problem = "it does not answer"
                break
        self._is_over = True
        self.wake()
        call.cancel()
        self._copier.close()
        listening.join()  # The ledger is the next stream's from here on.

    def _listen(self, call: Any) -> None:
        try:
            for message in call:
                self._is_obeying, was_joined = True, self.lending.is_joined
                self.lending.obey(orders := pb.Orders.FromString(message))
                for copy in orders.copies:
                    copy.source.host = copy.source.host or self._master.host
                    self._copier.add(copy)
                if self.lending.is_joined and not was_joined:
                    logger.info("lending %s to the master at %s", self._medium, self._master)
                if self.lending.has_news:
                    self.wake()
                self._silent_s, self._is_obeying = 0.0, False
            self.problem = "it ended the stream"
        except grpc.RpcError as error:
            stranger = stranger_in(error)
            self.problem = self.problem or (f"it is {stranger}" if stranger else error.details())
        except StaleTerm as error:
            self.problem = f"it is deposed: {error}"

    def _end_copy(self, number: int, is_copied: bool) -> None:
        self.lending.end_copy(number, is_copied)
        self.wake()

    def _messages(self) -> Iterator[bytes]:
        yield self.lending.greeting.SerializeToString()
        self._is_sending, self._silent_s = True, 0.0  # gRPC asks for more once it has sent that.
        while not self._is_over:
            if not self.lending.has_news or self._medium.is_stuck:
                self._stirred.wait(HEARTBEAT_S)
            self._stirred.clear()
            # Silence takes a stuck disk's blocks out of the hits.
            if not (self._is_over or self._medium.is_stuck):
                message = self.lending.next_message()
                message.disk_errors = self._faults.take() if self.lending.is_joined else 0
                yield message.SerializeToString()
