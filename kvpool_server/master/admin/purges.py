"""The recent purges. Every segment records them too, so that they outlive any one process."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np

from kvpool_client._common.protocol.constants import KEY, RECORD
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Table

MAX_PURGES = 1024
MAX_KEY_BYTES = 2 << 20


class Purges:
    def __init__(self, table: Table, seed: int, on_clear: Callable[[bytes], None]) -> None:
        self._table, self._rng, self._on_clear = table, random.Random(seed), on_clear
        self.records: dict[int, pb.PurgeRecord] = {}  # By number.
        self.forgotten_to = 0
        self.version = 0  # Rises with each new record.

    def add(self, request: pb.PurgeRequest, now_ns: int) -> int:
        number = max(now_ns, self.forgotten_to + 1, max(self.records, default=0) + 1)
        # Or two masters whose clocks are behind the last purge would give theirs one number.
        number += self._rng.getrandbits(24)
        record = pb.PurgeRecord(number=number, namespace_id=request.namespace_id, keys=request.keys)
        self.learn(pb.Purges(records=[record]))
        return number

    def learn(self, purges: pb.Purges) -> None:
        """Carry out those that are news. One that is late also takes the blocks put since."""
        for record in purges.records:
            if record.number > self.forgotten_to and record.number not in self.records:
                self.records[record.number] = pb.PurgeRecord.FromString(record.SerializeToString())
                self.version += 1
                if record.keys:
                    self._table.purge_keys(record.namespace_id, record.keys)
                else:
                    self._table.purge_namespace(record.namespace_id)
                    self._on_clear(record.namespace_id)
        self.forgotten_to = max(self.forgotten_to, purges.forgotten_to)
        key_bytes = 0
        for count, number in enumerate(sorted(self.records, reverse=True)):
            key_bytes += len(self.records[number].keys)
            if count >= MAX_PURGES or key_bytes > MAX_KEY_BYTES or number <= self.forgotten_to:
                self.forgotten_to = max(self.forgotten_to, self.records.pop(number).number)

    def is_too_old(self, recorded: Collection[int]) -> bool:
        """Whether a segment may have missed a purge that is forgotten now."""
        return max(recorded, default=0) < self.forgotten_to

    def mask(self, inventory: bytes, recorded: Collection[int]) -> bytes:
        """A byte for each record: 1 if a purge that its segment has missed may cover it."""
        records = np.frombuffer(inventory, RECORD)
        purged = np.full(len(records), self.is_too_old(recorded))
        missed = defaultdict(list)
        for number in self.records.keys() - recorded:
            missed[self.records[number].namespace_id].append(self.records[number].keys)
        for namespace_id, batches in missed.items():
            rows = records["namespace_id"] == np.void(namespace_id)
            if all(batches):
                rows[rows] = np.isin(records["key"][rows], np.frombuffer(b"".join(batches), KEY))
            purged |= rows
        return purged.tobytes()
