"""Requests' timelines and spans, and the hit rate, from vLLM's engine core and a real pool."""

import json
import sys
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.pool import wait_until
from support.vllm.sim import Gate, prompt, read_no_cache

from kvpool_client._engine.timing import span_exporter
from kvpool_server.cli import main

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 8 * 16 + 1)
TRACED = {"otlp_traces_endpoint": "http://127.0.0.1:1"}
CLIENTS_HEADER = f"00-{'5a' * 16}-{'7b' * 8}-01"


@pytest.fixture
def explain(capsys):
    def explain(pool, sim, request_id, *flags):
        sim.await_master()
        capsys.readouterr()
        assert main(["explain", request_id, *flags, "--master", pool.address]) == 0
        return capsys.readouterr().out

    return explain


@pytest.fixture
def spans_of(explain):
    def spans_of(*arguments):
        [timeline] = json.loads(explain(*arguments, "--json"))["timelines"]
        return timeline["spans"]

    return spans_of


def named(spans, name):
    [span] = [span for span in spans if span["name"] == name]
    return span


def test_a_timeline_has_each_step_and_what_all_ranks_moved(engine, cluster, explain, spans_of):
    pool = cluster.serve()
    sim = engine(tp=2, extra={"master": pool.address})
    sim.run(TOKENS[:65])
    sim.forget()
    sim.run(TOKENS, 3, request_id="cmpl-mine-0-0123abcd")
    spans = spans_of(pool, sim, "mine")
    names = [span["name"] for span in spans]
    assert names[:3] == ["queue", "lookup", "load"]
    assert [name for name in names[3:] if name != "queue"] == ["prefill", "save", "decode"]
    assert not any(span["failed"] for span in spans)
    loaded_bytes = named(spans, "load")["transfers"][0]["moved_bytes"]
    wait_until(lambda: (moved(pool, "get"), moved(pool, "put")) == (loaded_bytes, 2 * loaded_bytes))
    for name in ("load", "save"):
        [row] = named(spans, name)["transfers"]
        assert (row["node"], row["path"], row["tier"]) == (pool.name, "shm", "memory")
        assert row["moved_bytes"] == loaded_bytes
    assert f"from {pool.name} (memory, by shm)" in explain(pool, sim, "mine")


def moved(pool, direction):
    rows = pool.status()["transfers"]
    return sum(row["moved_bytes"] for row in rows if row["direction"] == direction)


def test_a_load_names_its_disk(engine, cluster, spans_of, tmp_path):
    pool = cluster.serve("256KB", "--disk", tmp_path / "disk", "--disk-size", "16MB")
    sim = engine(extra={"master": pool.address})
    for seed in range(4):
        sim.run(prompt(seed, 129))
        wait_until(lambda seed=seed: pool.status()["disk_blocks"] == 8 * (seed + 1))
    sim.forget()
    assert sim.hit(TOKENS, request_id="old") == 128
    rows = named(spans_of(pool, sim, "old"), "load")["transfers"]
    assert (pool.name, "disk", "disk") in [(r["node"], r["path"], r["tier"]) for r in rows]


def test_the_node_that_held_a_load_up_comes_first(engine, cluster, spans_of):
    master = cluster.master()
    nodes = [cluster.node(master, "100KB") for _ in range(2)]
    wait_until(lambda: len(master.status()["nodes"]) == 2)
    sim = engine(extra={"master": master.address, "shared_memory": False, "timeout_s": 60})
    sim.run(TOKENS)
    sim.forget()
    assert all(node["blocks"] for node in master.status()["nodes"])
    nodes[1].freeze()
    sim.add(TOKENS, request_id="held up")
    jobs = sim.worker_sides[0]._jobs.running
    sim.step_until(lambda: any(h._seconds_by_slot for j in jobs.values() for h in j.handles))
    nodes[1].thaw()
    sim.drain()
    slow, quick = named(spans_of(master, sim, "held up"), "load")["transfers"]
    assert (slow["node"], quick["node"], slow["path"]) == (nodes[1].name, nodes[0].name, "tcp")
    assert slow["seconds"] > quick["seconds"]


def test_a_lookup_that_got_no_answer_shows_once_the_master_is_back(engine, cluster, spans_of):
    pool = cluster.serve()
    sim = engine(extra={"master": pool.address, "lookup_timeout_s": 0.05})
    pool.freeze()
    sim.add(TOKENS, request_id="unanswered")
    sim.step_until(lambda: sim.reports)
    pool.thaw()
    sim.drain()
    assert named(spans_of(pool, sim, "unanswered"), "lookup")["failed"]


