"""The registry: facts about the pool that every segment keeps for the next master.

It holds the tenants' quotas, and the list of the segments whose blocks outlast their nodes.
"""

from collections.abc import Callable, Iterator

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.validation import MAX_FACTS

_MAX_REMOVED = 1024


class Registry:
    """Facts by their keys. Of two with one key, the one with the higher number applies.

    A fact that is removed stays as a key with no value, so that an older copy cannot bring it back.
    """

    def __init__(self, now_ns: Callable[[], int]) -> None:
        self._now_ns = now_ns
        self._facts: dict[str, pb.Fact] = {}
        self._message: pb.Registry | None = None
        self.version = 0  # Rises with each change.
        self.on_change: Callable[[pb.Fact], None] = lambda _: None

    def __iter__(self) -> Iterator[pb.Fact]:
        return iter([*self._facts.values()])

    def get(self, key: str) -> pb.Fact:
        return self._facts.get(key) or pb.Fact(key=key)

    def message(self) -> pb.Registry:
        if self._message is None:
            self._message = pb.Registry(facts=self._facts.values())
        return self._message

    def put(self, fact: pb.Fact) -> None:
        """Numbers the fact, and records it. One with no value removes its key."""
        fact.number = min(max(self._now_ns(), self.get(fact.key).number + 1), (1 << 63) - 1)
        self._record(fact)
        self._forget_oldest()

    def merge(self, registry: pb.Registry) -> bool:
        """Takes the newer facts of a segment's copy. Returns whether that copy is up to date."""
        is_current = True
        for fact in registry.facts:
            number = self.get(fact.key).number
            is_current &= fact.number >= number
            if fact.number > number:
                # A copy, since a part of the message would keep all of it in memory.
                self._record(pb.Fact.FromString(fact.SerializeToString()))
        self._forget_oldest()
        return is_current and self._facts.keys() == {fact.key for fact in registry.facts}

    def _record(self, fact: pb.Fact) -> None:
        self._facts[fact.key] = fact
        self._message = None
        self.version += 1
        self.on_change(fact)

    def _forget_oldest(self) -> None:
        """Forgets removed facts. If that is not enough, the oldest segments go, but no quota."""
        if len(self._facts) <= _MAX_REMOVED:
            return
        removed = [fact for fact in self if not fact.WhichOneof("value")]
        for fact in sorted(removed, key=lambda fact: fact.number)[:-_MAX_REMOVED]:
            del self._facts[fact.key]
        if len(self._facts) > MAX_FACTS:
            by_worth = sorted(self, key=lambda fact: (fact.HasField("quota"), fact.number))
            for fact in by_worth[:-MAX_FACTS]:
                del self._facts[fact.key]
        self._message = None
