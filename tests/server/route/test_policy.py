"""Tests the router's decisions that need no I/O: which engine, and what can be resumed."""

import random
import runpy
from collections import Counter
from pathlib import Path

import pytest

from kvpool_server.route.policy import RoutingPolicy
from kvpool_server.route.prefixes import prefixes_of
from kvpool_server.route.resumable import ResumableResponse, is_resumable

ENGINES = list("abcd")
ROOT = Path(__file__).resolve().parents[3]


def chat(*texts, **fields):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return prefixes_of({"messages": messages, **fields})


def send(policy, prompt, pool_shares=None, stays_in_flight=False):
    engine = policy.choose(ENGINES, prompt, pool_shares or {})
    policy.start(engine, prompt)
    if not stays_in_flight:
        policy.finish(engine)
    return engine


@pytest.mark.parametrize("seed", range(5))
def test_new_chats_are_spread_and_later_turns_follow_their_first(seed):
    rng = random.Random(seed)
    policy = RoutingPolicy(ENGINES)
    chats, engine_of_chat = {}, {}
    for _ in range(200):
        number = rng.randrange(20)
        texts = chats.setdefault(number, [])
        texts.append(f"{number} " + "question " * rng.randint(5, 20))
        engine = send(policy, chat(*texts))
        assert engine_of_chat.setdefault(number, engine) == engine
        texts.append("answer " * rng.randint(1, 2000))
    assert all([*engine_of_chat.values()].count(engine) >= 3 for engine in ENGINES)


@pytest.mark.parametrize("prompt", ["word " * 400, list(range(1000))], ids=["text", "tokens"])
def test_a_longer_completion_follows_its_prefix_under_the_same_salt_only(prompt):
    policy = RoutingPolicy(ENGINES)
    first = send(policy, prefixes_of({"prompt": prompt}))
    assert send(policy, prefixes_of({"prompt": prompt + prompt[:300]})) == first
    assert send(policy, prefixes_of({"prompt": prompt, "cache_salt": "x"})) != first


SYSTEM = "Follow these rules. " * 2000
CACHED = {"cache_control": {"type": "ephemeral"}}


def anthropic_turn(name, turn):
    """As Claude Code sends it: its header changes, and the cache mark moves to the last part."""
    header = {"type": "text", "text": f"x-anthropic-billing-header: cch={name}{turn}"}
    messages = [{"role": "user", "content": f"Fix {name}."}]
    if not turn:
        messages[0]["content"] = [{"type": "text", "text": f"Fix {name}."} | CACHED]
    for step in range(turn):
        call = {"type": "tool_use", "id": f"{name}{step}", "name": "read", "input": {"n": step}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "line " * 50}
        messages += [{"role": "assistant", "content": [call]}]
        messages += [{"role": "user", "content": [result | (CACHED if step == turn - 1 else {})]}]
    return {"system": [header, {"type": "text", "text": SYSTEM}], "messages": messages}


def responses_turn(name, turn):
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": name}]}]
    for step in range(turn):
        items += [{"type": "function_call", "call_id": str(step), "name": "read", "arguments": ""}]
        items += [{"type": "function_call_output", "call_id": str(step), "output": "line " * 50}]
    return {"instructions": SYSTEM, "input": items if turn else name}


@pytest.mark.parametrize("turn_of", [anthropic_turn, responses_turn])
def test_agents_with_one_long_system_prompt_each_stay_on_their_engine(turn_of):
    policy = RoutingPolicy(ENGINES)
    for engine, name in zip(ENGINES, "wxyz", strict=True):
        policy.start(engine, prefixes_of(turn_of(name, 0)))
    for turn in range(1, 5):
        assert [send(policy, prefixes_of(turn_of(name, turn))) for name in "zxwy"] == [*"dbac"]
        earlier, later = (prefixes_of(turn_of("w", number)).digests for number in (turn - 1, turn))
        assert later[: len(earlier)] == earlier


def test_an_image_in_a_tools_result_counts_as_media_and_not_as_its_text():
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 1_000_000}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    assert prefixes_of({"messages": [{"role": "user", "content": [result]}]}).size_bytes < 3000


def test_a_popular_prefix_does_not_swamp_one_engine():
    policy = RoutingPolicy(ENGINES)
    loads = Counter(send(policy, chat("the same " * 500), stays_in_flight=True) for _ in range(400))
    assert max(loads.values()) <= 1.25 * 100


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conversation", "coding_agent"])
def test_on_a_public_trace_it_beats_round_robin_and_stays_balanced(name):
    if not (path := ROOT.parent / "shared" / "traces" / f"{name}.jsonl.xz").exists():
        pytest.skip(f"needs the public trace ../shared/traces/{path.name}")
    figures = runpy.run_path(str(ROOT / "benchmarks" / "routing.py"))["simulate"](path)
    assert figures["hits over round-robin's"] >= 2.5
    assert max(x for figure, x in figures.items() if "over the mean" in figure) <= 1.25


def test_the_pools_score_counts_for_less_than_an_engines_own_cache():
    policy, prompt = RoutingPolicy(ENGINES), chat("hello " * 100)
    assert send(policy, prompt, {"c": 0.9, "b": 0.3}) == "c"
    assert send(policy, prompt, {"d": 1.0}) == "c"


@pytest.mark.parametrize("seed", range(5))
def test_any_json_object_is_accepted_as_a_body(seed):
    rng = random.Random(seed)
    names = ["prompt", "messages", "content", "role", "type", "tools", "max_tokens", "stop", "n"]
    names += ["system", "input", "output", "text"]

    def value(depth):
        plain = [None, True, -1, 0.5, 10**30, "", "text", "assistant", "tool_result", "\ud800"]
        if not depth or rng.random() < 0.3:
            return rng.choice(plain)
        children = [value(depth - 1) for _ in range(rng.randrange(4))]
        return children if rng.random() < 0.5 else {rng.choice(names): x for x in children}

    for _ in range(500):
        body = {name: value(4) for name in rng.sample(names, 3)}
        prompt = prefixes_of(body)
        assert len(prompt.digests) == len(prompt.sizes_bytes)
        assert prompt.sizes_bytes == sorted(prompt.sizes_bytes)
        assert is_resumable(body, rng.random() < 0.5) in (True, False)


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function"}]},
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"regex": "a+"}},
        {"seed": 0},
        {"n": 2},
        {"stop": "."},
        {"logprobs": True},
        {"frequency_penalty": 0.5},
        {"echo": True},
        {"kv_transfer_params": {}},
        {"a_field_of_a_later_vllm": 1},
        {"messages": [{"role": "user", "content": [IMAGE]}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_only_what_means_the_same_on_another_engine_is_opted_in(fields):
    plain = {"messages": [], "temperature": 0.7, "n": 1, "seed": None, "logprobs": False}
    assert is_resumable(plain, is_chat=True)
    assert not is_resumable(plain | fields, is_chat=True)


@pytest.mark.slow
def test_a_client_never_sees_the_id_of_a_token_that_is_sampled_again():
    answer = ResumableResponse({"prompt": [1], "stream": True, "return_token_ids": True}, False)
    seen = []

    def take(text, ids, **fields):
        if shown := answer.merge({"choices": [{"text": text, "token_ids": ids, **fields}]}):
            seen.extend(shown["choices"][0]["token_ids"])

    answer.next_request()
    take("ab", [*b"ab\xc3"], prompt_token_ids=[1])
    take("", [], finish_reason="stop", stop_reason="recomputed")
    answer.token_ids.pop()  # Half a character.
    answer.next_request()
    take("cd", [*b"cd"], finish_reason="length")
    assert bytes(seen) == b"abcd"
