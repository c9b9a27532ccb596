"""Runs one session over gRPC: sends its messages, applies its orders, and detects a timeout."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping

import grpc

from kvpool_client._common.protocol.constants import HEARTBEAT_S
from kvpool_client._common.rpc.connect_errors import explain_connect_error
from kvpool_client._common.system.address import Address
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._proto.kvpool_pb2_grpc import MasterStub
from kvpool_server.node.session.copier import Copier
from kvpool_server.node.session.state import LentSegment, SessionState, StaleTerm
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.segment import Segment

logger = logging.getLogger(__name__)

_TICK_S = 0.1


class LendStream:
    """One Lend call to one master, from the connection attempt until the call ends.

    Three threads run it. The caller of `run` checks for a timeout, the "orders" thread receives
    and applies orders, and a thread of gRPC's pulls the messages to send.
    """

    def __init__(
        self,
        lent: LentSegment,
        segments: Mapping[int, Segment],
        master: Address,
        errors: FileErrors,
    ) -> None:
        """`segments` has all of this node's segments, by id."""
        self.state = SessionState(lent)
        self.end_reason = ""  # For the log, once `run` has returned.
        self._master = master
        self._errors = errors
        self._segment = segments[lent.node.segment_id]
        self._copier = Copier(self._segment, segments, self._on_copy_end)
        self._send_now = threading.Event()
        self._is_connected = False
        self._is_applying_orders = False
        self._has_ended = False
        # How long the master has sent nothing. It is counted in ticks and not by the clock, so
        # that a pause of this process is not taken for the master's silence.
        self._silent_s = 0.0

    def run(
        self,
        channel: grpc.Channel,
        connect_timeout_s: float,
        silence_timeout_s: float,
        closing: threading.Event,
    ) -> None:
        """Block until the call ends, the master times out, or `closing` is set."""
        call = MasterStub(channel).Lend(self._messages())
        receiver = threading.Thread(target=self._receive, args=[call], name="orders", daemon=True)
        receiver.start()
        while receiver.is_alive() and not closing.is_set():
            receiver.join(_TICK_S)
            if not self._is_applying_orders:
                self._silent_s += _TICK_S
            timeout_s = silence_timeout_s if self._is_connected else connect_timeout_s
            if self._silent_s > timeout_s:
                self.end_reason = "it does not answer"
                break
        self._has_ended = True
        self.send_now()
        call.cancel()
        self._copier.close()
        receiver.join()  # Only after this may the next stream use the ledger.

    def send_now(self) -> None:
        """Have the next message sent without waiting for the heartbeat."""
        self._send_now.set()

    def _receive(self, call: Iterable[pb.Orders]) -> None:
        try:
            for orders in call:
                self._is_applying_orders = True
                self._apply(orders)
                self._silent_s = 0.0
                self._is_applying_orders = False
            self.end_reason = "it ended the stream"
        except grpc.RpcError as error:
            if not self.end_reason:  # After a timeout, this error is only the cancellation.
                other_server = explain_connect_error(error)
                self.end_reason = f"it is {other_server}" if other_server else error.details()
        except StaleTerm as error:
            self.end_reason = f"it is deposed: {error}"

    def _apply(self, orders: pb.Orders) -> None:
        was_joined = self.state.is_joined
        self.state.apply(orders)
        for copy in orders.copies:
            copy.source.host = copy.source.host or self._master.host
            self._copier.add(copy)
        if self.state.is_joined and not was_joined:
            logger.info("lending %s to the master at %s", self._segment, self._master)
        if self.state.has_updates:
            self.send_now()

    def _on_copy_end(self, number: int, is_copied: bool) -> None:
        self.state.end_copy(number, is_copied)
        self.send_now()

    def _messages(self) -> Iterator[pb.LendRequest]:
        yield self.state.greeting
        # gRPC asks for the second message only once it has sent the first.
        self._is_connected = True
        self._silent_s = 0.0
        while not self._has_ended:
            if not self.state.has_updates or self._segment.is_stuck:
                self._send_now.wait(HEARTBEAT_S)
            self._send_now.clear()
            # A stuck disk sends no heartbeat, so the master stops counting its blocks as hits.
            if self._has_ended or self._segment.is_stuck:
                continue
            message = self.state.next_message()
            if self.state.is_joined:
                message.disk_errors = self._errors.take_count()
            yield message
