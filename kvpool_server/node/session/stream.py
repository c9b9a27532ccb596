"""Runs one session over gRPC: sends its messages, applies its orders, and detects a timeout."""

import logging
import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

import grpc

from kvpool_client._common.protocol.constants import HEARTBEAT_S
from kvpool_client._common.rpc.connect_errors import explain_connect_error
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._proto.kvpool_pb2_grpc import MasterStub
from kvpool_server.node.session.copier import Copier
from kvpool_server.node.session.master_probe import ON_STANDBY, MasterProbe
from kvpool_server.node.session.state import LentSegment, SessionState, StaleTerm
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.segment import Segment

logger = logging.getLogger(__name__)

_TICK_S = 0.1
# A silent master may only be busy, and a new session costs a whole inventory. So silence alone
# never ends a session. After this long, the node asks whether another master leads.
_ASK_OTHERS_AFTER_S = 2.0
# After this long, it also asks its own master, on a new connection. If that answers and the stream
# still stays silent, the stream's connection is dead.
_SILENT_AFTER_S = 5.0
_STALE_AFTER_S = 2.0
_ASK_TIMEOUT_S = 0.5
_GOODBYE_TIMEOUT_S = 1.0


class LendStream:
    """One Lend call to one master, from the connection attempt until the call ends.

    Three threads run it. The caller of `run` checks for a timeout, the "orders" thread receives
    and applies orders, and a thread of gRPC's pulls the messages to send.
    """

    def __init__(
        self,
        lent: LentSegment,
        segments: Mapping[int, Segment],
        master: MasterProbe,
        masters: Sequence[MasterProbe],
        errors: FileErrors,
    ) -> None:
        """`segments` has all of this node's segments, by id. `masters` includes `master`."""
        self.state = SessionState(lent)
        self.end_reason = ""  # For the log, once `run` has returned.
        self.successor: MasterProbe | None = None  # The master that has replaced this one.
        self.was_refused_by_standby = False
        self._master = master
        self._masters = masters
        self._errors = errors
        self._segment = segments[lent.node.segment_id]
        self._copier = Copier(self._segment, segments, self._on_copy_end)
        self._send_now = threading.Event()
        self._is_connected = False
        self._is_applying_orders = False
        self._has_ended = False
        self._is_saying_goodbye = False
        # How long the master has sent nothing. It is counted in ticks and not by the clock, so
        # that a pause of this process is not taken for the master's silence.
        self._silent_s = 0.0
        self._stale_at_s = math.inf  # The silence at which the connection counts as dead.

    @property
    def is_silent(self) -> bool:
        """Whether the master has sent nothing for seconds."""
        return self._silent_s > _SILENT_AFTER_S

    def run(
        self, channel: grpc.Channel, connect_timeout_s: float, closing: threading.Event
    ) -> None:
        """Block until the call ends, the master is given up, or `closing` is set."""
        call = MasterStub(channel).Lend(self._messages())
        receiver = threading.Thread(target=self._receive, args=[call], name="orders", daemon=True)
        receiver.start()
        while receiver.is_alive() and not closing.is_set():
            receiver.join(_TICK_S)
            was_silent = self.is_silent
            if not self._is_applying_orders:
                self._silent_s += _TICK_S
            if self.is_silent and not was_silent:
                logger.warning("the master at %s does not answer", self._master.address)
            if self._is_given_up(connect_timeout_s):
                self.end_reason = "it does not answer"
                break
        if closing.is_set() and self._is_connected:
            self.say_goodbye()
            receiver.join(_GOODBYE_TIMEOUT_S)  # The master ends the call once it has read that.
        self._has_ended = True
        self.send_now()
        call.cancel()
        self._copier.close()
        receiver.join()  # Only after this may the next stream use the ledger.

    def send_now(self) -> None:
        """Have the next message sent without waiting for the heartbeat."""
        self._send_now.set()

    def say_goodbye(self) -> None:
        """Make the next message the last. It says `leaving`, so that the node is not lost."""
        self._is_saying_goodbye = True
        self.send_now()

    def _is_given_up(self, connect_timeout_s: float) -> bool:
        if not self._is_connected:
            return self._silent_s > connect_timeout_s
        if self._silent_s > _ASK_OTHERS_AFTER_S:
            for other in self._masters:
                if other is not self._master and other.ask_if_leading(_ASK_TIMEOUT_S):
                    self.successor = other
                    return True
        is_due = self.is_silent and self._stale_at_s == math.inf
        if is_due and self._master.ask_if_leading(_ASK_TIMEOUT_S) is not None:
            self._stale_at_s = max(self._silent_s, _SILENT_AFTER_S) + _STALE_AFTER_S
        return self._silent_s > self._stale_at_s

    def _receive(self, call: Iterable[pb.Orders]) -> None:
        try:
            for orders in call:
                self._is_applying_orders = True
                self._apply(orders)
                self._silent_s, self._stale_at_s = 0.0, math.inf
                self._is_applying_orders = False
            self.end_reason = "it ended the stream"
        except grpc.RpcError as error:
            if not self.end_reason:  # After a timeout, this error is only the cancellation.
                other_server = explain_connect_error(error)
                self.end_reason = f"it is {other_server}" if other_server else error.details()
                self.was_refused_by_standby = "on standby" in (error.details() or "")
                if self.was_refused_by_standby:
                    self.end_reason = ON_STANDBY
        except StaleTerm as error:
            self.end_reason = f"it is deposed: {error}"

    def _apply(self, orders: pb.Orders) -> None:
        was_joined = self.state.is_joined
        self.state.apply(orders)
        for copy in orders.copies:
            copy.source.host = copy.source.host or self._master.address.host
            self._copier.add(copy)
        if self.state.is_joined and not was_joined:
            logger.info("lending %s to the master at %s", self._segment, self._master.address)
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
            if self._is_saying_goodbye:
                yield pb.LendRequest(leaving=True)
                return
            # A stuck disk sends no heartbeat, so the master stops counting its blocks as hits.
            if self._has_ended or self._segment.is_stuck:
                continue
            message = self.state.next_message()
            if self.state.is_joined:
                message.disk_errors = self._errors.take_count()
            yield message
