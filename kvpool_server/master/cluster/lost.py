"""The list of the segments that left the pool without warning.

Each stays on it until its node is back, or an admin forgets it. Live segments keep a copy of the
list and pass it on to the next master.
"""

import logging
from collections.abc import Iterable, Iterator

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.checks import MAX_LOST_SEGMENTS
from kvpool_server.master.cluster.names import is_named, label_of, stable_identity

logger = logging.getLogger(__name__)


class LostSegments:
    """The descriptions of the lost segments, the earliest first. Past the limit, those go first."""

    def __init__(self, sender: int) -> None:
        """`sender` is a number that no other term has."""
        self._sender = sender
        self._inherited_number = 0
        self._by_id: dict[int, pb.Node] = {}
        self._inherited_ids: set[int] = set()  # Those that an earlier master lost.
        self.number = 0  # Rises with each change. Of two lists, the one with the higher applies.

    def __iter__(self) -> Iterator[pb.Node]:
        return iter(self._by_id.values())

    def message(self) -> pb.LostSegments:
        return pb.LostSegments(
            number=self.number, segments=self._by_id.values(), sender=self._sender
        )

    def add(self, description: pb.Node) -> None:
        self._by_id[description.segment_id] = description
        self._on_change()

    def on_joined(self, description: pb.Node) -> None:
        """Take a segment off the list, or the one that it replaces."""
        for lost in [
            lost for lost in self if stable_identity(lost) == stable_identity(description)
        ]:
            del self._by_id[lost.segment_id]
            self._on_change()

    def forget(self, name: str) -> int:
        """Take a node's segments off the list. Returns how many there were."""
        named = [lost for lost in self if is_named(lost, name)]
        for lost in named:
            del self._by_id[lost.segment_id]
            logger.info("%s is forgotten", label_of(lost))
            self._on_change()
        return len(named)

    def merge(self, message: pb.LostSegments, live: Iterable[pb.Node]) -> None:
        """Adopt the list that a segment kept from an earlier master, if it is newer."""
        if message.sender == self._sender or message.number <= self._inherited_number:
            return
        own = {id_: lost for id_, lost in self._by_id.items() if id_ not in self._inherited_ids}
        # Copies, since a part of the message would keep all of it in memory.
        copies = [pb.Node.FromString(lost.SerializeToString()) for lost in message.segments]
        self._by_id = {lost.segment_id: lost for lost in copies}
        self._inherited_ids = set(self._by_id)
        self._inherited_number = message.number
        if self.number:  # Segments may have been sent another list under either number.
            self.number = max(self.number, message.number)
            self._on_change()
        else:
            self.number = message.number
        live_identities = set(map(stable_identity, live))
        for lost in copies:
            if stable_identity(lost) in live_identities:
                self.on_joined(lost)
        for lost in own.values():
            self.add(lost)

    def _on_change(self) -> None:
        self.number = min(self.number + 1, (1 << 63) - 1)
        while len(self._by_id) > MAX_LOST_SEGMENTS:
            del self._by_id[next(iter(self._by_id))]
