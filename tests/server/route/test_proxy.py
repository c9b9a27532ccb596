"""Tests a real router and pool, with scripted engines that fail when told to."""

import itertools
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.pool import run_kvpool, wait_until
from support.router import ask, client_of, user_message

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb

pytestmark = pytest.mark.slow

LONG = "a long prompt " * 100


@pytest.fixture
def report(pool):
    """A function that sends the master a dump report, as an engine's connector would."""
    master = MasterClient(Settings(master=pool.address))

    def report(response_id, _=None, **fields):
        state = pb.DumpReport(request_id=response_id, finished=True, hash_bytes=32, **fields)
        master.exchange([], [state])

    yield report
    master.close()


@pytest.fixture
def reference(scripted):
    """A client of an engine that never fails, which gives the expected responses."""
    with client_of(scripted()) as client:
        yield client


def test_an_answer_is_unbroken_wherever_it_is_given_back(pool, scripted, route, report, reference):
    rng, engines = random.Random(0), [scripted(), scripted()]
    router = route(pool, engines)
    for number in range(60):
        for engine in engines:
            engine.gives_back_after, engine.on_answer = rng.randint(1, 12), report
        text = f"prompt {number}"
        prompt = rng.choice([text, list(text.encode()), [user_message(text)]])
        is_chat = isinstance(prompt[0], dict)
        limit = rng.choice(["max_tokens", "max_completion_tokens" if is_chat else "user"])
        options = {limit: "someone" if limit == "user" else rng.randint(1, 80)}
        options |= {"stream": rng.random() < 0.5, "extra": {"return_token_ids": rng.random() < 0.5}}
        assert ask(router.client, prompt, **options)[0] == ask(reference, prompt, **options)[0]
    assert sum(len(engine.requests) for engine in engines) > 200


def test_a_request_that_is_given_back_goes_elsewhere_with_what_is_left_of_its_limits(
    pool, scripted, route, report
):
    first, second = scripted(), scripted()
    first.gives_back_after, first.on_answer = 10, report
    extra = {"min_tokens": 30, "return_token_ids": True}
    answer, _ = ask(route(pool, [first, second]).client, LONG, max_tokens=40, extra=extra)
    (_,), (rest,) = first.requests, second.requests
    done = len(rest["prompt"]) - len(LONG)
    assert done > 0 and rest["prompt"] == [*LONG.encode(), *answer["token_ids"][:done]]
    assert (rest["max_tokens"], rest["min_tokens"]) == (40 - done, 30 - done)


def test_other_requests_and_the_engines_errors_pass_unchanged(pool, scripted, route):
    engine = scripted()
    router, body = route(pool, [engine]), {"prompt": "é 🦜", "seed": 0, "unknown": [1.5, None]}
    assert router.http.post("/v1/completions", json=body, headers={"Authorization": "x"}).is_success
    assert engine.requests[0].pop("headers")["Authorization"] == "x"
    assert engine.requests == [body]
    assert [model.id for model in router.client.models.list()] == ["model"]
    for status in (400, 500):
        engine.status = status
        response = router.http.post("/v1/completions", json=body)
        assert (response.status_code, response.json()["error"]["message"]) == (
            engine.status,
            "scripted",
        )
    assert len(engine.requests) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_cancels_its_request(pool, scripted, route, stream):
    engine = scripted()
    engine.hangs_after = 5
    router = route(pool, [engine])
    body = json.dumps({"prompt": "hello", "stream": stream})
    with socket.create_connection(("127.0.0.1", int(router.url.split(":")[-1]))) as client:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_until(lambda: engine.requests)
        assert not stream or client.recv(1)
    wait_until(lambda: engine.cancelled)
    assert len(engine.requests) == 1 and router.health()["engines"] == {engine.url: True}


