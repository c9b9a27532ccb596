"""Retains the blocks of requests that carry a cpu.retain hint.

SGLang does not say which request a save is for, and some saves come after their request has ended.
So a request's blocks are retained when it ends, and any that are saved later are retained then.
"""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from kvpool_client._common.protocol.messages import (
    marking,
    purpose_request,
    select_keys,
    split_keys,
)
from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._engine.policies.hints import Retention, RetentionLeases
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client.sglang._namespaces import ShardNamespace
from kvpool_client.sglang._store import ShardPages

_MAX_AWAITED_KEYS = 1 << 17
_PRESENT = marking(pb.PRESENT)


class RetentionHints:
    """The retention hints of one rank. No method waits for the master."""

    def __init__(self, master: AsyncMasterClient) -> None:
        self._master = master
        self._lock = threading.Lock()  # The scheduler's and the backup thread both call it.
        self._leases = RetentionLeases(master)
        # For each key of a recent request with a hint, its leases and when its retention ends.
        self._awaited: OrderedDict[bytes, tuple[tuple[str, ...], float]] = OrderedDict()

    def on_request(self, kv_hints: Any) -> Retention | None:
        if kv_hints is None:
            return None
        with self._lock:
            return self._leases.follow(kv_hints)

    def on_finished(
        self, retention: Retention, shards: Iterable[ShardNamespace], hashes: Sequence[str]
    ) -> None:
        keys = [*map(bytes.fromhex, hashes)]
        awaited = (tuple(retention.lease_ids), time.monotonic() + retention.retain_ms / 1000)
        with self._lock:
            for key in keys:
                self._awaited[key] = awaited
                self._awaited.move_to_end(key)
            while len(self._awaited) > _MAX_AWAITED_KEYS:
                self._awaited.popitem(last=False)
            for shard in shards if keys else ():
                self._retain(retention, shard, b"".join(keys))

    def on_saved(self, batches: Sequence[ShardPages]) -> None:
        with self._lock:
            for batch in batches if self._awaited else ():
                by_hint: dict[tuple[tuple[str, ...], float], list[bytes]] = {}
                for key in split_keys(batch.keys):
                    if awaited := self._awaited.get(key):
                        by_hint.setdefault(awaited, []).append(key)
                for (lease_ids, end_s), keys in by_hint.items():
                    unreleased = [each for each in lease_ids if each in self._leases]
                    left_ms = math.ceil(1000 * (end_s - time.monotonic()))
                    if unreleased and left_ms > 0:
                        self._retain(Retention(unreleased, left_ms), batch.shard, b"".join(keys))

    def _retain(self, retention: Retention, shard: ShardNamespace, keys: bytes) -> None:
        self._leases.add(retention, shard.id, keys)
        policy = pb.Policy(retain_ms=retention.retain_ms)
        call = self._master.send([purpose_request(pb.RETAIN, shard.id, keys, policy)])

        def retain_checkpoints(_: object) -> None:
            """The master stops at the first absent key, and checkpoints have gaps between them."""
            if (replies := call.result()) and pb.ABSENT in (outcomes := replies[0].outcomes):
                present = select_keys(keys, outcomes.translate(_PRESENT))
                self._master.send([purpose_request(pb.RETAIN, shard.id, present, policy)])

        if shard.kind != "full":
            call.add_done_callback(retain_checkpoints)
