"""Tests that large, slow and odd bodies arrive whole or are refused, and hurt no other client."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import signal
import socket
from pathlib import Path

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from support.pool import wait_until
from support.router import ask

from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.bodies.body import RequestBody
from kvpool_server.route.bodies.outline import outline_of
from kvpool_server.route.bodies.parser import BodyParser
from kvpool_server.route.bodies.uploads import BodyLimits, UploadBudget, UploadRules
from kvpool_server.route.errors import RequestFailed

MIB = 1 << 20
API = GenerationApi.COMPLETIONS


def children_of(pid):
    return [child.pid for child in psutil.Process(pid).children()]


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


@pytest.mark.parametrize(
    "data",
    [
        b"{}",
        b'\xef\xbb\xbf {\r\n\t"a" : [1, {"n": "}"}] ,\r\n"n":2 }\n',
        '{"é🦜\\"": "龘,\\\\", "n": 1, "\\u006e": 2, "t": -Infinity, "s": "\\ud800"}'.encode(),
        b'{"a": "%b", "n": 1, "b": "%b"}' % (b"x" * 600_000, b"y" * 300_000),
    ],
    ids=["empty", "spaced", "escaped", "long"],
)
def test_an_edit_changes_only_the_fields_that_it_names(data):
    async def send(outgoing):
        sent = b"".join([chunk async for chunk in outgoing.chunks()])
        assert len(sent) == outgoing.size_bytes
        return json.loads(sent.decode())

    body, original = RequestBody(API, data, outline_of(data, API)), json.loads(data)
    assert body.get("n") == original.get("n")
    assert asyncio.run(send(body.edited({}))) == original
    expected = {name: value for name, value in original.items() if name != "t"} | {"n": "é"}
    assert asyncio.run(send(body.edited({"n": "é"}, without=["t"]))) == expected


@contextlib.asynccontextmanager
async def receiving(**rules):
    """Yields a budget, a client of a server that uses it, and a function that starts an upload."""
    budget, connections = UploadBudget(UploadRules(**rules)), []

    async def handle(request):
        with budget.upload() as upload:
            try:
                await upload.receive(request)
            except RequestFailed as error:
                return web.Response(status=error.status)
            await asyncio.sleep(float(request.query.get("hold", 0)))
            return web.Response(text=str(len(upload.data)))

    async def begin(declared, sent, target="/"):
        reader, writer = await asyncio.open_connection(client.host, client.port)
        connections.append(writer)
        expected = budget.total_bytes + sent
        writer.write(f"POST {target} HTTP/1.1\r\nHost: x\r\nContent-Length: {declared}".encode())
        writer.write(b"\r\n\r\n" + bytes(sent))
        while budget.total_bytes < expected:
            await asyncio.sleep(0.001)
        return reader

    app = web.Application()
    app.router.add_post("/", handle)
    async with TestClient(TestServer(app)) as client:
        yield budget, client, begin
        for writer in connections:
            writer.close()


async def post(client, size):
    async def chunks():
        for _ in range(size // MIB):
            yield bytes(MIB)

    async with client.post("/", data=chunks()) as reply:
        return int(await reply.text()) if reply.ok else reply.status


def test_uploads_that_do_not_fit_together_take_turns():
    async def main():
        limits = BodyLimits(2 * MIB, 64 * MIB)
        patience = {"contended_silence_s": 60, "contended_total_s": 60}
        async with receiving(large=limits, small=limits, **patience) as (budget, client, _):
            assert await asyncio.gather(*(post(client, 6 * MIB) for _ in range(5))) == [6 * MIB] * 5
            assert await post(client, 65 * MIB) == 413
            assert budget.total_bytes == 0

    asyncio.run(main())


@pytest.mark.slow
def test_a_stalled_upload_gives_way_to_one_that_waits_and_ends_even_if_none_does():
    async def main():
        rules = {"large": BodyLimits(MIB, 64 * MIB), "max_silence_s": 600}
        async with receiving(**rules) as (_, client, begin):
            stalled = await begin(8 * MIB, 6 * MIB)
            assert await post(client, 6 * MIB) == 6 * MIB
            assert b" 408 " in await stalled.readline()
        async with receiving(max_silence_s=0.1) as (budget, _, begin):
            assert b" 408 " in await (await begin(100, 10)).readline()
            assert budget.total_bytes == 0

    asyncio.run(main())


def test_large_bodies_that_fill_their_share_leave_room_for_small_ones():
    async def main():
        rules = {"large": BodyLimits(64 * MIB, 6 * MIB), "max_wait_s": 0.01}
        async with receiving(**rules) as (_, client, begin):
            await begin(6 * MIB, 6 * MIB, "/?hold=600")
            assert await post(client, 6 * MIB) == 503
            assert await post(client, 2 * MIB) == 2 * MIB

    asyncio.run(main())


@pytest.mark.slow
def test_a_parser_gives_the_next_body_its_own_outline_after_a_cancellation_or_a_crash():
    first, second = (bytearray(b'{"prompt": "%b"}' % (x * MIB)) for x in (b"a", b"b"))

    async def main():
        parser, others = BodyParser(large_bytes=4 * MIB), children_of(os.getpid())
        cancelled = asyncio.create_task(parser.outline(first, API))
        await asyncio.sleep(0.01)
        cancelled.cancel()
        first.clear()
        assert await parser.outline(second, API) == outline_of(second, API)
        (child,) = {*children_of(os.getpid())} - {*others}
        os.kill(child, signal.SIGKILL)
        await parser.outline(second, API)  # This one may be routed by load.
        assert await parser.outline(second, API) == outline_of(second, API)
        await parser.close()

    asyncio.run(main())


@pytest.mark.slow
def test_a_large_body_is_routed_by_its_prefix_and_arrives_whole(pool, scripted, route):
    engines = [scripted(), scripted()]
    router = route(pool, engines)
    bodies = {name: {"input": f"{name} é🦜" * 500_000} for name in "ab"}
    chosen = [router.http.post("/v1/responses", json=bodies[name]) for name in "abba"]
    urls = [reply.headers["x-kvpool-engine"] for reply in chosen]
    assert urls == [engines[number].url for number in (0, 1, 1, 0)]
    assert json.loads(engines[0].posts[-1][2]) == bodies["a"]
    follow_up = bodies["a"] | {"previous_response_id": chosen[1].json()["id"]}
    assert router.http.post("/v1/responses", json=follow_up).headers["x-kvpool-engine"] == urls[1]
    broken = router.http.post("/v1/responses", content=json.dumps(follow_up)[:-1])
    assert broken.status_code == 400 and "JSON object" in broken.text


@pytest.mark.slow
def test_other_clients_go_on_while_a_large_body_is_parsed(pool, scripted, route):
    engine = scripted()
    engine.max_body_bytes = MIB
    router = route(pool, [engine])
    idle = peak_mib(router.process.pid)
    for item in (b"1,", b"[],"):
        body = b'{"prompt": [%b1]}' % (item * (60 * MIB // len(item)))
        assert "too long" in router.http.post("/v1/completions", content=body).text
    (parser,) = children_of(router.process.pid)
    assert peak_mib(router.process.pid) < idle + 200 and peak_mib(parser) < 300

    os.kill(parser, signal.SIGSTOP)
    try:
        with socket.create_connection(router.address) as waiting:
            head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
            waiting.sendall(head % len(body) + body)
            wait_until(lambda: router.metrics()["kvpool_router_body_bytes",] == len(body))
            assert ask(router.client, "hi", stream=True)[0]["text"]
            assert router.http.post("/v1/responses", json={"input": "a" * 200_000}).is_success
        wait_until(lambda: not router.metrics()["kvpool_router_body_bytes",])
    finally:
        os.kill(parser, signal.SIGCONT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"stream": True}),  # The router keeps this one to resume it.
        ("/v1/completions", {"stop": ["z"]}),
        ("/inference/v1/generate", {}),
    ],
    ids=["stream", "no answer yet", "passed through"],
)
def test_long_requests_that_fill_the_memory_lose_their_retry_and_hold_up_no_other(
    pool, scripted, route, path, fields
):
    engine, standby = scripted(), scripted()
    engine.hangs_after, standby.health = 4, 500  # So the second gets only retries.
    router = route(pool, [engine, standby], body_bytes=4 * MIB)
    wait_until(lambda: router.health()["engines"][engine.url])
    with contextlib.ExitStack() as stack:

        def begin(size):
            """Returns the connection, once the engine has the request."""
            body, seen = {"prompt": "hi", "user": "x" * size, "max_tokens": 9}, len(engine.hung)
            connection = http.client.HTTPConnection(*router.address, timeout=60)
            stack.callback(connection.close)
            connection.request("POST", path, json.dumps(body | fields))
            wait_until(lambda: len(engine.hung) > seen)
            return connection

        small, large = begin(100_000), [begin(MIB) for _ in range(8)]
        other = {"prompt": "hi", "user": "y" * MIB, "max_tokens": 2}
        assert router.http.post("/v1/completions", json=other).json()["choices"]
        assert 2 * MIB < router.metrics()["kvpool_router_body_bytes",] < 5 * MIB

        # When the engine fails, those that still have their bodies go on elsewhere.
        engine.disconnect_hung()
        replies = [each.getresponse().read() for each in (small, large[0], large[-1])]
        assert [b"no memory left" in reply for reply in replies] == [False, True, False]
        assert all(b'"finish_reason":"length"' in r.replace(b" ", b"") for r in replies[::2])


@pytest.mark.slow
def test_prompts_that_engines_refuse_do_not_push_out_other_clients_prefixes(pool, scripted, route):
    engines = [scripted(), scripted()]
    router = route(pool, engines)
    for engine in engines:
        engine.max_body_bytes = MIB
    first = ask(router.client, "mine " * 200)[1]
    for name in "abcdefgh":
        assert router.http.post("/v1/completions", json={"prompt": name * 5 * MIB}).is_client_error
    assert ask(router.client, "mine " * 200)[1] == first == engines[0].url


@pytest.mark.slow
def test_a_request_whose_connection_an_engine_drops_does_not_mark_it_down(pool, scripted, route):
    engine = scripted()
    router = route(pool, [engine])
    engine.raw_reply = b""
    for _ in range(3):
        assert router.http.post("/v1/completions", json={"prompt": "hi"}).status_code == 503
        assert router.health()["engines"] == {engine.url: True}
