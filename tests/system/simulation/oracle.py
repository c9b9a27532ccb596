"""What a get may return."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass

from kvpool_server.master.cluster.sessions import GRACE_S


@dataclass
class Offer:
    ended_at: float = math.inf


@dataclass(eq=False)
class Purge:
    namespace: str
    keys: list  # Empty for all.
    master: object
    began_at: float
    acknowledged_at: float = math.inf
    number: int = 0
    is_overtaken: bool = False  # A master that did not know of it made a later one.


class Oracle:
    def __init__(self, world):
        self._world = world
        self._offers = defaultdict(dict)  # By namespace and key, then by value.
        self.purges = []

    def size(self, key):
        return random.Random(key).choice([700, 3000, 4088, 9000])

    def offer(self, namespace, keys):
        """New values for one put, so that each can be told from every other."""
        offer, values = Offer(), [self._world.rng.randbytes(self.size(key)) for key in keys]
        for key, value in zip(keys, values, strict=True):
            self._offers[namespace, key][value] = offer
        return offer, values

    def begin(self, purge, number):
        known, purge.number = purge.master.core.purges, number
        for earlier in self.purges:
            is_unknown = earlier.number > known.forgotten_to and earlier.number not in known.records
            earlier.is_overtaken |= is_unknown and earlier.number < number
        self.purges.append(purge)

    def check(self, namespace, key, is_hit, value, began_at, located):
        if not is_hit:
            assert not any(value), "a miss left bytes behind"
            return
        offer = self._offers[namespace, key].get(bytes(value))
        assert offer, "a get returned wrong bytes"
        self._world.counts["hits"] += 1
        for purge in self.purges:
            covers = purge.namespace == namespace and (key in purge.keys or not purge.keys)
            if covers and offer.ended_at < purge.began_at and purge.acknowledged_at < began_at:
                assert _is_past_the_limit(purge, *located), "a purged block came back"
                self._world.counts["purges past the limit"] += 1


def _is_past_the_limit(purge, master, at):
    """The grace is over, and no segment that recorded the purge has reported to this master, or
    none did until it had left the record."""
    if purge.is_overtaken and purge.number <= master.core.purges.forgotten_to:
        return True
    is_told = any(when <= at and purge in known for when, known in master.greetings)
    is_later = master.core.term > purge.master.core.term
    is_patient = at >= master.greetings[0][0] + GRACE_S or not is_later
    return master is not purge.master and not is_told and is_patient
