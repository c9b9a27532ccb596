"""Measures lookups, small puts and master memory, beside Mooncake Store.

The masters hold the same number of keys, and their clients take turns.
"""

import contextlib
import hashlib
import random
import statistics
import time
from collections import defaultdict
from typing import Any

import numpy as np

from benchmarks import mooncake
from benchmarks.harness import MIB, Remote, kvpool_cluster, print_table, resident_bytes
from kvpool_client import Agent, PutOutcome

VALUE_BYTES = 256
PUT_BATCH = 512
LOOKUP_KEYS = (1, 64, 512, 8192)
ROUNDS = 10
BATCHES_A_ROUND = 100
SEGMENT_BYTES = 512 * MIB


class IndexClient:
    """The measurements. A subclass makes the calls to one of the stores."""

    def __init__(self) -> None:
        self._keys: list[Any] = []
        self._rng = random.Random(0)

    def put_more(self) -> float:
        """Puts one round of new keys, and returns the keys per second."""
        numbers = range(len(self._keys), len(self._keys) + BATCHES_A_ROUND * PUT_BATCH)
        keys = [self.key(hashlib.sha256(b"%d" % number).digest()) for number in numbers]
        self._keys += keys
        started = time.perf_counter()
        for first in range(0, len(keys), PUT_BATCH):
            self.put(keys[first : first + PUT_BATCH])
        return len(keys) / (time.perf_counter() - started)

    def look_up(self, count: int) -> float:
        """Returns the median seconds to look up keys that were stored together, as a prompt's."""
        seconds, end = [], time.perf_counter() + 0.25
        while time.perf_counter() < end:
            first = self._rng.randrange(len(self._keys) - count)
            keys = self._keys[first : first + count]
            started = time.perf_counter()
            found = self.exists(keys)
            seconds.append(time.perf_counter() - started)
            assert found == [1] * count
        return statistics.median(seconds)

    def key(self, digest: bytes) -> Any:
        return digest.hex()

    def put(self, keys: list[Any]) -> None:
        raise NotImplementedError

    def exists(self, keys: list[Any]) -> Any:
        raise NotImplementedError


class Kvpool(IndexClient):
    """A kvpool agent, with keys of 32 bytes or of text."""

    def __init__(self, master: str, text_keys: bool = False) -> None:
        super().__init__()
        self._agent, self._text_keys = Agent(master, timeout_s=30), text_keys
        self._cache = self._agent.register_cache([np.ones((PUT_BATCH, VALUE_BYTES), np.uint8)])
        self._ids = list(range(PUT_BATCH))

    def key(self, digest: bytes) -> Any:
        return digest.hex() if self._text_keys else digest

    def put(self, keys: list[Any]) -> None:
        assert self._agent.put(keys, self._cache[self._ids]).count(PutOutcome.STORED) == len(keys)

    def exists(self, keys: list[Any]) -> Any:
        return self._agent.exists(keys)


class Mooncake(IndexClient):
    """A Mooncake Store client that lends its own segment."""

    def __init__(self, master: str) -> None:
        super().__init__()
        self._store = mooncake.connect(master, SEGMENT_BYTES)
        self._values = np.ones((PUT_BATCH, VALUE_BYTES), np.uint8)
        assert self._store.register_buffer(self._values.ctypes.data, self._values.nbytes) == 0
        self._places = [row.ctypes.data for row in self._values], [VALUE_BYTES] * PUT_BATCH

    def put(self, keys: list[Any]) -> None:
        assert self._store.batch_put_from(keys, *self._places).count(0) == len(keys)

    def exists(self, keys: list[Any]) -> Any:
        return self._store.batch_is_exist(keys)


def run() -> None:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        cluster, masters = enter(kvpool_cluster()), []
        for _ in range(2):
            masters.append(cluster.master())
            cluster.node(masters[-1], SEGMENT_BYTES)
        peer_address, peer_pid = enter(mooncake.master())
        clients = [
            enter(Remote(Kvpool, masters[0].address)),
            enter(Remote(Kvpool, masters[1].address, True)),
            enter(Remote(Mooncake, peer_address)),
        ]
        pids = [*(master.process.pid for master in masters), peer_pid]
        before = np.array([*map(resident_bytes, pids)])
        puts = np.array([[client.call("put_more") for client in clients] for _ in range(ROUNDS)])
        key_count = ROUNDS * BATCHES_A_ROUND * PUT_BATCH
        memory = (np.array([*map(resident_bytes, pids)]) - before) / key_count
        lookups = defaultdict(list)
        for _ in range(ROUNDS):
            for count in LOOKUP_KEYS:
                lookups[count].append([1e6 * client.call("look_up", count) for client in clients])

    def row(name: str, rounds: Any, more_is_better: bool = False) -> list[str]:
        rounds = np.array(rounds)
        ratios = np.median(rounds[:, 2:] / rounds[:, :2], 0)  # Mooncake's over kvpool's.
        if more_is_better:
            ratios = 1 / ratios
        return [name, *(f"{x:,.0f}" for x in np.median(rounds, 0)), *(f"{x:.2f}" for x in ratios)]

    rows = [row(f"Lookup of {count:,}, µs", rounds) for count, rounds in lookups.items()]
    rows += [row("Puts of 256 B in batches of 512, keys/s", puts, more_is_better=True)]
    rows += [row("Master memory, bytes a block", [memory])]
    header = ("kvpool", "With text keys", "Mooncake", "kvpool is better, times", "With text keys")
    print_table((f"{key_count:,} keys", *header), rows)