def test_dead_engines_are_skipped_until_they_come_back(pool, scripted, route, reference):
    gone, unhealthy, dying, healthy = engines = [scripted() for _ in range(4)]
    router = route(pool, engines)
    gone.close()
    unhealthy.status, dying.dies_after = 503, 0
    for number in range(8):
        options = {"stream": number % 2, "seed": 1}
        assert ask(router.client, "hi", **options) == (
            ask(reference, "hi", **options)[0],
            healthy.url,
        )
    healthy.status, healthy.health = 500, 503
    with pytest.raises(openai.InternalServerError, match="no engine answers"):
        ask(router.client, "hi")
    back = scripted(gone.server_port)
    wait_until(lambda: router.health()["engines"][back.url])
    assert ask(router.client, "hi")[1] == back.url


@pytest.mark.parametrize("prefillers", [0, 2])
def test_a_request_that_kills_engines_does_not_reach_them_all(pool, scripted, route, prefillers):
    engines = [scripted() for _ in range(5)]
    for engine in engines:
        engine.dies_after = 0
    router = route(pool, engines[prefillers:], prefill=engines[:prefillers])
    with pytest.raises(openai.InternalServerError, match="3 engines died"):
        ask(router.client, "poison")
    assert sum(len(engine.requests) for engine in engines) == 3


def test_engines_that_were_dead_already_do_not_count_against_a_request(pool, scripted, route):
    *gone, healthy = engines = [scripted() for _ in range(5)]
    router = route(pool, engines)
    for engine in gone:
        engine.close()
    assert ask(router.client, "hi")[1] == healthy.url


@pytest.mark.parametrize("fault", ["dies_after", "hangs_after"])
def test_a_stream_continues_elsewhere_when_its_engine_fails(
    pool, scripted, route, reference, fault
):
    failing, survivor = scripted(), scripted()
    setattr(failing, fault, 9)
    router = route(pool, [failing, survivor], "--engine-timeout", "0.1")
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(ask, router.client, [user_message("hi")], stream=True, max_tokens=40)
        wait_until(lambda: failing.requests)
        failing.is_frozen = True
    assert answer.result()[0] == ask(reference, [user_message("hi")], stream=True, max_tokens=40)[0]
    assert survivor.requests[0]["max_tokens"] < 40


def test_a_request_that_an_engine_aborts_goes_elsewhere(pool, scripted, route, reference):
    aborting, survivor = scripted(), scripted()
    router = route(pool, [aborting, survivor])
    number = 0
    cases = [(0, None), (0, 1), (9, None)]  # A seed keeps a request from being resumed.
    for (aborts_after, seed), stream, is_chat in itertools.product(cases, [0, 1], [0, 1]):
        aborting.aborts_after = aborts_after
        number += 1
        text = str(number)
        options = {"stream": stream, "seed": seed, "max_tokens": 20}
        prompt = [user_message(text)] if is_chat else text
        assert ask(router.client, prompt, **options)[0] == ask(reference, prompt, **options)[0]
    assert len(aborting.requests) == number


def test_a_prefill_that_is_aborted_goes_elsewhere(pool, scripted, route, report):
    aborting, prefiller, decoder = scripted(), scripted(), scripted()
    aborting.aborts_after, prefiller.on_answer = 0, report
    ask(route(pool, [decoder], prefill=[aborting, prefiller]).client, LONG)
    assert len(aborting.requests) == len(prefiller.requests) == 1


def test_a_stream_that_has_had_only_comments_starts_afresh(pool, scripted, route, reference):
    failing, survivor = scripted(), scripted()
    failing.dies_in_queue = True
    router = route(pool, [failing, survivor])
    assert ask(router.client, "hi", stream=True)[0] == ask(reference, "hi", stream=True)[0]
    assert failing.requests

    failing.status = survivor.status = 503  # As when their queues are full.
    with pytest.raises(openai.InternalServerError, match=r"status is 503.*scripted"):
        ask(router.client, "hi")


def test_a_stream_that_cannot_be_resumed_ends_with_an_error(pool, scripted, route):
    failing, other = scripted(), scripted()
    failing.dies_after = 5
    with pytest.raises(openai.APIError, match="the engine failed"):
        ask(route(pool, [failing, other]).client, "hi", stream=True, seed=1)
    assert not other.requests