def test_a_running_request_is_explained_and_counted_with_no_call_of_its_own(
    engine, cluster, explain
):
    pool = cluster.serve()
    sim = engine(extra={"master": pool.address})
    sim.run(TOKENS)
    sim.forget()
    request = sim.add(TOKENS, 10, request_id="running")
    sim.step_until(lambda: request.num_output_tokens == 3)
    assert len(sim.side._context.master._progress_reports) == 1
    text = explain(pool, sim, "running")
    assert " ms  prefill" in text and "still running" in text
    assert pool.status()["prompts"]["supplied_tokens"] == 128

    sim.preempt(request)
    sim.drain()
    text = explain(pool, sim, "running")
    assert text.count(" ms  decode") == 2 and "still running" not in text
    assert pool.status()["prompts"]["supplied_tokens"] == 128


def test_the_hit_rate_leaves_out_failed_loads_and_requests_that_read_no_cache(
    engine, cluster, spans_of
):
    pool = cluster.serve()
    sim = engine(extra={"master": pool.address})
    sim.run(TOKENS)
    sim.forget()
    read_no_cache(sim.add(TOKENS))
    sim.drain()
    loads = Gate(sim, puts=False)
    request_id = loads.catch(TOKENS)
    loads.held[0].fail(5)
    loads.open()
    sim.drain()
    assert named(spans_of(pool, sim, request_id), "load")["failed"]
    prompts = pool.status()["prompts"]
    figures = [prompts[name] for name in ("tokens", "supplied_tokens", "reusable_tokens")]
    assert figures == [2 * 129, 80, 128] and prompts["saved_seconds"] > 0


@pytest.fixture
def provider(monkeypatch):
    """Stands for the one that vLLM sets for its process, which cannot be set twice."""
    provider = TracerProvider(shutdown_on_exit=False)
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    monkeypatch.setattr(trace, "get_tracer", lambda *_: trace.NoOpTracer())  # For vLLM's own spans.
    provider.exported = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(provider.exported))
    return provider


@pytest.mark.parametrize("header", [None, "not a header", CLIENTS_HEADER])
def test_spans_are_in_the_trace_that_vllm_will_use(engine, provider, header):
    sim = engine(**TRACED)
    request = sim.add(TOKENS, trace_headers=header and {"traceparent": header})
    sim.drain()
    spans = provider.exported.get_finished_spans
    wait_until(lambda: any(span.name == "kvpool.request" for span in spans()))
    by_name = {span.name.removeprefix("kvpool."): span for span in spans()}
    assert by_name.keys() == {"request", "queue", "lookup", "prefill", "save", "transfer"}
    _, trace_id, parent_id, _ = request.trace_headers["traceparent"].split("-")
    assert {span.context.trace_id for span in spans()} == {int(trace_id, 16)}
    root = by_name["request"]
    assert int(parent_id, 16) == (root.parent if header == CLIENTS_HEADER else root.context).span_id
    assert by_name["transfer"].parent.span_id == by_name["save"].context.span_id
    assert by_name["transfer"].attributes["kvpool.tier"] == "memory"


def test_a_request_that_is_not_sampled_has_no_spans_and_vllm_is_told(engine, provider):
    provider.sampler = sampling.ALWAYS_OFF
    sim = engine(**TRACED)
    request = sim.add(TOKENS)
    sim.drain()
    sim.side._tracing.close()
    assert not int(request.trace_headers["traceparent"][-2:], 16) & trace.TraceFlags.SAMPLED
    assert not provider.exported.get_finished_spans()


def test_a_collector_that_hangs_costs_the_engine_nothing(engine, provider, monkeypatch):
    monkeypatch.setattr(span_exporter, "_MAX_QUEUED_REQUESTS", 2)
    is_back = threading.Event()
    provider.exported.export = lambda spans: is_back.wait()
    sim = engine(**TRACED)
    try:
        for _ in range(6):
            sim.run(TOKENS)
        assert sim.side._tracing._exporter._queue.full() and not sim.side._tracing._spans
        sim.side._tracing.close()
    finally:
        is_back.set()


def test_without_the_flag_or_the_extra_nothing_is_traced(engine, provider, monkeypatch, log):
    sims = [engine()]
    monkeypatch.setitem(sys.modules, span_exporter.__name__, None)
    sims.append(engine(**TRACED))
    for sim in sims:
        assert sim.add(TOKENS).trace_headers is None
        sim.drain()
    assert "extra 'otel'" in log.text and not provider.exported.get_finished_spans()
