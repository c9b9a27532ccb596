"""Measures how much a busy Python thread slows the connector's saves, loads and lookups.

It runs the real connector and scheduler, over a rank whose forward pass does nothing.
"""

import contextlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from support.vllm.engine import transfer_config
from support.vllm.sim import Sim, prompt

from benchmarks.harness import MIB, busy_thread, kvpool_cluster, print_table, spin

BLOCKS = 512
BLOCK_TOKENS = 64
BLOCK_BYTES = 2 * MIB
ROUNDS = 7
STEP_S = 0.010
HAND_OVER = {"kvpool": {}}  # Or loads would be skipped, since this rank recomputes for free.


def transfer_rates(sim: Sim, seed: int, beside: Callable[[], Any]) -> list[float]:
    """Returns the GB/s of a save and its load, from the job's start to the poll that ends it."""
    side, rates = sim.worker_sides[0], []

    def start_step(step: Any) -> None:
        if not step.jobs:
            return type(side).start_step(side, step)
        with beside():
            started = time.perf_counter()
            type(side).start_step(side, step)
            while side._jobs.running:
                time.sleep(0.001)
                side._jobs.poll()
            rates.append(BLOCKS * BLOCK_BYTES / (time.perf_counter() - started) / 1e9)

    side.start_step = start_step
    tokens = prompt(seed, BLOCKS * BLOCK_TOKENS + 1)
    assert [sim.hit(tokens, params=HAND_OVER) for _ in range(2)] == [0, len(tokens) - 1]
    del side.start_step
    return rates


def steps_to_start_a_load(sim: Sim, tokens: list[int], forward: Callable[[], None]) -> int:
    """Returns how many engine steps a request waits for its lookup."""
    request, steps = sim.add(tokens, params=HAND_OVER), 0
    while True:
        sim.core.step_fn()
        if request.num_computed_tokens:
            sim.drain()
            assert sim.reports[request.request_id]["loaded_tokens"]
            return steps
        steps += 1
        forward()


def python_step() -> None:
    end = time.perf_counter() + STEP_S
    spin(lambda: time.perf_counter() > end)


def run() -> None:
    length = BLOCKS * BLOCK_TOKENS + 2
    with kvpool_cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        sim = Sim(
            Path(folder),
            transfer_config(cluster.serve("1200MB", "--client-cap", "2GB")),
            layers=["full"] * 32,
            kv_heads=8,
            block_size=BLOCK_TOKENS,
            blocks=BLOCKS + 4,
            max_model_len=length,
            max_num_batched_tokens=length,
            enable_prefix_caching=False,
        )
        sim.workers[0].kinds.clear()
        for cache in sim.workers[0].caches.values():
            cache.normal_()
        rounds = [
            [
                transfer_rates(sim, 2 * n, contextlib.nullcontext),
                transfer_rates(sim, 2 * n + 1, busy_thread),
            ]
            for n in range(1 + ROUNDS)
        ]
        idle, busy = np.array(rounds[1:]).transpose(1, 0, 2)
        figures = np.median([idle, busy, busy / idle], 1).T
        print_table(
            ("1 GiB in 2 MiB blocks", "Idle, GB/s", "Beside a busy thread, GB/s", "Times"),
            [
                (n, *(f"{x:.2f}" for x in row))
                for n, row in zip(("Save", "Load"), figures, strict=True)
            ],
        )

        tokens, rows = prompt(0, 32 * BLOCK_TOKENS + 1), []
        sim.run(tokens)
        for name, beside, forward in (
            ("The engine's own thread, for steps of 10 ms", contextlib.nullcontext, python_step),
            ("Another thread, with steps of 10 ms", busy_thread, lambda: time.sleep(STEP_S)),
        ):
            with beside():
                steps = [steps_to_start_a_load(sim, tokens, forward) for _ in range(50)]
            rows.append((name, *np.bincount(np.minimum(steps, 2), minlength=3)))
        print_table(("Busy in Python", "Lookups that added no step", "One step", "More"), rows)
        sim.close()
