"""Tests engines that come, go and sleep while the router runs."""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.pool import wait_until
from support.router import ask

from kvpool_client import ConfigError
from kvpool_server.route.engines import discovery

LIST = "# Engines\r\nhttp://a:1/v1/  # The first\r\n\r\n  http://[::1]:2"


def follow(source, *steps):
    """Follows a source. Each step is a change to make, and a condition to wait for."""

    async def main():
        following = asyncio.create_task(source.follow(lambda: None))
        for change, condition in steps:
            change()
            while not condition():
                assert not following.done()
                await asyncio.sleep(0.001)

    asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "engines").write_bytes(LIST.encode(encoding))
    for value in (f"file:{path}", f"file://{path}"):
        assert discovery.read_source("--engine", value).urls == ["http://a:1", "http://[::1]:2"]


@pytest.mark.parametrize(
    "line", [b"a:1", b"http://a:", b"http://a:1 http://b:1", b"http://a,b", b"\0\0", b"http://\xff"]
)
def test_a_bad_line_is_named(tmp_path, line):
    (path := tmp_path / "engines").write_bytes(b"http://a:1\n" + line)
    with pytest.raises(ConfigError, match=r"line 2 of .*Write http://HOST:PORT"):
        discovery.read_source("--engine", f"file:{path}")


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(path := tmp_path / "engines")
    with pytest.raises(ConfigError, match="not a regular file"):
        discovery.read_source("--engine", f"file:{path}")


def test_a_file_that_is_broken_empty_or_gone_keeps_its_engines(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(discovery, "_FILE_INTERVAL_S", 0.001)
    (path := tmp_path / "engines").write_text("http://a:1")
    source = discovery.read_source("--engine", f"file:{path}")

    def stays(warning):
        return lambda: warning in caplog.text and source.urls == ["http://a:1"]

    follow(
        source,
        (lambda: path.write_text("http://b:1\nhtt"), stays("line 2")),
        (lambda: path.write_text(""), stays("is empty")),
        (path.unlink, stays("cannot read")),
        (lambda: path.write_text("# None"), lambda: source.urls == []),
    )


def test_a_name_has_an_engine_at_each_address_and_keeps_them_while_dns_fails(monkeypatch, caplog):
    monkeypatch.setattr(discovery, "_DNS_INTERVAL_S", 0.001)
    source = discovery.read_source("--engine", "dns+http://engines:8000/v1")

    def answer(*hosts, error=None):
        def resolve(*_):
            if error:
                raise socket.gaierror(error, "scripted")
            return [(socket.AF_INET6 if ":" in h else socket.AF_INET, 0, 0, "", [h]) for h in hosts]

        return lambda: monkeypatch.setattr(socket, "getaddrinfo", resolve)

    def has(*hosts):
        return lambda: source.urls == [f"http://{host}:8000" for host in hosts]

    follow(
        source,
        (answer("127.0.0.2", "::1", "127.0.0.1"), has("127.0.0.1", "127.0.0.2")),
        (answer("::1"), has("[::1]")),
        (answer(error=socket.EAI_AGAIN), lambda: "engines stay" in caplog.text and has("[::1]")()),
        (answer(error=socket.EAI_NONAME), has()),
    )


@pytest.mark.slow
def test_engines_join_and_leave_and_one_that_leaves_ends_its_requests(
    pool, scripted, route, tmp_path
):
    old, new, prefiller = scripted(), scripted(), scripted()
    (path := tmp_path / "engines").write_text("")
    by_name = f"--prefill=dns+http://localhost:{prefiller.server_port}"
    router = route(pool, [], f"--engine=file:{path}", by_name)
    prefiller.status = 400
    assert router.http.get("/health").status_code == 503 and router.http.get("/healthz").is_success

    def list_only(engine):
        path.write_text(engine.url)
        wait_until(lambda: router.health()["engines"] == {engine.url: True, prefiller.url: True})

    list_only(old)
    old.on_answer = lambda *_: list_only(new)
    assert ask(router.client, "hi", stream=True, seed=1)[1] == old.url
    assert ask(router.client, "hi")[1] == new.url
    assert not any(old.url in key for key in router.metrics())
    old.on_answer = lambda *_: None
    list_only(old)
    assert ask(router.client, "hi")[1] == old.url


@pytest.mark.slow
def test_a_sleeping_engine_gets_no_requests_until_it_wakes(pool, scripted, route):
    sleeper, awake, prefiller = scripted(), scripted(), scripted()
    sleeper.is_asleep = prefiller.is_asleep = True
    router = route(pool, [sleeper, awake], prefill=[prefiller])
    assert {ask(router.client, str(number))[1] for number in range(4)} == {awake.url}
    assert router.http.post("/tokenize", json={"prompt": "hi"}).is_success
    assert not sleeper.posts and not prefiller.posts

    awake.is_asleep = True  # The router does not know yet, so it must take the request back.
    with pytest.raises(openai.InternalServerError, match="every engine is asleep"):
        ask(router.client, "hi")
    assert router.http.get("/health").status_code == 503
    sleeper.is_asleep = False
    wait_until(lambda: router.health()["sleeping"] == [awake.url, prefiller.url])
    assert ask(router.client, "hi")[1] == sleeper.url


@pytest.mark.slow
def test_a_stream_that_is_held_by_a_sleep_continues_elsewhere(pool, scripted, route):
    sleeper, awake = scripted(), scripted()
    sleeper.hangs_after = 9
    router = route(pool, [sleeper, awake], "--engine-timeout", "0.1")
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(ask, router.client, "hi", stream=True, max_tokens=40)
        wait_until(lambda: sleeper.requests)
        sleeper.is_asleep = True
    assert answer.result()[0]["usage"][1] == 40 and awake.requests
