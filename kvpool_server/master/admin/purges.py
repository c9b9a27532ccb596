"""The record of recent purges.

Every segment keeps the record too, so that a purge outlives any one process. A segment that was
away during a purge loses the purged blocks when it next sends its inventory.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np

from kvpool_client._common.protocol.constants import KEY, RECORD
from kvpool_client._common.protocol.identifiers import NamespaceId, PackedKeys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table

MAX_PURGES = 1024
MAX_KEY_BYTES = 2 << 20  # Of the keys in all the purges on record.


class Purges:
    """The most recent purges, each under a number that rises with time."""

    def __init__(
        self,
        table: Table,
        seed: int,
        on_namespace_purged: Callable[[NamespaceId], None],
        max_purges: int,
    ) -> None:
        self._table = table
        self._rng = random.Random(seed)
        self._on_namespace_purged = on_namespace_purged
        self._max_purges = max_purges
        self.records: dict[int, pb.PurgeRecord] = {}  # By number.
        self.forgotten_to = 0  # Purges up to this number are no longer on record.
        self.version = 0  # Rises with each new record.

    def add(self, request: pb.PurgeRequest, now_ns: int) -> int:
        """Carry out and record a new purge. Returns its number."""
        number = max(now_ns, self.forgotten_to + 1, max(self.records, default=0) + 1)
        # Without this, two masters whose clocks are behind the last purge would pick one number.
        number += self._rng.getrandbits(24)
        record = pb.PurgeRecord(number=number, namespace_id=request.namespace_id, keys=request.keys)
        self.merge(pb.Purges(records=[record]))
        return number

    def merge(self, purges: pb.Purges) -> None:
        """Carry out and record those of these purges that are not known yet.

        A purge that arrives late also removes the blocks that were put after it was made.
        """
        for record in purges.records:
            if record.number > self.forgotten_to and record.number not in self.records:
                self.records[record.number] = pb.PurgeRecord.FromString(record.SerializeToString())
                self.version += 1
                self._remove_blocks(record)
        self.forgotten_to = max(self.forgotten_to, purges.forgotten_to)
        self._forget_oldest()

    def may_have_missed_forgotten(self, recorded: Collection[int]) -> bool:
        """Whether a segment with these purges may have missed one that is no longer on record."""
        return max(recorded, default=0) < self.forgotten_to

    def mask(self, inventory: bytes, recorded: Collection[int]) -> bytes:
        """Find what to discard from the inventory of a segment that has `recorded` these purges.

        Returns a byte for each of its blocks: 1 if a purge that the segment missed may cover it.
        """
        blocks = np.frombuffer(inventory, RECORD)
        purged = np.full(len(blocks), self.may_have_missed_forgotten(recorded))
        missed_keys = defaultdict(list)  # By namespace id, the packed keys of each missed purge.
        for number in self.records.keys() - recorded:
            missed_keys[self.records[number].namespace_id].append(self.records[number].keys)
        for namespace_id, batches in missed_keys.items():
            covered = blocks["namespace_id"] == np.void(namespace_id)
            if all(batches):  # Otherwise one had no keys, and so purged the whole namespace.
                covered[covered] = np.isin(
                    blocks["key"][covered], np.frombuffer(b"".join(batches), KEY)
                )
            purged |= covered
        return purged.tobytes()

    def _remove_blocks(self, record: pb.PurgeRecord) -> None:
        namespace_id = NamespaceId(record.namespace_id)
        if record.keys:
            self._table.purge_keys(namespace_id, PackedKeys(record.keys))
        else:
            self._table.purge_namespace(namespace_id)
            self._on_namespace_purged(namespace_id)

    def _forget_oldest(self) -> None:
        key_bytes = 0
        for newer_count, number in enumerate(sorted(self.records, reverse=True)):
            key_bytes += len(self.records[number].keys)
            is_over_limit = newer_count >= self._max_purges or key_bytes > MAX_KEY_BYTES
            if is_over_limit or number <= self.forgotten_to:
                del self.records[number]
                self.forgotten_to = max(self.forgotten_to, number)
