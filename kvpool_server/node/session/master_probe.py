"""Finds out whether a master is worth a session, for far less than it costs to open one."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

import grpc
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._common.system.address import Address, resolve_all

Dial = Callable[[Address], grpc.Channel]
"""A function that opens a channel to the master at an address."""

ON_STANDBY = "it is a master on standby. List every master, and if none leads, check etcd"

# The health service's request and response each have one field, so on the wire they are the same
# as protobuf's wrappers of a string and of an integer.
_HEALTH_REQUEST = StringValue(value=SERVICE).SerializeToString()
_SERVING = 1
_LOOKUP_INTERVAL_S = 1.0


class MasterProbe:
    """What a segment knows of one master while it has no session with it. One thread uses it."""

    def __init__(self, address: Address, dial: Dial) -> None:
        self.address = address
        self.is_standby = False  # As of its last answer.
        self.is_port_open = False
        self._dial = dial
        self._channel: grpc.Channel | None = None
        self._ips: list[tuple[socket.AddressFamily, str]] = []
        self._lookup: threading.Thread | None = None
        self._next_lookup_at = 0.0

    def why_not_to_join(self, timeout_s: float) -> str | None:
        """Return None if the master may be the leader, which only a session can settle."""
        if self.is_standby and self.ask_if_leading(timeout_s) is False:
            return ON_STANDBY
        return self._why_port_is_closed(timeout_s)

    def ask_if_leading(self, timeout_s: float) -> bool | None:
        """Ask the master's health service. Returns None if it does not answer."""
        if self._channel is None and self._why_port_is_closed(timeout_s):
            return None
        self._channel = self._channel or self._dial(self.address)
        check = self._channel.unary_unary(
            "/grpc.health.v1.Health/Check", response_deserializer=Int32Value.FromString
        )
        try:
            self.is_standby = check(_HEALTH_REQUEST, timeout=timeout_s).value != _SERVING
        except grpc.RpcError:
            self.is_standby = False
            self.close()
            return None
        return not self.is_standby

    def close(self) -> None:
        """Close the connection to the master. A later question opens another."""
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _why_port_is_closed(self, timeout_s: float) -> str | None:
        self._refresh_ips(timeout_s)
        self.is_port_open = False
        reason = "its name does not resolve"
        for family, ip in self._ips:
            try:
                with socket.socket(family) as connection:
                    connection.settimeout(timeout_s)
                    connection.connect((ip, self.address.port))
            except OSError as error:
                reason = error.strerror or "it does not answer"
            else:
                self.is_port_open = True
                return None
        return reason

    def _refresh_ips(self, timeout_s: float) -> None:
        """Look the name up on another thread, so that slow DNS does not hold up other masters."""
        if time.monotonic() < self._next_lookup_at or (self._lookup and self._lookup.is_alive()):
            return
        self._next_lookup_at = time.monotonic() + _LOOKUP_INTERVAL_S
        self._lookup = threading.Thread(target=self._look_up, name="resolve", daemon=True)
        self._lookup.start()
        self._lookup.join(timeout_s)

    def _look_up(self) -> None:
        with contextlib.suppress(OSError):  # The last addresses are still the best guess.
            self._ips = resolve_all(self.address)
