"""Leader election: of several masters, the one whose etcd lease holds a key in etcd leads."""

import collections
import contextlib
import logging
import math
import threading
import time
from typing import NamedTuple

from kvpool_server.master.leader.etcd import Etcd, EtcdError, LoginRefused

logger = logging.getLogger(__name__)

_TTL_S = 2  # The least that etcd grants by default.
_RENEW_S = 0.3
_POLL_S = 0.1
_LOGIN_RETRY_S = 2.0  # Each try costs etcd a slow hash.
# A master that makes no progress for this long is stuck. A busy one makes some with each message.
STUCK_AFTER_S = 3.0


class _HeldTerm(NamedTuple):
    """A term's number, and when it ends unless it is renewed. Threads swap it as a whole."""

    number: int
    ends_at_s: float


_NOT_HELD = _HeldTerm(0, 0.0)


class NoElection:
    """A replacement for `Election` in a master without etcd, which always leads, in term 0."""

    term: int | None = 0
    etcd_problem: str | None = None

    def note_progress(self) -> None:
        pass

    def observe_term(self, term: int) -> None:
        pass


class Election:
    """One master's campaign for the leadership, through etcd.

    It runs on a thread of its own, so that a busy master does not lose its etcd lease. A master
    that stops calling `note_progress` is stuck: it gives up its term, and does not campaign.
    """

    def __init__(self, etcd: Etcd, key: str, name: str, ttl_s: int = _TTL_S) -> None:
        self._etcd = etcd
        self._key = key
        self._name = name
        self._ttl_s = ttl_s
        self._held = _NOT_HELD
        self._highest_term = 0
        self._own_lease_ids = collections.deque[int](maxlen=8)
        self._progress_at_s = _now_s()
        self._answered_at_s = -math.inf
        self._last_error = "etcd has not answered yet"
        self._is_failing = False
        self._has_tried = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="election", daemon=True)
        self._thread.start()

    @property
    def term(self) -> int | None:
        """The number of the term that this master holds at this very moment, or None on standby."""
        number, ends_at_s = self._held
        return number if _now_s() < ends_at_s and number >= self._highest_term else None

    @property
    def etcd_problem(self) -> str | None:
        """Why this master cannot use etcd, or None if it can. One failed endpoint is no problem."""
        is_recent = _now_s() - self._answered_at_s < _TTL_S
        return None if is_recent or not self._last_error else self._last_error

    def wait_for_first_try(self) -> None:
        """Wait a moment for etcd's first answer or failure, so that `etcd_problem` is known."""
        self._has_tried.wait(_TTL_S)

    def note_progress(self) -> None:
        self._progress_at_s = _now_s()

    def observe_term(self, term: int) -> None:
        """Note a term that a node has seen. If it is later than this master's, that one ends."""
        self._highest_term = max(self._highest_term, term)

    def close(self) -> None:
        """Give up the leadership at once, without waiting for the etcd lease to expire."""
        self._closing.set()
        self._thread.join(3)

    @property
    def _is_stuck(self) -> bool:
        return _now_s() - self._progress_at_s > STUCK_AFTER_S

    def _run(self) -> None:
        with contextlib.closing(self._etcd):
            wait_s = 0.0
            while not self._closing.wait(wait_s):
                wait_s = _POLL_S
                try:
                    self._look_for_vacancy()
                    self._note_answer()
                except EtcdError as error:
                    self._note_failure(error)
                    if isinstance(error, LoginRefused):
                        wait_s = _LOGIN_RETRY_S

    def _look_for_vacancy(self) -> None:
        lease_id = self._etcd.lease_of(self._key)
        if lease_id is None and not self._is_stuck:
            self._campaign()
        elif lease_id is not None and lease_id in self._own_lease_ids:
            # It is left from a term that has ended. When etcd elects a new leader of its own, it
            # restarts every lease's timer, so no master would lead for 3 s.
            self._etcd.revoke(lease_id)

    def _note_answer(self) -> None:
        if self._is_failing:
            logger.info("etcd answers again")
        self._answered_at_s, self._last_error, self._is_failing = _now_s(), "", False
        self._has_tried.set()

    def _note_failure(self, error: EtcdError) -> None:
        if not self._is_failing:
            logger.warning("no master can lead for long without etcd: %s", error)
        self._last_error, self._is_failing = str(error), True
        self._has_tried.set()

    def _campaign(self) -> None:
        """Try to create the key. If that succeeds, lead until the term ends."""
        # The etcd lease is counted from before it was asked for, so it ends here before in etcd.
        asked_at_s = _now_s()
        lease_id, ttl_s = self._etcd.grant(self._ttl_s)
        self._own_lease_ids.append(lease_id)
        try:
            revision = self._etcd.create(self._key, self._name, lease_id)
            if revision is None:
                return
            # An etcd that was rebuilt counts from 1 again, and the nodes would refuse such a term.
            term = max(revision, self._highest_term + 1)
            self._highest_term = term
            self._held = _HeldTerm(term, asked_at_s + ttl_s)
            self._note_answer()
            # The wait runs from the last attempt's start, so one that timed out is retried at once.
            while not self._closing.wait(asked_at_s + _RENEW_S - _now_s()) and self.term == term:
                if self._is_stuck:
                    logger.error(
                        "this master has been stuck for %g s, so it gives up its term",
                        STUCK_AFTER_S,
                    )
                    return
                asked_at_s = _now_s()
                try:
                    is_renewed = self._etcd.renew(self._key, lease_id)
                except EtcdError as error:
                    self._note_failure(error)
                    continue
                self._note_answer()
                if not is_renewed or self.term != term:
                    return
                self._held = _HeldTerm(term, asked_at_s + ttl_s)
        finally:
            self._held = _NOT_HELD
            with contextlib.suppress(EtcdError):  # It may have expired already.
                self._etcd.revoke(lease_id)


def _now_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # It counts a suspended host's time too.
