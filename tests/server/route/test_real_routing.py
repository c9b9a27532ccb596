"""Tests the router with the official client and two real engines, each with its own node."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.pool import Cluster, wait_until
from support.router import ask, client_of, user_message
from support.vllm.engine import BLOCK, MODEL, story, together, transfer_config
from support.vllm.server import Server

from kvpool_client import Agent

pytest.importorskip("vllm")
pytestmark = [pytest.mark.slow, pytest.mark.alone]

greedy = partial(ask, model=MODEL, temperature=0)
OUTPUT_TOKENS = 64


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """The pool, an engine with room for one request, and an engine with plenty."""
    with contextlib.ExitStack() as stack:
        hosts = [Cluster(tmp_path_factory.mktemp("host")) for _ in range(2)]
        pool, setups = hosts[0].master(), []
        for host, blocks in zip(hosts, (9, 200), strict=True):
            stack.callback(host.close)
            host.node(pool, "512MB")
            flags = f"--max-model-len {8 * BLOCK} --num-gpu-blocks-override {blocks}".split()
            flags += ["--scheduler-cls", "kvpool_client.vllm.RecomputeScheduler"]
            timeouts = {"lookup_timeout_s": 20, "timeout_s": 20}
            config = transfer_config(pool, socket_dir=str(host.socket_dir), **timeouts)
            # As on one GPU, the worker shares the engine core's process, which starts sooner.
            env = {"OMP_NUM_THREADS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            setups.append((config, env, flags))
        yield pool, *stack.enter_context(together(*(Server(*setup) for setup in setups)))


def total(servers, name, *labels):
    return sum(server.metric(f"vllm:{name}_total", *labels) for server in servers)


def test_a_chats_later_turns_go_where_its_prefix_is(deployment, route):
    pool, *engines = deployment
    router, engine_of_chat = route(pool, engines), {}
    assert [model.id for model in router.client.models.list()] == [MODEL]
    chats = {name: [user_message(story(name, 4))] for name in ("north", "south")}
    hits = total(engines, "prefix_cache_hits")
    for turn, name in enumerate(["north", "south", "south", "north", "north", "south"]):
        answer, engine = greedy(router.client, chats[name], max_tokens=4, stream=turn % 2)
        assert engine_of_chat.setdefault(name, engine) == engine
        chats[name] += [{"role": "assistant", "content": answer["text"]}, user_message("Go on.")]
    assert {*engine_of_chat.values()} == {engine.url for engine in engines}
    assert total(engines, "prefix_cache_hits") - hits >= 4 * 2 * BLOCK


def test_a_prompt_that_the_router_never_saw_goes_to_the_host_that_holds_it(deployment, route):
    pool, *engines = deployment
    router = route(pool, engines)
    for number in range(2):
        greedy(router.client, f"Hello {number}", max_tokens=1)
    for number, engine in enumerate([engines[1], engines[1], engines[0], engines[0]]):
        prompt = story(f"direct {number}", 6)
        prompt, salt = (
            [user_message(prompt)] if number % 2 else prompt,
            {"cache_salt": f"salt {number}"},
        )
        with client_of(engine) as direct, Agent(pool.address) as agent:
            greedy(direct, prompt, max_tokens=1, extra=salt | {"request_id": str(number)})
            assert agent.dump_report(f"{'chat' * (number % 2)}cmpl-{number}", 30)["dumped_blocks"]
        assert greedy(router.client, prompt, max_tokens=1, extra=salt)[1] == engine.url


def test_a_starved_decoder_gives_requests_back_and_every_answer_is_unbroken(deployment, route):
    pool, starved, roomy = deployment
    prompts = [story(number, 2) for number in range(3)] + [
        [user_message(f"Count to {n}.")] for n in (8, 9)
    ]
    prompts += [[user_message("Write a poem about 龘 and 🦜.")]]

    def answers(client, salt, stream=True):
        extra = {"ignore_eos": True, "return_token_ids": True, "cache_salt": salt}
        send = partial(greedy, client, max_tokens=OUTPUT_TOKENS, stream=stream, extra=extra)
        with ThreadPoolExecutor(len(prompts)) as threads:
            return [answer for answer, _ in threads.map(send, prompts)]

    def given_back():
        return total([starved], "request_success", "stop")  # No answer here stops by itself.

    with client_of(roomy) as direct:
        expected = answers(direct, "unpressured")
    before, loaded = given_back(), total([roomy], "kvpool_loaded_tokens")
    assert answers(route(pool, [starved, roomy]).client, "two decoders") == expected
    assert given_back() > before
    assert total([roomy], "kvpool_loaded_tokens") >= loaded + 2 * BLOCK

    # The other engine only prefills now, so each request that is given back returns to this one.
    del prompts[:3]
    before, loaded = given_back(), total([starved], "kvpool_loaded_tokens")
    router = route(pool, [starved], prefill=[roomy])
    assert answers(router.client, "one decoder", stream=False) == expected[3:]
    assert given_back() > before
    assert total([starved], "kvpool_loaded_tokens") >= loaded + (3 + 2) * BLOCK


def test_closing_a_stream_stops_the_engine(deployment, route):
    pool, _, engine = deployment
    before = total([engine], "generation_tokens")
    with route(pool, [engine]).client.completions.create(
        model=MODEL, prompt="Once", max_tokens=250, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
        wait_until(lambda: engine.metric("vllm:num_requests_running"))
    wait_until(lambda: not engine.metric("vllm:num_requests_running"), 60)
    assert total([engine], "generation_tokens") < before + 250


def test_a_stream_continues_elsewhere_when_its_engine_is_shut_down(deployment, route):
    """This test must come last, since it stops one of the engines."""
    pool, failing, survivor = deployment
    options = {"max_tokens": 40, "stream": True, "extra": {"ignore_eos": True}}
    # vLLM may kill its core before that has aborted anything, which leaves the stream silent.
    router, chat = (
        route(pool, [failing, survivor], "--engine-timeout", "3"),
        [user_message("Tell a story.")],
    )
    before = total([failing], "generation_tokens")
    with ThreadPoolExecutor(1) as thread:
        sent = thread.submit(greedy, router.client, chat, **options)
        wait_until(lambda: total([failing], "generation_tokens") > before)
        failing.process.terminate()
    with client_of(survivor) as direct:
        assert sent.result() == (greedy(direct, chat, **options)[0], failing.url)
