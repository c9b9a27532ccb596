"""The oracle: a record of every put and purge, which checks what each get returns."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass

from kvpool_client._common.protocol.constants import KEY_BYTES
from kvpool_client._common.protocol.keys import pack_keys
from kvpool_server.master.cluster.sessions import GRACE_S


@dataclass
class Put:
    """One call of put, which has not ended until `ended_at` is set."""

    began_at: float
    policy: dict
    ended_at: float = math.inf


@dataclass(eq=False)
class Purge:
    """One purge, and the master that was asked for it."""

    namespace: str
    keys: list  # Empty for the whole namespace.
    master: object
    began_at: float
    acknowledged_at: float = math.inf
    tag: str | None = None
    is_durable: bool = False  # Every segment that could bring its blocks back has recorded it.
    number: int = 0
    is_overtaken: bool = False  # A master that did not know of it made a later one.


class Oracle:
    """The record for one run."""

    def __init__(self, world):
        self._world = world
        self._puts = defaultdict(dict)  # By namespace and key, then by value.
        self._expiries = defaultdict(float)  # By packed key. Only one namespace has any.
        self.purges = []

    def size(self, key):
        return random.Random(key).choice([700, 3000, 4088, 9000])

    def begin_put(self, namespace, keys, policy):
        """Returns a Put and its values, which are new, so that a get shows which put it read."""
        put = Put(self._world.now, policy)
        values = [self._world.rng.randbytes(self.size(key)) for key in keys]
        for key, value in zip(keys, values, strict=True):
            self._puts[namespace, key][value] = put
        return put, values

    def on_request(self, request):
        """Call it when a request reaches a master, which may be after its put has given up."""
        if request.policy.ttl_ms:
            expiry = self._world.now + request.policy.ttl_ms / 1000
            for at in range(0, len(request.keys), KEY_BYTES):
                key = request.keys[at : at + KEY_BYTES]
                self._expiries[key] = max(self._expiries[key], expiry)

    def begin_purge(self, purge, number):
        purge.number = number
        known = purge.master.core.purges
        for earlier in self.purges:
            is_unknown = earlier.number > known.forgotten_to and earlier.number not in known.records
            if is_unknown and earlier.number < number:
                earlier.is_overtaken = True
        self.purges.append(purge)

    def check_get(self, namespace, key, is_hit, value, began_at, located):
        """Check one key of a get. `located` is the master that gave its tickets, and when."""
        if not is_hit:
            assert not any(value), "a miss left bytes behind"
            return
        put = self._puts[namespace, key].get(bytes(value))
        assert put, "a get returned wrong bytes"
        self._world.counts["hits"] += 1
        if "ttl_s" in put.policy:
            assert began_at < self._expiries[pack_keys([key])], "an expired block hit"
        # An earlier put counts too, since a block that is written again keeps its suppliers.
        suppliers = self._puts[namespace, key].values()
        for purge in self.purges:
            covers = purge.namespace == namespace and (key in purge.keys or not purge.keys)
            if covers and purge.tag:
                # Only a copy that has missed the purge can gain a supplier after it.
                counted = [
                    p
                    for p in suppliers
                    if p.began_at < purge.acknowledged_at or not purge.is_durable
                ]
                covers = all(
                    purge.tag in p.policy["tags"] and p.ended_at < purge.began_at for p in counted
                )
            if covers and put.ended_at < purge.began_at and purge.acknowledged_at < began_at:
                assert not purge.is_durable, "a purged block came back, though that was durable"
                assert _is_past_the_limit(purge, *located), "a purged block came back"
                self._world.counts["purges past the limit"] += 1


def _is_past_the_limit(purge, master, located_at):
    """Whether this master may serve a purged block, within the documented limit of purges.

    It may if its grace period is over and no segment that recorded the purge has opened a session
    with it, or if none did until the purge was too old to be on record.
    """
    if purge.is_overtaken and purge.number <= master.core.purges.forgotten_to:
        return True
    openings = master.session_openings
    was_told = any(when <= located_at and purge in recorded for when, recorded in openings)
    is_later_term = master.core.term > purge.master.core.term
    has_waited = located_at >= openings[0][0] + GRACE_S or not is_later_term
    return master is not purge.master and not was_told and has_waited
