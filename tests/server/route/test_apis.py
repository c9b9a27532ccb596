"""Tests the Responses and Messages APIs, the other routes, malformed answers and the metrics."""

import http.client
import itertools
import json
from types import SimpleNamespace

import anthropic
import openai
import pytest
from support.pool import free_port, wait_until
from support.router import anthropic_client_of, ask, user_message

pytestmark = pytest.mark.slow

APIS = ("responses", "messages")


def converse(router, api, text, stream):
    """Returns the text of an answer, as that API's official client gives it."""
    if api == "responses":
        answer = router.client.responses.create(model="model", input=text, stream=stream)
        return "".join(getattr(e, "delta", "") for e in answer) if stream else answer.output_text
    options = {"model": "model", "max_tokens": 9, "messages": [user_message(text)]}
    with anthropic_client_of(router) as client:
        if not stream:
            return client.messages.create(**options).content[0].text
        with client.messages.stream(**options) as events:
            return events.get_final_text()


def reply_of(body, content_type="application/json", status=200, length=None):
    head = f"HTTP/1.1 {status} X\r\nContent-Type: {content_type}\r\nConnection: close\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body


def test_a_request_that_fails_before_its_first_token_goes_elsewhere(pool, scripted, route):
    failing, survivor = scripted(), scripted()
    router = route(pool, [failing, survivor])
    cases = [(0, None, False), (0, None, True), (None, 1, True)]
    for number, (api, case) in enumerate(itertools.product(APIS, cases)):
        failing.aborts_after, failing.dies_after, stream = case
        assert converse(router, api, str(number), stream) == "Hello there"
    assert len(failing.requests) == len(survivor.requests) == 6


def test_errors_reach_each_client_in_its_own_format(pool, scripted, route):
    engine = scripted()
    router = route(pool, [engine])
    engine.dies_after = 2
    with pytest.raises(openai.APIError, match="the engine failed"):
        converse(router, "responses", "hi", stream=True)
    with pytest.raises(anthropic.APIStatusError, match="the engine failed"):
        converse(router, "messages", "hi", stream=True)
    error = router.http.post("/v1/messages", content=b"[]").json()
    assert (error["type"], error["error"]["type"]) == ("error", "invalid_request_error")


def test_a_streams_first_event_arrives_even_if_no_token_follows(pool, scripted, route):
    engine = scripted()
    engine.hangs_after = 1
    with route(pool, [engine]).client.responses.create(input="hi", stream=True) as events:
        assert next(events).type == "response.created"


def test_a_follow_up_goes_to_the_engine_that_has_the_response(pool, scripted, route):
    engines, prefiller = [scripted() for _ in range(3)], scripted()
    router = route(pool, engines)
    streamed = next(router.client.responses.create(input="one", stream=True)).response.id
    whole = router.client.responses.create(input="two").id
    for asked in (router, route(pool, engines, prefill=[prefiller])):
        for id_ in (whole, whole, streamed):
            (owner,) = (engine for engine in engines if id_ in engine.stored)
            body = {"input": "more", "previous_response_id": id_}
            for reply in (
                asked.http.post("/v1/responses", json=body),
                asked.http.get(f"/v1/responses/{id_}"),
                asked.http.post(f"/v1/responses/{id_}/cancel"),
            ):
                assert (reply.status_code, reply.headers["x-kvpool-engine"]) == (200, owner.url)
    assert not prefiller.requests
    for id_ in ("resp_unknown", "../../health", "\ud800", "x" * 100_000, 7):
        body = json.dumps({"input": "more", "previous_response_id": id_})
        assert router.http.post("/v1/responses", content=body).status_code == 404

    owner.is_asleep = True
    wait_until(lambda: router.health()["sleeping"])
    with pytest.raises(openai.InternalServerError, match=f"only {owner.url} has .* is asleep"):
        router.client.responses.create(input="more", previous_response_id=streamed)
    assert router.client.responses.retrieve(streamed).id == streamed


def test_inference_routes_pass_unchanged_and_no_other_route_passes(pool, scripted, route):
    broken, engine = scripted(), scripted()
    broken.raw_reply = reply_of(b"{}", status=503)
    router = route(pool, [broken, engine])
    long = json.dumps({"data": [0.5] * 500_000}).encode()
    for path, content_type, answer_type, answer in (
        ("/tokenize?x=a%20b", "application/json", "application/json", b'{"count": 1}'),
        ("/v1/embeddings", "application/json", "application/json", long),
        ("/v1/completions/render", "application/json", "application/json", b"[{}]"),
        ("/pooling", "application/json", "application/octet-stream", b"\0\xff"),
        ("/v1/audio/transcriptions", "multipart/form-data; boundary=x", "text/plain", b"Hello"),
        ("/inference/v1/generate", "application/json", "text/event-stream", b"data: 1\n\n"),
    ):
        engine.raw_reply = reply_of(answer, answer_type)
        reply = router.http.post(path, content=b"\xff any", headers={"content-type": content_type})
        assert (reply.content, reply.headers["content-type"]) == (answer, answer_type)
        target, headers, data = engine.posts.pop()
        assert (target, headers["content-type"], data) == (path, content_type, b"\xff any")
    assert router.http.head("/v1/models").is_success and router.http.get("/version").is_success
    for path in (
        *("/sleep", "/collective_rpc", "/reset_prefix_cache", "/v1/load_lora_adapter"),
        *("/invocations", "/tokenize/../sleep", "/v1/responses/..%2F..%2Fsleep/cancel"),
        "/v1/responses/%2E%2E/cancel",
    ):
        client = http.client.HTTPConnection(*router.address)  # It does not tidy the path.
        client.request("POST", path)
        assert client.getresponse().status == 404
        client.close()
    assert not engine.posts


