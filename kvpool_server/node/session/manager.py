"""Keeps a segment in a session with whichever master is the leader."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Mapping

import grpc

from kvpool_client._common.system.address import Address
from kvpool_server.node.session.state import LentSegment
from kvpool_server.node.session.stream import LendStream
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.segment import Segment

logger = logging.getLogger(__name__)

Dial = Callable[[Address], grpc.Channel]
"""A function that opens a channel to the master at an address."""

# How long a master may be silent before the node gives up on it. Each new session costs a whole
# inventory, so the wait is longest when there is no other master to try.
_ONLY_MASTER_TIMEOUT_S = 5.0
_SILENCE_TIMEOUT_S = 2.0  # One of several masters, once connected.
_MIN_CONNECT_TIMEOUT_S = 0.5  # One of several masters, until connected.
_RETRY_DELAY_S = 0.1  # After each round of all the masters.


class SessionManager:
    """Runs a segment's sessions on a thread of its own. When one ends, it tries the next master."""

    def __init__(
        self,
        lent: LentSegment,
        segments: Mapping[int, Segment],
        masters: list[Address],
        dial: Dial,
        errors: FileErrors,
    ) -> None:
        """`segments` has all of this node's segments, by id."""
        self._lent = lent
        self._segments = segments
        self._masters = masters
        self._dial = dial
        self._errors = errors
        self._stream: LendStream | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="session", daemon=True)
        self._thread.start()

    @property
    def is_lending(self) -> bool:
        """Whether a master has this segment's inventory, and may put new blocks in it."""
        stream = self._stream
        return bool(stream and stream.state.is_joined and not self._lent.is_leaving)

    def leave(self, deadline: float) -> None:
        """Stop taking new blocks, and wait while the master has this segment's saved to disk.

        The wait ends early if the session does, or at `deadline`, a time.monotonic() value.
        """
        self._lent.is_leaving = True
        stream = self._stream
        if stream is None:
            return
        stream.send_now()
        while stream is self._stream and stream.state.is_answered:
            if stream.state.may_leave:
                return
            if time.monotonic() >= deadline:
                logger.warning("stopping with blocks unsaved; --stop-timeout gives it more time")
                return
            time.sleep(0.005)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1)  # Long enough for a live master to see the stream end.

    def _run(self) -> None:
        last_end_reasons: dict[Address, str] = {}  # So that a repeated failure is logged once.
        last_answered_at = time.monotonic()
        for master in itertools.cycle(self._masters):
            with self._dial(master) as channel:
                stream = LendStream(self._lent, self._segments, master, self._errors)
                self._stream = stream
                connect_s, silence_s = self._timeouts_s(time.monotonic() - last_answered_at)
                stream.run(channel, connect_s, silence_s, self._closing)
            if stream.state.is_answered:
                last_answered_at = time.monotonic()
            self._stream = None
            if self._closing.is_set():
                return
            if stream.state.is_joined or last_end_reasons.get(master) != stream.end_reason:
                logger.warning("waiting for a master at %s: %s", master, stream.end_reason)
            last_end_reasons[master] = stream.end_reason
            if master == self._masters[-1]:
                self._closing.wait(_RETRY_DELAY_S)

    def _timeouts_s(self, unanswered_s: float) -> tuple[float, float]:
        """Return how long to wait for a connection, and then for each message."""
        if len(self._masters) == 1:
            return _ONLY_MASTER_TIMEOUT_S, _ONLY_MASTER_TIMEOUT_S
        # If no master has answered for a while, connecting may just be slow, so allow it longer.
        connect_s = max(_MIN_CONNECT_TIMEOUT_S, unanswered_s / 5)
        return min(connect_s, _ONLY_MASTER_TIMEOUT_S), _SILENCE_TIMEOUT_S
