"""Tests real vLLM engines on the CPU with a tiny Qwen3-Next, which has Mamba states."""

import random

import pytest
from support.pool import Cluster
from support.vllm.engine import Engine, together, transfer_config
from support.vllm.tiny_qwen3_next import VOCABULARY, write_model

pytest.importorskip("vllm")
pytestmark = [pytest.mark.slow, pytest.mark.alone]


def prompt(seed, length):
    rng = random.Random(seed)
    return [rng.randrange(VOCABULARY) for _ in range(length)]


def answer(llm, tokens, max_tokens):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=5)
    (output,) = llm.generate([{"prompt_token_ids": tokens}], sampling, use_tqdm=False)
    steps = output.outputs[0].logprobs
    return {
        "tokens": list(output.outputs[0].token_ids),
        "logprobs": [{token: each.logprob for token, each in step.items()} for step in steps],
        "loaded": (output.kv_transfer_params or {}).get("kvpool", {}).get("loaded_tokens"),
    }


def block_tokens(llm):
    return llm.llm_engine.vllm_config.cache_config.block_size


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Makes an engine that has vLLM's default flags. All of them share one pool."""
    model = write_model(tmp_path_factory.mktemp("model"))
    cluster = Cluster(tmp_path_factory.mktemp("sockets"))
    pool = cluster.serve("256MB")

    def start(has_pool=True, **arguments):
        return Engine(
            model=model,
            dtype="bfloat16",
            block_size=None,
            skip_tokenizer_init=True,
            enable_prefix_caching=True,
            kv_cache_memory_bytes=64 << 20,
            kv_transfer_config=transfer_config(pool) if has_pool else None,
            **arguments,
        )

    yield start
    cluster.close()


@pytest.fixture(scope="module")
def engines(start):
    """Two with the pool, and one without it that keeps every state in its own cache."""
    reference = start(has_pool=False, prefix_cache_retention_interval=None)
    with together(start(), start(), reference) as started:
        yield started


def assert_same_answer(result, expected):
    assert (result["tokens"], result["logprobs"]) == (expected["tokens"], expected["logprobs"])


def test_a_second_turn_on_another_engine_loads_the_first_turn_and_its_answer(engines):
    first, second, reference = engines
    block = first.run(block_tokens)
    question = prompt("question", block + 30)
    reply = first.run(answer, question, 2 * block)
    assert_same_answer(reply, reference.run(answer, question, 2 * block))

    chat = question + reply["tokens"] + prompt("follow-up", 20)
    result = second.run(answer, chat, 8)
    assert result["loaded"] == 3 * block
    assert_same_answer(result, reference.run(answer, chat, 8))


def test_a_system_prompt_that_two_engines_saw_once_each_is_loaded_by_a_third(engines, start):
    first, second, reference = engines
    block = first.run(block_tokens)
    system = prompt("system", 2 * block + 64)
    with start() as third:
        for number, (engine, loaded) in enumerate([(first, 0), (second, 0), (third, 2 * block)]):
            tokens = system + prompt(number, block + 10)
            result = engine.run(answer, tokens, 8)
            assert result["loaded"] == loaded
            assert_same_answer(result, reference.run(answer, tokens, 8))


def test_engines_that_differ_in_the_states_dtype_or_layout_share_nothing(engines, start):
    first, second, _ = engines
    block = first.run(block_tokens)
    tokens = prompt("formats", 2 * block + 10)
    first.run(answer, tokens, 1)
    assert second.run(answer, tokens, 1)["loaded"] == 2 * block
    other_dtype = start(mamba_ssm_cache_dtype="float16")
    other_layout = start(env={"VLLM_SSM_CONV_STATE_LAYOUT": "DS"})
    with together(other_dtype, other_layout) as others:
        assert [other.run(answer, tokens, 1)["loaded"] for other in others] == [0, 0]


def test_a_hit_can_end_inside_a_block(start):
    with start(prefix_match_unit=16) as engine:
        tokens = prompt("tail", 2 * engine.run(block_tokens) + 40)
        expected = engine.run(answer, tokens, 8)
        engine.forget()
        result = engine.run(answer, tokens, 8)
    assert result["loaded"] == len(tokens) - 8
    assert_same_answer(result, expected)