def test_a_malformed_answer_is_a_502_and_the_engine_stays_up(pool, scripted, route):
    engine = scripted()
    router = route(pool, [engine])
    anywhere = [reply_of(body) for body in (b"", b"<html>", b"[]", b'{"id": ', b"[" * 100_000)]
    anywhere += [b"not HTTP\r\n\r\n", reply_of(b"{}", length=99), reply_of(b"", status=302)]
    wrong = [b"{}", b'{"choices": 5}', b'{"choices": [null]}', b'{"choices": [{"message": 1}]}']
    wrong += [b'{"choices": [{"token_ids": "x"}]}', b'{"choices": [], "usage": 1}']
    events = [b"", b"<html>\n\n", b"data: {\n\n", b"data: 5\n\n"]
    generated = [*map(reply_of, wrong), *(reply_of(e, "text/event-stream") for e in events)]
    cases = [("/v1/embeddings", reply) for reply in anywhere]
    paths = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
    cases += itertools.product(paths, anywhere + generated)
    for (path, engine.raw_reply), seed in itertools.product(cases, [None, 1]):
        reply = router.http.post(path, json={"prompt": "hi", "seed": seed})
        assert reply.status_code == 502, (path, engine.raw_reply)
        assert "malformed" in reply.json()["error"]["message"]
    assert router.health()["engines"] == {engine.url: True}


def test_a_stream_may_use_any_form_that_server_sent_events_allow(pool, scripted, route):
    engine = scripted()
    chunk = b'{"id": "1", "choices": [{"text": "a",\r\ndata: "finish_reason": "stop"}]}'
    events = b"retry: 5\r\n\r\nid: 1\r\ndata:" + chunk + b"\r\n\r\ndata:[DONE]\r\n\r\n"
    engine.raw_reply = reply_of(events, "text/event-stream")
    create = route(pool, [engine]).client.completions.create
    for seed in (None, 1):
        (event,) = create(model="model", prompt="hi", stream=True, seed=seed)
        assert event.choices[0].text == "a"


def test_the_metrics_count_requests_by_route_and_by_engine(pool, scripted, route):
    failing, engine = scripted(), scripted()
    failing.status = 503
    router = route(pool, [failing, engine])
    ask(router.client, "hi", stream=True)
    converse(router, "messages", "hello", stream=False)
    router.http.get("/made/up")
    router.http.get("/v1/responses/made-up")
    expected = {
        ("requests_total", "/v1/completions", "200"): 1,
        ("requests_total", "/v1/messages", "200"): 1,
        ("requests_total", "other", "404"): 1,
        ("requests_total", "/v1/responses/{id}", "404"): 1,
        ("first_byte_seconds_count", "/v1/messages"): 1,
        ("engine_requests_total", engine.url, "decode"): 2,
        ("engine_failures_total", failing.url, "decode"): 2,
        ("engine_in_flight", engine.url, "decode"): 0,
        ("engine_up", engine.url, "decode"): 1,
        ("pool_up",): 1,
        ("body_bytes",): 0,
    }
    named = {(f"kvpool_router_{name}", *labels): x for (name, *labels), x in expected.items()}
    wait_until(lambda: named.items() <= router.metrics().items())
    assert "made" not in router.http.get("/metrics").text


def test_a_long_answer_is_passed_on_as_it_arrives(pool, scripted, route):
    engine = scripted()
    answer = json.dumps({"id": "a", "output": ["x" * (9 << 20)]}).encode()
    engine.raw_reply = reply_of(answer)
    reply = route(pool, [engine]).http.post("/v1/responses", json={"input": "hi"})
    assert reply.content == answer and "content-length" not in reply.headers


def test_a_response_is_not_called_unknown_while_an_engine_is_down(pool, scripted, route):
    engine, gone = scripted(), SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")
    router = route(pool, [engine, gone])
    wait_until(lambda: not router.health()["engines"][gone.url])
    assert router.http.get("/v1/responses/resp_a").status_code == 503
