"""Decides which master a call tries next, when it gives up, and which error it then raises.

The blocking client and the asyncio client share these rules. The module does no I/O.
"""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import grpc

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._common.rpc.connect_errors import explain_connect_error
from kvpool_client._common.system.address import Address

ConnectionT = TypeVar("ConnectionT")

_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED)
_START_ONE = "Start one with 'kvpool serve', or correct the address or the TLS settings."
# The rest of the timeout is for noticing a failure and raising it.
_USABLE_SHARE_OF_TIMEOUT = 0.95


def raise_if_refused(error: grpc.RpcError) -> None:
    """Raise ConfigError or KeyError if the master rejected the request, so no retry can help."""
    if error.code() in _REFUSALS:
        raise ConfigError(error.details()) from None
    if error.code() == grpc.StatusCode.NOT_FOUND:
        raise KeyError(error.details()) from None


class MasterRotation(Generic[ConnectionT]):
    """The masters' addresses, used in turn, and the connection to the current one.

    It is thread-safe. It makes connections, but its owner closes them.
    """

    def __init__(self, addresses: list[Address], connect: Callable[[Address], ConnectionT]) -> None:
        self._addresses = addresses  # The current one is first.
        self._connect = connect
        self._lock = threading.Lock()
        self._is_closed = False
        self.num_masters = len(addresses)
        self.connection: ConnectionT | None = None

    def get_or_connect(self) -> ConnectionT:
        with self._lock:
            if self._is_closed:
                raise PoolUnavailable("the connection to the pool is closed")
            if self.connection is None:
                self.connection = self._connect(self._addresses[0])
            return self.connection

    def move_past(self, failed: ConnectionT) -> bool:
        """Move to the next master. Returns False if another call has already done so."""
        with self._lock:
            if failed is not self.connection:
                return False
            self.connection = None
            self._addresses.append(self._addresses.pop(0))
            return True

    def shut_down(self) -> ConnectionT | None:
        """Refuse further calls, and return the connection that is left to close."""
        with self._lock:
            self._is_closed = True
            connection, self.connection = self.connection, None
            return connection


class RetryBudget:
    """The time and the tries that one call has left."""

    def __init__(
        self, settings: Settings, masters: MasterRotation[ConnectionT], clock: Callable[[], float]
    ) -> None:
        self.deadline = clock() + settings.timeout_s * _USABLE_SHARE_OF_TIMEOUT
        self._settings = settings
        self._clock = clock
        self._num_masters = masters.num_masters
        self._tries_left = masters.num_masters
        if masters.connection is not None:
            # It may have died while it was idle, which says nothing about its master now.
            self._tries_left += 1
        self._connect_errors: dict[Address, str] = {}

    def hello_deadline(self) -> float:
        """The deadline for one master's Hello, which leaves equal time for the untried masters."""
        now = self._clock()
        return now + (self.deadline - now) / min(self._tries_left, self._num_masters)

    def record_failure(self, address: Address, error: grpc.RpcError, has_answered: bool) -> None:
        """Use up a try. Raises PoolUnavailable if no try or no time is left.

        `has_answered` says whether a master had answered on the connection before it failed.
        """
        self._tries_left -= 1
        explanation = None if has_answered else explain_connect_error(error)
        if explanation:
            self._connect_errors[address] = f"What listens at {address} is {explanation}."
        if self._tries_left > 0 and self._clock() < self.deadline:
            return
        details = "" if address in self._connect_errors else f" ({error.details()})"
        advice = " ".join(self._connect_errors.values()) or _START_ONE
        raise PoolUnavailable(
            f"no kvpool master answers at {self._settings.master}{details}. {advice}"
        ) from None