def test_without_the_pool_it_routes_by_load_and_hands_nothing_over(cluster, scripted, route):
    pool = cluster.master()
    engines, prefiller = [scripted(), scripted()], scripted()
    router = route(pool, engines, prefill=[prefiller], long_timeouts=False)
    for stop, start in ((pool.freeze, pool.thaw), (pool.kill, pool.start)):
        stop()
        wait_until(lambda: not router.health()["pool"])
        engines[0].gives_back_after = 8
        assert {ask(router.client, LONG, seed=1)[1] for _ in range(2)} == {e.url for e in engines}
        assert all(ask(router.client, LONG)[0]["usage"][1] == 16 for _ in range(2))
        start()
        wait_until(lambda: router.health()["pool"])
    assert not prefiller.requests


def test_a_decoder_starts_once_the_report_says_that_the_blocks_are_there(
    pool, scripted, route, report, reference
):
    dead, prefiller, decoder = scripted(), scripted(), scripted()
    dead.dies_after = 0
    early = []  # The requests that the decoder had before the save ended.

    def finish_save(response_id):
        early.extend(decoder.requests)
        report(response_id)

    def save_slowly(response_id, _):
        report(response_id, pending_blocks=3)
        threading.Timer(0.3, finish_save, [response_id]).start()

    prefiller.on_answer = save_slowly
    router = route(pool, [decoder], prefill=[dead, prefiller])
    options = {"stream": True}
    assert ask(router.client, LONG, **options)[0] == ask(reference, LONG, **options)[0]
    (first,), (second,) = prefiller.requests, decoder.requests
    assert first["max_tokens"] == 1 and "stream" not in first and not early
    assert first["kv_transfer_params"] == {"kvpool": {}}
    assert second["kv_transfer_params"] == {"kvpool": {}, "kvpool_recompute": True}

    # If the blocks of a request that was given back are lost, a prefill engine computes them.
    prefiller.on_answer, decoder.gives_back_after = report, 10
    decoder.on_answer = lambda response_id, _: report(response_id, failed_blocks=1)
    assert ask(router.client, LONG)[0] == ask(reference, LONG)[0]
    assert prefiller.requests[-1]["prompt"] == decoder.requests[-1]["prompt"] != LONG


def test_bad_requests_are_refused_with_the_reason(pool, scripted, route):
    engine = scripted()
    router = route(pool, [engine])
    for content in (b"", b"[1]", b"{", b"\xff\xfe{", b'{"prompt":' + b"[" * 100_000):
        response = router.http.post("/v1/completions", content=content)
        assert response.status_code == 400 and "JSON object" in response.json()["error"]["message"]
    with socket.create_connection(("127.0.0.1", int(router.url.split(":")[-1]))) as client:
        client.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999\r\n\r\n"
        )
        assert b" 413 " in client.recv(100)
    response = router.http.post(
        "/v1/completions", content=b"not gzip", headers={"Content-Encoding": "gzip"}
    )
    assert response.status_code == 400
    assert "/v1/chat/completions" in router.http.post("/v1/unknown").json()["error"]["message"]
    assert not engine.requests
    for depth in range(970, 1000):  # Around Python's own limit.
        content = b'{"prompt": "a", "user": %b}' % (b"[" * depth + b"]" * depth)
        assert router.http.post("/v1/completions", content=content).status_code != 500


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--engine 127.0.0.1:8000", "Write http://HOST:PORT"),
        ("--engine http://127.0.0.1:99999", "Write http://HOST:PORT"),
        ("--engine http://127.0..1:8000", "Write http://HOST:PORT"),
        ("--engine http://127.0.0.1:1 --prefill http://127.0.0.1:1/v1/", "named twice"),
        ("--engine dns+engines:8000", "dns+http://NAME:PORT or file:PATH"),
        ("--engine dns+https://engines:8000", "list their URLs in a file"),
        ("--engine file:/no/such/file", "cannot read the engines in /no/such/file"),
        ("--engine http://127.0.0.1:1 --engine-timeout soon", "--engine-timeout='soon'"),
    ],
)
def test_bad_flags_name_the_fix(flags, message):
    ran = run_kvpool("route", *flags.split())
    assert ran.returncode == 2 and message in ran.stderr
