"""Which master leads: the only one, or the one whose lease holds a key in etcd."""

import collections
import contextlib
import logging
import threading
import time

from kvpool_server.master.leader.etcd import Etcd, EtcdError

logger = logging.getLogger(__name__)

_TTL_S = 2  # The least that etcd grants by default.
_RENEW_S, _POLL_S = 0.3, 0.1


class Unopposed:
    term: int | None = 0
    """The term that this master holds at this very moment, or None on standby."""

    def outrank(self, term: int) -> None:
        """Hear of a term that a node has seen."""

    def close(self) -> None:
        pass


class Election:
    """It runs on a thread of its own, so that a busy master does not lose its lease."""

    def __init__(self, etcd: Etcd, key: str, name: str) -> None:
        self._etcd, self._key, self._name = etcd, key, name
        self._held = (0, 0.0)  # A term, and when it ends unless it is renewed.
        self._highest_term = 0
        self._own_leases = collections.deque[str](maxlen=8)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="election", daemon=True)
        self._thread.start()

    @property
    def term(self) -> int | None:
        term, ends_at = self._held
        return term if _now_s() < ends_at and term >= self._highest_term else None

    def outrank(self, term: int) -> None:
        self._highest_term = max(self._highest_term, term)

    def close(self) -> None:
        """Hands over at once, without waiting for the lease to run out."""
        self._closing.set()
        self._thread.join(3)

    def _run(self) -> None:
        is_failing = False
        while not self._closing.is_set():
            try:
                if (lease := self._etcd.lease_of(self._key)) is None:
                    self._stand()
                elif lease in self._own_leases:
                    # A new leader of etcd starts every lease afresh, so nobody would lead for 3 s.
                    self._etcd.revoke(lease)
                is_failing = False
            except EtcdError as error:
                if not is_failing:
                    logger.warning("standing by until etcd answers: %s", error)
                is_failing = True
            self._closing.wait(_POLL_S)

    def _stand(self) -> None:
        # The lease is counted from before it was asked for, so it ends here before it does there.
        asked_at = _now_s()
        lease, ttl_s = self._etcd.grant(_TTL_S)
        self._own_leases.append(lease)
        try:
            if (revision := self._etcd.create(self._key, self._name, lease)) is None:
                return
            # An etcd that was rebuilt counts from 1 again, and the nodes would refuse that.
            term = self._highest_term = max(revision, self._highest_term + 1)
            self._held = (term, asked_at + ttl_s)
            # A try that has timed out is followed by the next at once.
            while not self._closing.wait(asked_at + _RENEW_S - _now_s()) and self.term == term:
                asked_at = _now_s()
                with contextlib.suppress(EtcdError):
                    if not self._etcd.holds(self._key, lease) or self.term != term:
                        return
                    self._held = (term, asked_at + ttl_s)
        finally:
            self._held = (0, 0.0)
            with contextlib.suppress(EtcdError):  # It may have run out already.
                self._etcd.revoke(lease)


def _now_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # It counts a suspended host's time too.
