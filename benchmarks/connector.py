"""Measures the time that the connector takes from the engine's own thread."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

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


def time_hooks(llm: Any, prompts: list[str]) -> tuple[float, float]:
    """Runs in the engine. Returns the total seconds, and those inside the connector's hooks."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    in_hooks = [0.0]

    def timed(hook: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            try:
                return hook(*arguments, **keywords)
            finally:
                in_hooks[0] += time.perf_counter() - started

        return call

    if scheduler := llm.llm_engine.engine_core.engine_core.scheduler.connector:
        for side, names in ((scheduler, SCHEDULER_HOOKS), (get_kv_transfer_group(), WORKER_HOOKS)):
            for name in names:
                setattr(side, name, timed(getattr(type(side), name).__get__(side)))
    results: list[Any] = []
    seconds = _seconds(lambda: results.extend(generate(llm, prompts, max_tokens=32)))
    assert not any(result.get("loaded_tokens") or result.get("failed_blocks") for result in results)
    return seconds, in_hooks[0]


def all_miss(pool: Any) -> None:
    """Compares an engine whose requests all miss with an engine that has no connector."""
    options = {"max_num_seqs": 4}
    with (
        Engine(kv_transfer_config=transfer_config(pool), **options) as ours,
        Engine(**options) as bare,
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
        all_miss(pool)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
