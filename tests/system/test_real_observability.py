"""Tests the hit rate, `kvpool explain` and the spans against two real `vllm serve` engines."""

import contextlib
import json

import pytest
from support.pool import Cluster, run_kvpool, wait_until
from support.vllm.engine import story, transfer_config
from support.vllm.server import Server

pytest.importorskip("vllm")

from support.otlp import Receiver

pytestmark = [pytest.mark.slow, pytest.mark.alone]

PROTOCOL = "http/protobuf"  # These engines fork, which is not safe after gRPC has started.


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A pool, two engines, and the spans that they have exported."""
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(contextlib.closing(Cluster(tmp_path_factory.mktemp("s"))))
        pool, receiver = cluster.serve("512MB"), Receiver()
        flags = ["--otlp-traces-endpoint", stack.enter_context(receiver.listening())]
        env = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": PROTOCOL, "OTEL_BSP_SCHEDULE_DELAY": "100"}
        engines = [stack.push(Server(transfer_config(pool), env, flags)) for _ in "ab"]
        for engine in engines:
            engine.wait_until_up()
        yield pool, engines, receiver.spans


def test_the_hit_rate_is_the_engines_own_under_vllms_benchmark(served):
    pool, engines, _ = served
    flags = "--dataset-name prefix_repetition --num-prompts 9 --max-concurrency 3 --seed 1"
    for name, value in {"prefix-len": 128, "suffix-len": 40, "num-prefixes": 3}.items():
        flags += f" --prefix-repetition-{name} {value}"
    for engine in engines:
        engine.bench(*flags.split(), "--prefix-repetition-output-len", "3")

    def counted(name, *labels):
        return sum(engine.metric(name, *labels) for engine in engines)

    tokens = counted("vllm:prompt_tokens_total")
    supplied = counted("vllm:prompt_tokens_by_source_total", "external_kv_transfer")
    held = counted("vllm:prompt_tokens_by_source_total", "local_cache_hit")
    assert tokens > 2 * 9 * 160 and supplied > 3 * 128 and held

    engines[0].complete(story("scored", 8), max_tokens=1, prompt_logprobs=1)
    wait_until(lambda: pool.status()["models"][0]["lookup_tokens"] > tokens - held)
    prompts = pool.status()["prompts"]
    assert (prompts["tokens"], prompts["held_tokens"]) == (tokens, held)
    assert prompts["supplied_tokens"] == supplied and prompts["saved_seconds"] > 0
    text = run_kvpool("status", "--master", pool.address).stdout
    assert text.startswith(f"Hit rate   {supplied / tokens:.1%} of prompt tokens")


@pytest.mark.parametrize("trace_id", [None, "5a" * 16], ids=["new trace", "client's trace"])
def test_one_trace_has_vllms_span_and_kvpools(served, trace_id):
    pool, (a, b), spans = served
    sent_id, prompt = f"traced-{trace_id}", story(trace_id, 12)
    a.complete(prompt, max_tokens=1)
    wait_until(lambda: not a.metric("vllm:kvpool_pending_blocks"))
    headers = {"X-Request-Id": sent_id}
    if trace_id:
        headers["traceparent"] = f"00-{trace_id}-{'7b' * 8}-01"
    b.post("completions", {"prompt": prompt + story(0, 4), "max_tokens": 3}, headers)

    def span_with(key, value):
        return wait_until(lambda: [s for s in spans if s.attributes.get(key) == value])[0]

    theirs = span_with("gen_ai.request.id", f"cmpl-{sent_id}-0")
    ours = span_with("kvpool.request_id", f"cmpl-{sent_id}")
    assert theirs.name == "llm_request" and theirs.trace_id == ours.trace_id
    if trace_id:
        assert (ours.trace_id, ours.parent_id, theirs.parent_id) == (trace_id, *["7b" * 8] * 2)
    else:
        assert (ours.parent_id, theirs.parent_id) == ("", ours.id)
    names = [s.name for s in spans if s.trace_id == ours.trace_id and s not in (ours, theirs)]

    def final_timeline():
        explained = run_kvpool("explain", sent_id, "--json", "--master", pool.address).stdout
        return [each for each in json.loads(explained)["timelines"] if each["finished"]]

    [timeline] = wait_until(final_timeline)
    explained = [span["name"] for span in timeline["spans"]]
    explained += ["transfer" for span in timeline["spans"] for _ in span["transfers"]]
    assert sorted(names) == sorted(f"kvpool.{name}" for name in explained)
    assert {*explained} == {"queue", "lookup", "load", "transfer", "prefill", "decode", "save"}


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_explain_takes_the_id_that_a_client_saw_or_sent(served, route):
    pool, (a, _), _ = served
    messages, sent_id = [{"role": "user", "content": "Hello"}], f"sent to {route}"
    body = {"messages": messages, "max_tokens": 2}
    if route == "responses":  # It ignores the header.
        body = {"input": messages, "max_output_tokens": 2, "request_id": f"resp_{sent_id}"}
        sent_id = body["request_id"]
    seen_id = a.post(route, body, {"X-Request-Id": sent_id})["id"]
    for id_ in (seen_id, sent_id):
        command = ("explain", id_, "--master", pool.address)
        wait_until(lambda command=command: " ms  prefill" in run_kvpool(*command).stdout)
