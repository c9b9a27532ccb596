"""Compares a real master of 10 million blocks with one of 100,000, over gRPC.

The large one is filled, and then a third of its blocks are replaced.
"""

import contextlib
import gc
import random
import time
from typing import Any

import numpy as np

from benchmarks import master_calls
from benchmarks.harness import kvpool_cluster, print_table, resident_bytes
from kvpool_client import Agent
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.rpc.master_client import MasterClient

SMALL = 100_000
LARGE = 10_000_000
CHAIN = 512
BLOCK_BYTES = 64


def fill(master: Any, seeds: range) -> list[float]:
    """Reserves and commits a prompt for each seed. Returns the seconds of each round trip."""
    seconds = []
    with contextlib.closing(MasterClient(Settings(master.address, timeout_s=30))) as client:
        client.exchange([])
        for seed in seeds:
            request = master_calls.reserve(master_calls.chain(seed, CHAIN), BLOCK_BYTES)
            started = time.perf_counter()
            reply = client.exchange([request])[0]
            reserved = time.perf_counter()
            client.exchange([master_calls.commit(request, reply)])
            seconds += [reserved - started, time.perf_counter() - reserved]
    return seconds


def look_up(agent: Agent, seeds: range, rng: random.Random) -> float:
    keys = master_calls.split(master_calls.chain(rng.choice(seeds), CHAIN))
    started = time.perf_counter()
    found = agent.exists(keys)
    seconds = time.perf_counter() - started
    assert all(found)
    return seconds


def measure(eviction: str) -> list[str]:
    with kvpool_cluster() as cluster, contextlib.ExitStack() as stack:
        pools, rng = [], random.Random(0)
        for blocks in (SMALL, LARGE):
            master = cluster.master("--eviction", eviction)
            cluster.node(master, blocks * BLOCK_BYTES)
            empty_bytes, seeds = resident_bytes(master.process.pid), range(blocks // CHAIN)
            growing = fill(master, seeds)
            pools.append(
                (stack.enter_context(Agent(master.address, master_calls.NAMESPACE)), seeds)
            )
        small, large = np.median([[look_up(*pool, rng) for pool in pools] for _ in range(3000)], 0)
        evicting = fill(master, range(len(seeds), len(seeds) * 4 // 3))
        status = master.status()
        assert status["blocks"] == LARGE and status["evictions"] > LARGE // 4
        histograms = [status["request_seconds"][name]["buckets"] for name in ("reserve", "commit")]
        # The smallest bucket that holds every call bounds the time inside the master.
        own_s = max(min(float(s) for s, n in h.items() if n == h["+Inf"]) for h in histograms)
        block_bytes = (resident_bytes(master.process.pid) - empty_bytes) / LARGE
    return [
        *(eviction, f"{1e6 * small:.0f}", f"{1e6 * large:.0f}", f"{large / small:.2f}"),
        *(f"{1e3 * max(growing):.1f}", f"{1e3 * max(evicting):.1f}", f"{1e3 * own_s:g}"),
        f"{block_bytes:.0f}",
    ]


def run() -> None:
    gc.freeze()  # Or this process's own full collections would count as slow calls.
    header = ["Policy", "512 keys of 100,000, µs", "Of 10 million, µs", "Times"]
    header += ["Longest call while growing, ms", "While evicting, ms"]
    header += ["Inside the master, under ms", "Bytes a block"]
    print_table(header, [measure(eviction) for eviction in ("lru", "adaptive")])
