"""Keeps a segment in a session with whichever master is the leader."""

import logging
import threading
import time
from collections.abc import Mapping

from kvpool_client._common.system.address import Address
from kvpool_server.node.session.master_probe import Dial, MasterProbe
from kvpool_server.node.session.state import LentSegment
from kvpool_server.node.session.stream import LendStream
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.segment import Segment

logger = logging.getLogger(__name__)

_MIN_CONNECT_TIMEOUT_S = 0.5  # For one of several masters.
_MAX_CONNECT_TIMEOUT_S = 5.0
# The wait after each round of all the masters. It is short for as long as a failover or a restart
# takes, and for as long as no master's port is open, since such a round costs almost nothing.
_RETRY_DELAY_S = 0.1
_SLOW_RETRY_DELAY_S = 0.8
_QUICK_RETRIES_S = 5.0
_CLOSE_TIMEOUT_S = 1.5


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
        self._masters = [MasterProbe(address, dial) for address in masters]
        self._dial = dial
        self._errors = errors
        self._stream: LendStream | None = None
        self._logged_reasons: dict[Address, str] = {}  # So that a repeated failure is logged once.
        self._answered_at = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="session", daemon=True)
        self._thread.start()

    @property
    def is_lending(self) -> bool:
        """Whether a master has this segment's inventory, and may put new blocks in it."""
        stream = self._stream
        is_joined = bool(stream and stream.state.is_joined and not stream.is_silent)
        return is_joined and not self._lent.is_leaving

    def begin_leaving(self) -> None:
        """Stop taking new blocks, and ask the master to have this segment's saved to disk."""
        self._lent.is_leaving = True
        if stream := self._stream:
            stream.send_now()

    def wait_until_saved(self, deadline: float) -> None:
        """The wait ends early if the master is gone, or at `deadline`, a time.monotonic() value."""
        stream = self._stream
        while stream and stream is self._stream and stream.state.is_answered:
            if stream.state.may_leave or stream.is_silent:
                return
            if time.monotonic() >= deadline:
                logger.warning("stopping with blocks unsaved; --stop-timeout gives it more time")
                return
            time.sleep(0.005)

    def close(self) -> None:
        """Begin to end the session, with a last message that says that the stop is deliberate."""
        self._closing.set()
        if stream := self._stream:
            stream.say_goodbye()

    def wait_until_closed(self) -> None:
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        while not self._closing.is_set():
            for master in self._masters:
                self._try(master)
            has_been_long = time.monotonic() - self._answered_at > _QUICK_RETRIES_S
            is_slow = has_been_long and any(master.is_port_open for master in self._masters)
            self._closing.wait(_SLOW_RETRY_DELAY_S if is_slow else _RETRY_DELAY_S)
        for master in self._masters:
            master.close()

    def _try(self, master: MasterProbe) -> None:
        """Lend to this master if it leads, and then to each master that replaces it."""
        if self._closing.is_set():
            return
        if reason := master.why_not_to_join(self._connect_timeout_s()):
            self._log_wait(master, reason)
            return
        successor: MasterProbe | None = master
        while successor and not self._closing.is_set():
            successor = self._lend_to(successor)

    def _lend_to(self, master: MasterProbe) -> MasterProbe | None:
        """Run one session. If it ended because another master leads, return that one."""
        for probe in self._masters:
            probe.close()
        stream = LendStream(self._lent, self._segments, master, self._masters, self._errors)
        with self._dial(master.address) as channel:
            self._stream = stream
            stream.run(channel, self._connect_timeout_s(), self._closing)
        self._stream = None
        if stream.state.is_answered:
            self._answered_at = time.monotonic()
        if stream.state.is_joined:
            self._logged_reasons.pop(master.address, None)
        master.is_standby = stream.was_refused_by_standby
        if not self._closing.is_set():
            self._log_wait(master, stream.end_reason)
        return stream.successor

    def _log_wait(self, master: MasterProbe, reason: str) -> None:
        if self._logged_reasons.get(master.address) != reason:
            logger.warning("waiting for a master at %s: %s", master.address, reason)
        self._logged_reasons[master.address] = reason

    def _connect_timeout_s(self) -> float:
        if len(self._masters) == 1:
            return _MAX_CONNECT_TIMEOUT_S
        # If no master has answered for a while, connecting may just be slow, so allow it longer.
        unanswered_s = time.monotonic() - self._answered_at
        return min(max(_MIN_CONNECT_TIMEOUT_S, unanswered_s / 5), _MAX_CONNECT_TIMEOUT_S)
