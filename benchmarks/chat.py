"""Measures time to first token with kvpool, with MooncakeStoreConnector and with no pool.

Four conversations take turns on two real CPU engines, whose own caches hold only one each.
"""

import contextlib
import json
import random
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from support.vllm.engine import Engine, story, transfer_config

from benchmarks import mooncake
from benchmarks.harness import MIB, kvpool_cluster, print_table

CONVERSATIONS = 4
TURNS = 7
FACTS = 140
ANSWER_TOKENS = 12
THINK_S = 0.3
SEGMENT_BYTES = 768 * MIB


def tokenize(llm: Any, text: str) -> list[int]:
    return llm.get_tokenizer().encode(text)


def answer(llm: Any, tokens: list[int]) -> tuple[float, list[int], int]:
    """Runs in the engine. Returns the time to first token, the answer and the cached tokens."""
    from vllm import SamplingParams

    engine, outputs = llm.llm_engine, []
    sampling = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    started = time.perf_counter()
    engine.add_request(f"{started}", {"prompt_token_ids": tokens}, sampling)
    while engine.has_unfinished_requests():
        outputs += [(time.perf_counter(), output) for output in engine.step()]
    last = outputs[-1][1]
    return outputs[0][0] - started, list(last.outputs[0].token_ids), last.num_cached_tokens


@contextlib.contextmanager
def with_kvpool() -> Iterator[dict[str, Any]]:
    with kvpool_cluster() as cluster:
        yield {"kv_transfer_config": transfer_config(cluster.serve(2 * SEGMENT_BYTES))}


@contextlib.contextmanager
def with_mooncake() -> Iterator[dict[str, Any]]:
    with (
        mooncake.master() as (address, _),
        tempfile.NamedTemporaryFile("w", suffix=".json") as file,
    ):
        settings = {"master_server_address": address, "metadata_server": "P2PHANDSHAKE"}
        sizes = {"global_segment_size": SEGMENT_BYTES, "local_buffer_size": 64 * MIB}
        json.dump({**settings, **sizes, "protocol": "tcp"}, file)
        file.flush()
        config = {
            "kv_connector": "MooncakeStoreConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"load_async": True, "save_decode_cache": True},
        }
        env = {**mooncake.SETTINGS, "MOONCAKE_CONFIG_PATH": file.name}
        yield {"kv_transfer_config": config, "env": env}


def converse(options: dict[str, Any]) -> tuple[list[float], list[list[int]], float]:
    """Returns the times to first token after turn one, the transcripts, and the hit rate."""
    small = {"num_gpu_blocks_override": 60, "max_model_len": 1850, "in_process": False}
    options |= {"afresh": True}  # As a user starts them.
    with Engine(**small, **options) as a, Engine(**small, **options) as b:
        rng, seconds, cached, total = random.Random(0), [], 0, 0
        chats = [a.run(tokenize, story(number, FACTS)) for number in range(CONVERSATIONS)]
        for turn in range(TURNS):
            for number, chat in enumerate(chats):
                engine = (a, b)[(turn + number) % 2]
                first_token_s, reply, hit = engine.run(answer, chat)
                if turn:
                    seconds.append(first_token_s)
                    cached, total = cached + hit, total + len(chat)
                chat += reply + a.run(tokenize, f" And what does box {rng.randrange(FACTS)} hold?")
                time.sleep(THINK_S)
    return seconds, chats, cached / total


def run() -> None:
    setups = {
        "kvpool": with_kvpool,
        "MooncakeStoreConnector": with_mooncake,
        "No pool": lambda: contextlib.nullcontext({}),
    }
    results = {}
    for name, setup in setups.items():
        with setup() as options:
            results[name] = converse(options)
    ours, rows = np.percentile(results["kvpool"][0], [50, 99]), []
    for name, (seconds, chats, hit_rate) in results.items():
        assert chats == results["No pool"][1], f"{name} changed an answer"
        theirs = np.percentile(seconds, [50, 99])
        rows.append(
            (
                name,
                f"{hit_rate:.0%}",
                *(f"{1e3 * x:,.0f}" for x in theirs),
                *(f"{x:.2f}" for x in ours / theirs),
            )
        )
    header = ("Tokens cached", "Median, ms", "p99, ms", "kvpool's median, times", "p99, times")
    print_table(("Time to first token", *header), rows)
