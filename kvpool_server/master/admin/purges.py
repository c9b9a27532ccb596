"""The record of recent purges.

Every segment keeps the record too, so that a purge outlives any one process. A segment that was
away during a purge loses the purged blocks when it next sends its inventory.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from kvpool_client._common.protocol.constants import KEY, RECORD
from kvpool_client._common.protocol.identifiers import NamespaceId, PackedKeys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table
from kvpool_server.master.admin.old_purges import OldPurges

MAX_PURGES = 1024
MAX_KEY_BYTES = 2 << 20  # Of the keys in all the purges on record.
# The namespace of a tag's purge. No block has it, so a master from before tags does nothing.
NO_NAMESPACE = b"\xff" * 16


class Removal(NamedTuple):
    """What a purge has begun to do."""

    number: int
    blocks: int = 0  # For keys or a namespace.
    job: int = 0  # For a tag: the number of the table's job, which counts them.


class Purges:
    """The most recent purges, each under a number that rises with time."""

    def __init__(
        self,
        table: Table,
        seed: int,
        on_namespace_purged: Callable[[NamespaceId], None],
        max_purges: int,
        is_any_segment_away: Callable[[], bool],
    ) -> None:
        self._table = table
        self._rng = random.Random(seed)
        self._on_namespace_purged = on_namespace_purged
        self._max_purges = max_purges
        self._old = OldPurges(is_any_segment_away)
        self.records: dict[int, pb.PurgeRecord] = {}  # By number, the lowest first.
        # Of the purges that ask for a wipe. One that leaves the record stays until it is wiped.
        self.wipe_numbers: set[int] = set()
        self.version = 0  # Rises with each new record.
        self._key_bytes = 0
        self._last_job = 0

    @property
    def forgotten_to(self) -> int:
        """Purges up to this number are no longer on record."""
        return self._old.forgotten_to

    @property
    def is_removing(self) -> bool:
        """Whether the blocks of some purge are still being freed."""
        return self._table.is_purging or not self._table.has_job_ended(self._last_job)

    def message(self, numbers: Collection[int]) -> pb.Purges:
        records = [self.records[number] for number in sorted(numbers)]
        return pb.Purges(
            records=records, forgotten_to=self.forgotten_to, summary=self._old.summary()
        )

    def add(self, record: pb.PurgeRecord, now_ns: int) -> Removal:
        """Number a new purge, carry it out and record it."""
        record.number = max(now_ns, self.forgotten_to + 1, next(reversed(self.records), 0) + 1)
        # Without this, two masters whose clocks are behind the last purge would pick one number.
        record.number += self._rng.getrandbits(24)
        removal = self._carry_out(record)
        self._forget_oldest()
        return removal

    def merge(self, purges: pb.Purges) -> None:
        """Carry out and record those of these purges that are not known yet.

        A purge that arrives late also removes the blocks that were put after it was made.
        """
        for record in purges.records:
            if record.number > self.forgotten_to and record.number not in self.records:
                self._carry_out(pb.PurgeRecord.FromString(record.SerializeToString()))
        self.records = dict(sorted(self.records.items()))
        self._old.merge(purges)
        self._forget_oldest()

    def may_have_missed_forgotten(self, recorded: Collection[int]) -> bool:
        """Whether a segment with these purges may have missed one that is no longer on record."""
        return max(recorded, default=0) < self.forgotten_to

    def has_forgotten_wipe(self, recorded: Collection[int]) -> bool:
        return self._old.has_wipe_after(max(recorded, default=0))

    def describe_excess(self, recorded: Collection[int]) -> str | None:
        """What such a segment loses beyond the purged blocks, if anything."""
        return self._old.missed_after(max(recorded, default=0)).excess

    def mask(self, inventory: bytes, recorded: Collection[int]) -> bytes:
        """Find what to discard from the inventory of a segment that has `recorded` these purges.

        Returns a byte for each of its blocks: 1 if a purge that the segment missed may cover it.
        """
        blocks = np.frombuffer(inventory, RECORD)
        purged = self._old.missed_after(max(recorded, default=0)).covers(blocks)
        missed_keys = defaultdict(list)  # By namespace id, the packed keys of each missed purge.
        for record in map(self.records.__getitem__, self.records.keys() - recorded):
            if not record.tag_digest:
                missed_keys[record.namespace_id].append(record.keys)
        for namespace_id, batches in missed_keys.items():
            covered = blocks["namespace_id"] == np.void(namespace_id)
            if all(batches):  # Otherwise one had no keys, and so purged the whole namespace.
                covered[covered] = np.isin(
                    blocks["key"][covered], np.frombuffer(b"".join(batches), KEY)
                )
            purged |= covered
        return purged.tobytes()

    def missed_tags(self, recorded: Collection[int]) -> tuple[bytes, bool]:
        """The sorted digests of the tags whose purge it missed, and whether it may be any tag."""
        old = self._old.missed_after(max(recorded, default=0))
        digests = b"".join(self.records[n].tag_digest for n in self.records.keys() - recorded)
        if not digests:
            return old.tags.tobytes(), old.has_any_tag
        all_digests = np.concatenate([old.tags, np.frombuffer(digests, np.uint64)])
        return np.sort(all_digests, kind="stable").tobytes(), old.has_any_tag

    def _carry_out(self, record: pb.PurgeRecord) -> Removal:
        number, namespace_id = record.number, NamespaceId(record.namespace_id)
        self.records[number] = record
        self._key_bytes += len(record.keys)
        self.version += 1
        if record.wipe:
            self.wipe_numbers.add(number)
        if record.tag_digest:
            self._last_job = self._table.purge_tag(record.tag_digest, record.wipe)
            return Removal(number, job=self._last_job)
        if record.keys:
            keys = PackedKeys(record.keys)
            return Removal(number, self._table.purge_keys(namespace_id, keys, record.wipe))
        blocks = self._table.purge_namespace(namespace_id, record.wipe)
        self._on_namespace_purged(namespace_id)
        return Removal(number, blocks)

    def _forget_oldest(self) -> None:
        while self.records:
            number, record = next(iter(self.records.items()))
            is_over_limit = len(self.records) > self._max_purges or self._key_bytes > MAX_KEY_BYTES
            if not is_over_limit and number > self.forgotten_to:
                return
            del self.records[number]
            self._key_bytes -= len(record.keys)
            self._old.add(record)
