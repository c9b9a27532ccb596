"""Measures eviction: `python benchmarks/hit_rate.py PART`. docs/eviction.md explains each part."""

import argparse
import heapq
import json
import lzma
import math
import multiprocessing
import resource
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._common.protocol.constants import COPY_S, KEY_BYTES, TICKET
from kvpool_server.master._table import Caller, EvictionPolicy, Table
from kvpool_server.replay.chains import TracePrompt
from kvpool_server.replay.player import Player, ReplayResult, keys_of, replay
from kvpool_server.replay.plot import plot
from kvpool_server.replay.trace import read_trace

CAPACITIES = {"conversation": (1708, 3417, 8544, 17089), "coding_agent": (3101, 7754, 15508, 38770)}


def traces(options: argparse.Namespace) -> Iterator[tuple[str, Path, list[TracePrompt]]]:
    for name in options.trace or CAPACITIES:
        path = options.traces / f"{name}.jsonl.xz"
        yield name, path, read_trace(path).prompts


def curve(options: argparse.Namespace) -> None:
    """Prints both policies' hit rates, and the ratio of their request rates."""
    results: dict[str, list[ReplayResult]] = {}
    for name, _, prompts in traces(options):
        for capacity in CAPACITIES[name]:
            seconds, cells = {}, []
            for eviction in EVICTIONS:
                started = time.process_time()
                result = replay(prompts, capacity, eviction)
                seconds[eviction] = time.process_time() - started
                results.setdefault(name, []).append(result)
                cells.append(f"{eviction} {result.hit_rate:.2%}")
            ratio = seconds["lru"] / seconds["adaptive"]
            print(name, capacity, *cells, f"request rate {ratio:.2f} of lru's", sep="  ")
    if options.plot:
        plot(options.plot, results)


def estimate(options: argparse.Namespace) -> None:
    """Prints the error of the master's estimate against a full replay, at worst of three seeds."""
    for name, _, prompts in traces(options):
        capacity = CAPACITIES[name][1]
        for eviction in EVICTIONS:
            samples = []
            for seed in range(3):
                player = Player(capacity, eviction, seed)
                for prompt in prompts:
                    player.play(prompt)
                samples.append(dict(player.core.table.estimated_hit_rates))
            cells = []
            for factor in samples[0]:
                full = replay(prompts, int(factor * capacity), eviction).hit_rate
                error = max((sample[factor] - full for sample in samples), key=abs)
                cells.append(f"{factor:g}x {full:.2%} {100 * error:+.2f}")
            print(name, capacity, eviction, *cells, sep="  ")


def engine(options: argparse.Namespace) -> None:
    """Prints the hit rates when the master gets the calls that an engine makes.

    Requests overlap at the trace's own times. Each locates twice, and then reserves in chunks.
    """
    for name, path, prompts in traces(options):
        with lzma.open(path) as lines:
            arrivals_s = [json.loads(line)["timestamp"] / 1000 for line in lines]
        for capacity in CAPACITIES[name][:2]:
            for eviction in EVICTIONS:
                player, hits = Player(capacity, eviction), 0
                calls = [(at_s, number, 0) for number, at_s in enumerate(arrivals_s)]
                heapq.heapify(calls)
                while calls:
                    player.now_s, number, step = heapq.heappop(calls)
                    keys, chunk = keys_of(prompts[number]), 64 * KEY_BYTES
                    if step == 0:  # The request then waits 1.5 s to be scheduled.
                        player.locate(keys)
                    elif step == 1:  # It loads what this second locate finds.
                        hits += player.locate(keys)
                    elif (at := (step - 2) * chunk) < len(keys):
                        player.store(keys[at : at + chunk], keys[max(0, at - KEY_BYTES) : at])
                    else:
                        continue
                    heapq.heappush(
                        calls, (player.now_s + (0.05 if step else 1.5), number, step + 1)
                    )
                rate = hits / sum(map(len, prompts))
                estimated = dict(player.core.table.estimated_hit_rates)[1]
                print(
                    name, capacity, eviction, f"{rate:.2%}", f"estimated {estimated:.2%}", sep="  "
                )


def scale(options: argparse.Namespace) -> None:
    """Prints the memory and the longest call while a pool fills and then evicts."""
    for chain in (512, 1):
        for eviction in EVICTIONS:
            process = multiprocessing.Process(target=_fill, args=(options.blocks, eviction, chain))
            process.start()
            process.join()


def _fill(blocks: int, eviction: str, chain: int) -> None:
    """Fills one table. Chains of one block are the worst case: each is a tail and a request."""
    blocks = blocks if chain > 1 else blocks // 10
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    table, random = (
        Table(1, EvictionPolicy[eviction], copy_timeout_s=COPY_S),
        np.random.default_rng(1),
    )
    table.add_segment(0, 64 * blocks)
    sizes, longest_s, total_s = (64).to_bytes(4, "little") * chain, 0.0, 0.0
    calls = math.ceil(1.5 * blocks / chain)
    for call in range(calls):
        keys = random.bit_generator.random_raw(4 * chain).tobytes()
        started = time.thread_time()
        table.advance(call * chain // 1000)  # A million blocks a second.
        tickets = table.reserve(bytes(16), keys, sizes, b"", (1, 1), 1000, Caller())[1]
        write_ids = np.frombuffer(tickets, TICKET)["write_id"].tobytes()
        table.commit(bytes(16), keys, write_ids, b"\1" * chain)
        seconds = time.thread_time() - started
        longest_s, total_s = max(longest_s, seconds), total_s + seconds
    grown_bytes = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib)
    stored, slices_s = table.usage(0)[0], []
    table.remove_segment(0)
    while table.has_work:
        started = time.thread_time()
        table.sweep()
        slices_s.append(time.thread_time() - started)
    print(
        f"{eviction}  {stored:,} blocks in chains of {chain}",
        f"{grown_bytes / blocks:.0f} bytes a block",
        f"longest put {1000 * longest_s:.1f} ms",
        f"{calls * chain / total_s:,.0f} blocks a second",
        f"node removal {1000 * sum(slices_s):.0f} ms, in slices up to {1000 * max(slices_s):.1f}",
        sep="  ",
    )


def main() -> None:
    parts = {part.__name__: part for part in (curve, estimate, engine, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    shared = Path(__file__).resolve().parents[2] / "shared"
    parser.add_argument("--traces", type=Path, default=shared / "traces", help="their folder")
    parser.add_argument("--trace", action="append", choices=CAPACITIES, help="only this one")
    parser.add_argument("--blocks", type=int, default=10_000_000, help="for scale")
    parser.add_argument("--plot", type=Path, help="for curve")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
