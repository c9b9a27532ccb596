"""Measures the time that the connector takes from the engine's own thread."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from support.vllm.engine import Engine, generate, story, transfer_config

from benchmarks.harness import kvpool_cluster, print_table

SCHEDULER_HOOKS = (
    *("on_new_request", "get_num_new_matched_tokens", "update_state_after_alloc"),
    *("build_connector_meta", "update_connector_output", "request_finished_all_groups"),
    *("has_pending_push_work", "has_pending_block_frees", "get_kv_connector_stats"),
)
WORKER_HOOKS = (
    *("bind_connector_metadata", "start_load_kv", "wait_for_layer_load", "save_kv_layer"),
    *("wait_for_save", "get_transfer_results", "get_block_ids_with_load_errors"),
    *("build_connector_worker_meta", "get_kv_connector_stats", "clear_connector_metadata"),
)
MODELS = {"Dense": "full", "Half in windows": "window", "Half Mamba": "mamba"}
REQUESTS, ANSWER_TOKENS = 64, 512


def empty_step(pool: Any) -> None:
    """Times all the hooks of a step in which there is nothing to save or load."""
    from support.vllm.sim import Sim, prompt
    from vllm.v1.outputs import KVConnectorOutput

    with tempfile.TemporaryDirectory() as folder:
        sim = Sim(Path(folder), transfer_config(pool))
        sim.run(prompt(0, 100))
    scheduler, worker, output = sim.connector, sim.workers[0].connector, sim.scheduler.schedule()
    del worker.wait_for_save  # The simulation's own wrapper.
    result = KVConnectorOutput()

    def step() -> None:
        scheduler.has_pending_push_work()
        metadata = scheduler.build_connector_meta(output)
        worker.handle_preemptions(metadata)
        worker.bind_connector_metadata(metadata)
        worker.start_load_kv(None)
        worker.wait_for_save()
        worker.get_transfer_results(output.finished_req_ids)
        worker.get_block_ids_with_load_errors()
        worker.build_connector_worker_meta()
        worker.get_kv_connector_stats()
        worker.clear_connector_metadata()
        scheduler.update_connector_output(result)
        scheduler.get_kv_connector_stats()

    seconds = np.median([_seconds(lambda: [step() for _ in range(2000)]) for _ in range(21)]) / 2000
    print(f"\nAn empty step, every hook of both sides: {1e6 * seconds:.1f} µs")
    sim.close()


def decode_steps(pool: Any) -> None:
    """Compares a dense model with hybrids, whose answers keep a checkpoint pinned.

    The engines take turns, and only their thread's CPU time counts, so other work matters little.
    """
    from support.vllm.sim import Sim

    options = {"max_num_seqs": REQUESTS, "blocks": 6000, "max_model_len": 1024}
    with tempfile.TemporaryDirectory() as folder:
        sims = [
            Sim(Path(folder, kind), transfer_config(pool), layers=("full", kind), **options)
            for kind in MODELS.values()
        ]
        rounds = [[_time_decoding(sim, number) for sim in sims] for number in range(4)]
    print_table(
        (
            f"A step that decodes {REQUESTS} requests",
            "The connector, µs",
            "The rest of vLLM's scheduler, µs",
        ),
        [
            (name, *(f"{1e6 * x:.0f}" for x in seconds))
            for name, seconds in zip(MODELS, np.median(rounds[1:], axis=0), strict=True)
        ],
    )
    for sim in sims:
        sim.close()


def _time_decoding(sim: Any, seed: int) -> tuple[float, float]:
    """The CPU seconds of a step in the connector's hooks, and in the rest of the scheduler."""
    from support.vllm.sim import prompt

    worker = sim.workers[0]
    worker.kinds = {}  # The made-up model is left out, since it is slow.
    requests = [sim.add(prompt(f"{seed} {i}", 64 + i), ANSWER_TOKENS) for i in range(REQUESTS)]
    sim.step_until(lambda: all(request.num_output_tokens for request in requests))
    sides = [(sim.connector, SCHEDULER_HOOKS), (worker.connector, WORKER_HOOKS)]
    steps = 0
    with (
        _timing([(sim.scheduler, ("schedule", "update_from_output"))], time.thread_time) as whole,
        _timing(sides[:1], time.thread_time) as in_scheduler,
        _timing(sides[1:], time.thread_time) as in_worker,
    ):
        while sim.scheduler.running:
            sim.step()
            steps += 1
    sim.drain()
    return (sum(in_scheduler) + sum(in_worker)) / steps, (sum(whole) - sum(in_scheduler)) / steps


@contextlib.contextmanager
def _timing(
    methods: Iterable[tuple[object, Iterable[str]]], clock: Callable[[], float]
) -> Iterator[list[float]]:
    """Gives a list that gains the seconds of each call of these objects' methods."""
    seconds: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = clock()
            try:
                return method(*arguments, **keywords)
            finally:
                seconds.append(clock() - started)

        return call

    with contextlib.ExitStack() as stack:
        for owner, names in methods:
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield seconds


def time_hooks(llm: Any, prompts: list[str]) -> tuple[float, float]:
    """Runs in the engine. Returns the total seconds, and those inside the connector's hooks."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    sides = []
    if scheduler := llm.llm_engine.engine_core.engine_core.scheduler.connector:
        sides = [(scheduler, SCHEDULER_HOOKS), (get_kv_transfer_group(), WORKER_HOOKS)]
    results: list[Any] = []
    with _timing(sides, time.perf_counter) as in_hooks:
        seconds = _seconds(lambda: results.extend(generate(llm, prompts, max_tokens=32)))
    assert not any(result.get("loaded_tokens") or result.get("failed_blocks") for result in results)
    return seconds, sum(in_hooks)


def all_miss(pool: Any) -> None:
    """Compares an engine whose requests all miss with an engine that has no connector."""
    options = {"max_num_seqs": 4}
    with (
        Engine(kv_transfer_config=transfer_config(pool), afresh=True, **options) as ours,
        Engine(afresh=True, **options) as bare,
    ):
        rounds = []
        for number in range(8):
            prompts = [story(f"{number} {i}", 20) for i in range(8)]
            rounds.append([*ours.run(time_hooks, prompts), bare.run(time_hooks, prompts)[0]])
    with_pool, in_hooks, without = np.array(rounds[1:]).T
    print_table(
        ("All-miss traffic on a real CPU engine", "Median", "Least", "Most"),
        [
            (name, *(f"{x:.2%}" for x in np.percentile(shares, [50, 0, 100])))
            for name, shares in (
                ("Throughput, against no connector", without / with_pool),
                ("The engine thread's time in the hooks", in_hooks / with_pool),
            )
        ],
    )


def run() -> None:
    with kvpool_cluster() as cluster:
        pool = cluster.serve("1GB")
        empty_step(pool)
        decode_steps(pool)
        all_miss(pool)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
