"""What an operator learns of an engine's requests, and what a pause does to the engine."""

import contextlib
import io
import logging
import re

import pytest
from support.pool import read_samples, wait_until
from support.vllm.sim import Gate, prompt

from kvpool_server.cli import main

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 8 * 16 + 1)
END = (1, "at the end, which the engine always computes")


@pytest.fixture
def kvpool(pool):
    def kvpool(*arguments, master=pool):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            code = main([*arguments, "--master", master.address])
        return output.getvalue() if code == 0 else None

    return kvpool


@pytest.fixture
def explain(kvpool):
    def explain(request_id, **options):
        """Its rows, with times and ids left out."""
        text = wait_until(lambda: kvpool("explain", request_id, **options))
        text = re.sub(r"\b\d+ s earlier|\b[0-9a-f]{8}\b|\(\S+\)", "_", text)
        return [(int(n), words) for n, words in re.findall(r"^ +(\d+)  (.*)", text, re.MULTILINE)]

    return explain


def figures(pool, sim):
    """Tokens looked up and hit, and the misses of the whole pool."""
    samples, model = read_samples(pool.metrics_text()), sim.config.model_config.served_model_name
    misses = {key[1]: n for key, n in samples.items() if key[0] == "kvpool_misses_total" and n}
    tokens = [samples[f"kvpool_model_{name}_tokens_total", model] for name in ("lookup", "hit")]
    return (*tokens, misses)


def test_a_request_is_explained_as_it_stood_before_its_own_saves(
    engine, explain, kvpool, namespace
):
    hashes = engine().run(TOKENS[:97])["dumped_blocks"]
    assert kvpool("purge", f"tenant_id={namespace}", "--hash", hashes[4])
    sim = engine()
    sim.run(TOKENS[:17])
    sim.run(TOKENS, request_id=f"cmpl-{namespace}-0-0123abcd")
    assert explain(f"cmpl-{namespace}")[:3] == [
        (16, "in the engine's own cache"),
        (48, "loaded from the pool"),
        (32, "missed: purged _"),
    ]


def test_the_field_that_keeps_engines_apart_is_named(engine, explain, kvpool, cluster):
    pool = cluster.serve()
    ours = {"extra": {"master": pool.address}}
    engine(**ours).run(TOKENS[:65])
    engine(dtype="bfloat16", **ours).run(TOKENS, request_id="dtype")
    other, *rest = explain("dtype", master=pool)
    assert other[0] == 64 and other[1].startswith("missed: stored in another namespace, _; ")
    assert "dtype is 'bfloat16' here and 'float16' there" in other[1]
    assert rest == [(64, "missed: never stored, or forgotten"), END]

    engine(prefix_caching_hash_algo="sha256_cbor", **ours).run(TOKENS, request_id="hash")
    assert explain("hash", master=pool) == [(128, "missed: never stored, or forgotten"), END]
    assert "hash_algorithm is 'sha256_cbor' here" in kvpool("explain", "hash", master=pool)


def test_an_unfinished_write_and_a_failed_load(engine, explain, namespace):
    writer, reader = engine(), engine()
    saves = Gate(writer, puts=True)
    writer.add(TOKENS)
    writer.step_until(lambda: saves.held)
    reader.add(TOKENS, request_id=f"{namespace} early")
    reader.step_until(lambda: reader.reports)
    assert explain(f"{namespace} early") == [(128, "missed: write not finished _"), END]
    saves.open()
    writer.drain(), reader.drain(), reader.forget()

    loads = Gate(reader, puts=False)
    reader.add(TOKENS, request_id=f"{namespace} failed")
    reader.step_until(lambda: loads.held)
    loads.held[0].fail(5)
    loads.open()
    reader.drain()
    failed = (48, "found, but the load failed or was cancelled")
    wait_until(
        lambda: explain(f"{namespace} failed") == [(80, "loaded from the pool"), failed, END]
    )


@pytest.mark.parametrize("kind", ["window", "mamba"])
def test_a_hybrid_counts_its_tokens_once_and_names_the_group(
    engine, explain, kvpool, cluster, kind
):
    pool = cluster.serve()
    sim = engine(layers=["full", kind], extra={"master": pool.address})
    sim.run(TOKENS)
    sim.forget()
    assert sim.hit(TOKENS, request_id="hit") == 128
    explain("hit", master=pool)
    assert figures(pool, sim) == (2 * 129, 128, {"never_stored": 8})

    groups = [each.namespace.fields["cache_group"] for each in sim.side._tracker.namespaces]
    group = next(group for group in groups if "full" not in group)
    assert kvpool("purge", f"cache_group={group}", master=pool)
    sim.forget()
    assert sim.hit(TOKENS, request_id="stranded") == 0
    words = f"missed: cache group {group} lacked the block to go on from: purged _"
    assert explain("stranded", master=pool) == [(128, words), END]
    assert figures(pool, sim) == (3 * 129, 128, {"never_stored": 8, "purged": 8})


def test_requests_that_poll_and_are_preempted_count_once(engine, explain, cluster):
    pool = cluster.serve()
    sim = engine(blocks=21, max_model_len=300, extra={"master": pool.address})
    requests = [sim.add(prompt(seed, 129), 100) for seed in range(3)]
    sim.step_until(
        lambda: sim.outputs["r1"] and sim.side._requests.by_id["r2"].finished_lookup, paced=True
    )
    started = sim.side._context.clock()
    sim.side._context.clock = lambda: (
        started + 2 * sim.side._context.step_number
    )  # Lookups go stale.
    sim.step_until(lambda: sim.outputs["r2"], paced=True)
    sim.drain()
    assert any(request.num_preemptions for request in requests)
    assert pool.status()["lookups"] > 2 * 3 * 8
    explain("r2", master=pool)
    assert figures(pool, sim) == figures(pool, sim) == (3 * 129, 0, {"never_stored": 24})


@pytest.mark.parametrize("layers", [["full"], ["full", "window"]], ids=["dense", "hybrid"])
def test_a_pause_costs_an_engine_a_recompute_and_nothing_else(
    engine, explain, kvpool, namespace, log, layers
):
    sim, new = engine(layers=layers), prompt(1, 129)
    model = f"model={sim.config.model_config.served_model_name}"
    sim.run(TOKENS)
    sim.forget()
    log.clear()
    assert kvpool("pause", "both", model).count("Paused") == len(layers)
    assert sim.hit(TOKENS, request_id=namespace) == 0
    assert explain(namespace) == [(128, "missed: present _, but loads are paused"), END]
    report = sim.run(new)  # It checks that no block stays held.
    assert (report["dumped_blocks"], report["failed_blocks"]) == ([], 8)

    assert kvpool("pause", "both", model, "--undo")
    for tokens, hit in ((TOKENS, 128), (new, 0), (new, 128)):
        sim.forget()
        assert sim.hit(tokens) == hit
    assert not [record for record in log.records if record.levelno > logging.INFO]
    assert not sim.stats["failed_lookups"] + sim.stats["failed_loads"] + sim.stats["dropped_blocks"]
