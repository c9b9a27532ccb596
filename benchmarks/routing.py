"""Compares the router's policy with round-robin: `python benchmarks/routing.py TRACE...`.

Each simulated engine has a prefix cache that evicts the least recently used tail. A request stays
in flight for as long as its uncached tokens and its answer take at fixed rates.
"""

import argparse
import heapq
import json
import lzma
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from kvpool_server.replay.trace import BLOCK_TOKENS
from kvpool_server.route.policy import RoutingPolicy
from kvpool_server.route.prefixes import PromptPrefixes

ENGINES = 8
CACHE_BLOCKS = 2000
PREFILL_TOKENS_PER_S = 10_000
DECODE_TOKENS_PER_S = 40


@dataclass
class Engine:
    """A simulated engine, with its prefix cache and the totals of what it has served."""

    cache: OrderedDict[bytes, None] = field(default_factory=OrderedDict)
    requests: int = 0
    blocks: int = 0
    hits: int = 0
    busy_s: float = 0.0  # Summed over its requests.

    def serve(self, keys: list[bytes], input_tokens: int, output_tokens: int) -> float:
        """Serves one request, and returns the seconds that it takes."""
        hits = len(list(takewhile(self.cache.__contains__, keys)))
        for key in reversed(keys):
            self.cache[key] = None
            self.cache.move_to_end(key)
        while len(self.cache) > CACHE_BLOCKS:
            self.cache.popitem(last=False)
        seconds = (input_tokens - hits * BLOCK_TOKENS) / PREFILL_TOKENS_PER_S
        seconds += output_tokens / DECODE_TOKENS_PER_S
        self.requests += 1
        self.blocks += len(keys)
        self.hits += hits
        self.busy_s += seconds
        return seconds


def simulate(trace: Path) -> dict[str, float]:
    routed = {str(number): Engine() for number in range(ENGINES)}
    in_turn = [Engine() for _ in range(ENGINES)]
    policy, in_flight = RoutingPolicy(routed), []
    with lzma.open(trace) as lines:
        for number, request in enumerate(map(json.loads, lines)):
            now, tokens = request["timestamp"] / 1000, request["input_length"]
            while in_flight and in_flight[0][0] <= now:
                policy.finish(heapq.heappop(in_flight)[1])
            marks = [b"%d" % id_ for id_ in request["hash_ids"]]
            prompt = PromptPrefixes(marks, [*range(BLOCK_TOKENS, tokens, BLOCK_TOKENS), tokens])
            work = (marks[: tokens // BLOCK_TOKENS], tokens, request["output_length"])
            name = policy.choose(list(routed), prompt, {})
            policy.start(name, prompt)
            heapq.heappush(in_flight, (now + routed[name].serve(*work), name))
            in_turn[number % ENGINES].serve(*work)

    def total(engines, measure: str) -> float:
        return sum(getattr(engine, measure) for engine in engines)

    engines = routed.values()
    return {
        "hit rate": total(engines, "hits") / total(engines, "blocks"),
        "round-robin hit rate": total(in_turn, "hits") / total(in_turn, "blocks"),
        "hits over round-robin's": total(engines, "hits") / total(in_turn, "hits"),
        **{
            f"most {measure} over the mean": ENGINES
            * max(getattr(engine, measure) for engine in engines)
            / total(engines, measure)
            for measure in ("requests", "blocks", "busy_s")
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path, metavar="TRACE", help="a .jsonl.xz file")
    for path in parser.parse_args().traces:
        print(path.name, *(f"  {x:6.3f}  {name}" for name, x in simulate(path).items()), sep="\n")
