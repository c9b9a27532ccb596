"""Llama-70B's blocks at TP=8, between a GPU and a segment on its host."""

import hashlib
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.harness import kvpool_cluster, print_table
from kvpool_client import Agent, PutOutcome

LAYERS, BLOCKS, PAGE_BYTES, ROUNDS = 80, 400, 64 * 256 * 2, 7


def run() -> None:
    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    source = torch.randint(0, 256, (LAYERS, BLOCKS, PAGE_BYTES), dtype=torch.uint8, device="cuda")
    target, pinned = torch.zeros_like(source), source.cpu().pin_memory()
    ids = np.random.default_rng(0).permutation(BLOCKS)

    def rate(work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return source.nbytes / (time.perf_counter() - started) / 1e9

    def one_round(agent: Agent, number: int) -> list[float]:
        keys = [hashlib.sha256(b"%d %d" % (number, i)).digest() for i in range(BLOCKS)]
        outcomes: list[object] = []
        target.zero_()
        rates = [
            rate(lambda: outcomes.extend(agent.put(keys, sources[ids]))),
            rate(lambda: outcomes.extend(agent.get(keys, targets[ids]))),
        ]
        assert set(outcomes) == {PutOutcome.STORED, True} and torch.equal(source, target)
        return [*rates, rate(lambda: pinned.copy_(source)), rate(lambda: target.copy_(pinned))]

    with kvpool_cluster() as cluster, Agent(cluster.serve("2GB").address, timeout_s=30) as agent:
        sources, targets = agent.register_cache(source), agent.register_cache(target)
        # The first rounds run while the segment is being pinned.
        put, get, out, back = np.median([one_round(agent, n) for n in range(2 + ROUNDS)][2:], 0)
    rows = [("Put", put, out, put / out), ("Get", get, back, get / back)]
    print_table(
        (torch.cuda.get_device_name(), "kvpool, GB/s", "Pinned copy, GB/s", "Times"),
        [(name, *(f"{x:.2f}" for x in figures)) for name, *figures in rows],
    )
