"""Measures the time to first token on a hit, with kvpool's connector and with LMCache's.

Three real CPU engines take turns at the same prompts. One has kvpool, one has LMCache's server in
`engine_driven` mode, and one hits in its own cache, which is the least that any hit can take.
"""

import contextlib
import itertools
import subprocess
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from support.lmcache.server import LMCacheServer
from support.vllm.engine import Engine, story, together, transfer_config

from benchmarks.harness import MIB, kvpool_cluster, print_table, ratio_with_quartiles

KVPOOL, LMCACHE, OWN_CACHE = "kvpool", "LMCache", "The engine's own cache"
HIT_TOKENS = (1024, 3072)  # Whole chunks of LMCache, so that both systems load the same tokens.
PROMPTS = 2  # Of each length.
ANSWER_TOKENS = 4
CACHE_BYTES = 768 * MIB  # LMCache keeps a fifth free, and a prompt must fit in that.
TOKEN_BYTES = 46_080  # Of the model's KV, in float32.
PAUSE_S = 0.1  # For one engine's background work to end before the next is timed.
# No other chunk size or lookup setting that was tried is quicker for these hits.
LMCACHE_FLAGS = ("--chunk-size", 1024)
LMCACHE_SETTINGS = {"eager_prefetch": True}


class Answer(NamedTuple):
    """What one request took and gave."""

    first_token_s: float
    tokens: list[int]
    cached_tokens: int


def make_prompt(llm: Any, seed: str, hit_tokens: int) -> list[int]:
    """Runs in the engine. The answer depends on the first tokens, and one token cannot hit."""
    tokens = llm.get_tokenizer().encode(story(seed, hit_tokens // 6))
    assert len(tokens) > hit_tokens
    return tokens[: hit_tokens - 31] + tokens[-32:]


def answer(llm: Any, prompt: list[int]) -> Answer:
    """Runs in the engine."""
    from vllm import SamplingParams

    engine, outputs = llm.llm_engine, []
    sampling = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    started = time.perf_counter()
    engine.add_request(f"{started}", {"prompt_token_ids": prompt}, sampling)
    while engine.has_unfinished_requests():
        if new_outputs := engine.step():
            outputs += [(time.perf_counter(), output) for output in new_outputs]
        else:
            time.sleep(0.001)  # As vLLM's server does after a step in which the model did not run.
    last = outputs[-1][1]
    return Answer(outputs[0][0] - started, list(last.outputs[0].token_ids), last.num_cached_tokens)


@contextlib.contextmanager
def start_engines() -> Iterator[tuple[dict[str, Engine], Any]]:
    """Gives the engines by name, and kvpool's master."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        kvpool_cluster() as cluster,
        LMCacheServer(*LMCACHE_FLAGS, size_gb=CACHE_BYTES / 2**30, **quiet) as server,
    ):
        pool = cluster.serve(CACHE_BYTES)
        server.wait_until_up()
        # A reset between turns would not do: kvpool then checks whether the weights have changed.
        no_own_hits = {"enable_prefix_caching": False}
        options = {
            KVPOOL: {"kv_transfer_config": transfer_config(pool), **no_own_hits},
            LMCACHE: {**server.engine_options(**LMCACHE_SETTINGS), **no_own_hits},
            OWN_CACHE: {},
        }
        # Each engine is one process, as on one GPU. On a CPU, vLLM's server would add a worker
        # process. The two spin while they wait, and on two cores that stalls steps at random.
        with together(*(Engine(afresh=True, **each) for each in options.values())) as engines:
            yield dict(zip(options, engines, strict=True)), pool


def fill_caches(engines: dict[str, Engine]) -> None:
    """Stores more in the pool and in LMCache than they hold."""
    tokens = min(HIT_TOKENS)
    for number in range(CACHE_BYTES // (tokens * TOKEN_BYTES) + 1):
        prompt = engines[OWN_CACHE].run(make_prompt, f"fill {number}", tokens)
        for name in (KVPOOL, LMCACHE):
            engines[name].run(answer, prompt)


def time_hits(engines: dict[str, Engine], seed: str, hit_tokens: int) -> list[dict[str, float]]:
    """Has each engine prefill a new prompt. Then times its hits, in every order of the engines."""

    def ask(name: str) -> Answer:
        time.sleep(PAUSE_S)
        return engines[name].run(answer, prompt)

    prompt = engines[OWN_CACHE].run(make_prompt, seed, hit_tokens)
    misses = {name: engine.run(answer, prompt) for name, engine in engines.items()}
    assert not any(miss.cached_tokens for miss in misses.values())
    rounds = []
    for order in 2 * [*itertools.permutations(engines)]:
        hits = {name: ask(name) for name in order}
        for name, hit in hits.items():
            assert hit.cached_tokens == hit_tokens, f"{name} hit {hit.cached_tokens} tokens"
            assert hit.tokens == misses[OWN_CACHE].tokens, f"{name} changed an answer"
        rounds.append({name: hit.first_token_s for name, hit in hits.items()})
    return rounds


def row_of(hit_tokens: int, rounds: list[dict[str, float]]) -> list[str]:
    ours, theirs, least = (np.array([r[n] for r in rounds]) for n in (KVPOOL, LMCACHE, OWN_CACHE))
    return [
        f"{hit_tokens:,}",
        *(f"{1e3 * np.median(seconds):.0f}" for seconds in (ours, theirs, least)),
        ratio_with_quartiles(ours, theirs),
        f"{np.median(least / theirs):.2f}",
    ]


def run() -> None:
    with start_engines() as (engines, pool):
        fill_caches(engines)
        assert pool.status()["evictions"]
        rows = []
        for tokens in HIT_TOKENS:
            seeds = (f"{tokens} {number}" for number in range(PROMPTS))
            rows.append(row_of(tokens, [r for s in seeds for r in time_hits(engines, s, tokens)]))
    times = (f"{name}, ms" for name in engines)
    print_table(("Tokens that hit", *times, "kvpool over LMCache", "Own cache over LMCache"), rows)
