"""Tests the router with the official clients and two real engines, each with its own node."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.pool import Cluster, wait_until
from support.router import anthropic_client_of, ask, client_of, user_message
from support.vllm.engine import BLOCK, MODEL, story, together, transfer_config
from support.vllm.server import Server

from kvpool_client import Agent

pytest.importorskip("vllm")
pytestmark = [pytest.mark.slow, pytest.mark.alone]

greedy = partial(ask, model=MODEL, temperature=0)
OUTPUT_TOKENS = 64
TURNS = ["north", "south", "south", "north", "north", "south"]  # Not the order of round-robin.
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}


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
            flags += [
                "--enable-auto-tool-choice",
                "--tool-call-parser=hermes",
                "--enable-scale-out",
            ]
            timeouts = {"lookup_timeout_s": 20, "timeout_s": 20}
            config = transfer_config(pool, socket_dir=str(host.socket_dir), **timeouts)
            # As on one GPU, the worker shares the engine core's process, which starts sooner.
            env = {"OMP_NUM_THREADS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            env |= {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_SERVER_DEV_MODE": "1"}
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
    for turn, name in enumerate(TURNS):
        answer, engine = greedy(router.client, chats[name], max_tokens=4, stream=turn % 2)
        assert engine_of_chat.setdefault(name, engine) == engine
        chats[name] += [{"role": "assistant", "content": answer["text"]}, user_message("Go on.")]
    assert {*engine_of_chat.values()} == {engine.url for engine in engines}
    assert total(engines, "prefix_cache_hits") - hits >= 4 * 2 * BLOCK


def stream_message(client, messages, **options):
    """Returns the Messages API's whole answer, and the engine that gave it."""
    options = {"max_tokens": 4, "extra_body": {"temperature": 0}} | options
    with client.messages.stream(model=MODEL, messages=messages, **options) as stream:
        return stream.get_final_message(), stream.response.headers["x-kvpool-engine"]


def stream_response(client, items, **options):
    """Returns the Responses API's whole answer, and the engine that gave it."""
    options = {"max_output_tokens": 4, "temperature": 0, "stream": True} | options
    with client.responses.create(model=MODEL, input=items, **options) as stream:
        first, *_, last = stream
        assert first.response.id == last.response.id
        return last.response, stream.response.headers["x-kvpool-engine"]


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_an_agents_later_turns_go_where_its_prefix_is(deployment, route, api):
    pool, *engines = deployment
    router, engine_of_chat = route(pool, engines), {}
    chats = {name: [user_message(story(f"{api} {name}", 3))] for name in TURNS}
    hits = total(engines, "prefix_cache_hits")
    with anthropic_client_of(router) as client:
        for name in TURNS:
            if api == "messages":
                answer, engine = stream_message(
                    client, chats[name], system=f"You are in the {name}."
                )
                text = answer.content[0].text
            else:
                answer, engine = stream_response(router.client, chats[name], store=False)
                text = answer.output_text
            assert text and engine_of_chat.setdefault(name, engine) == engine
            chats[name] += [{"role": "assistant", "content": text}, user_message("Go on.")]
    assert {*engine_of_chat.values()} == {engine.url for engine in engines}
    assert total(engines, "prefix_cache_hits") - hits >= 4 * 2 * BLOCK


def test_a_tools_result_goes_to_the_engine_that_called_the_tool(deployment, route):
    pool, *engines = deployment
    router, chat = route(pool, engines), [user_message("What is the weather in Oslo?")]
    with anthropic_client_of(router) as client:
        tools = {"tools": [{"name": "weather", "input_schema": SCHEMA, "strict": True}]}
        forced = {"tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 40}
        answer, engine = stream_message(client, chat, **tools, **forced)
        call = answer.content[-1]
        assert (call.name, call.input) == ("weather", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
        chat += [{"role": "assistant", "content": answer.content}, user_message([result])]
        assert stream_message(client, chat, **tools)[1] == engine

    function = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}
    tools = {"tools": [function]}
    forced = {"tool_choice": {"type": "function", "name": "weather"}, "max_output_tokens": 40}
    items = [user_message("And what is the weather in Oslo now?")]
    answer, engine = stream_response(router.client, items, **tools, **forced)
    call = answer.output[-1]
    assert call.name == "weather" and "Oslo" in call.arguments
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}]
    assert stream_response(router.client, items, **tools)[1] == engine


def test_any_router_finds_a_stored_response(deployment, route):
    pool, *engines = deployment
    router, other = route(pool, engines), route(pool, engines[::-1])
    first, engine = stream_response(router.client, "My name is Ada.")
    for client in (router.client, other.client):
        answer, chosen = stream_response(client, "Who am I?", previous_response_id=first.id)
        assert chosen == engine and answer.usage.input_tokens > first.usage.total_tokens
    assert router.client.responses.retrieve(answer.id).output_text == answer.output_text
    assert router.http.get("/v1/responses/resp_unknown").status_code == 404


def test_an_agents_prompt_is_handed_over_and_is_found_on_its_host(deployment, route):
    pool, decoder, prefiller = deployment
    router = route(pool, [decoder], prefill=[prefiller])
    scoring, loaded = route(pool, [decoder, prefiller]), total([decoder], "kvpool_loaded_tokens")
    for number in range(2):  # It learns the engines' hosts from these.
        stream_response(scoring.client, f"Hello {number}")
    chats = [[user_message(story(f"handed over {number}", 3))] for number in range(2)]
    with anthropic_client_of(router) as client, anthropic_client_of(scoring) as scoring_client:
        stream_message(client, chats[0])
        stream_response(router.client, chats[1])
        wait_until(lambda: total([decoder], "kvpool_loaded_tokens") >= loaded + 2 * 2 * BLOCK)
        assert stream_message(scoring_client, chats[0])[1] == prefiller.url
        assert stream_response(scoring.client, chats[1])[1] == prefiller.url


def test_a_sleeping_engine_gets_no_requests_and_no_client_can_wake_it(deployment, route):
    pool, awake, sleeper = deployment
    router = route(pool, [sleeper, awake])
    router.http.post(f"{sleeper.url}/sleep?level=0").raise_for_status()
    try:
        # The first is sent before the router can know.
        assert {greedy(router.client, f"Hi {n}", max_tokens=1)[1] for n in range(3)} == {awake.url}
        assert router.http.post("/wake_up").status_code == 404
        tokens = router.http.post("/tokenize", json={"prompt": "Hi"})
        assert tokens.json()["count"] == 1 and tokens.headers["x-kvpool-engine"] == awake.url
    finally:
        router.http.post(f"{sleeper.url}/wake_up").raise_for_status()
    wait_until(lambda: not router.health()["sleeping"])
    assert greedy(router.client, "Good morning", max_tokens=1)[1] == sleeper.url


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
