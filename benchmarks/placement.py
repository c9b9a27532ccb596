"""Measures where a full pool puts blocks: `python benchmarks/placement.py PART`.

It drives the master's own table, with no network and no KV bytes. docs/placement.md explains each
part.
"""

import argparse
import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._common.protocol.constants import COPY_S, TICKET
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Caller, EvictionPolicy, Table
from kvpool_server.replay.chains import TracePrompt
from kvpool_server.replay.player import keys_of
from kvpool_server.replay.trace import read_trace

BLOCK_BYTES = 4096
NAMESPACE_ID = bytes(16)
CAPACITIES = {"conversation": (1708, 3417, 8544, 17089), "coding_agent": (3101, 7754, 15508, 38770)}


class Hosts:
    """A pool with one node on each host. Its copies end as soon as they are ordered."""

    def __init__(self, capacities: Sequence[int], eviction: str, gap_ms: int = 3000) -> None:
        """`capacities` are in blocks. `gap_ms` is the time between requests."""
        self.table = Table(1, EvictionPolicy[eviction], copy_timeout_s=COPY_S)
        for host, blocks in enumerate(capacities):
            self.table.add_segment(host, blocks * BLOCK_BYTES, host=host)
        self._clock_ms = itertools.count(0, gap_ms)
        self.asked_blocks = self.hit_blocks = self.put_blocks = self.local_blocks = 0

    def serve(self, prompt: TracePrompt, host: int) -> None:
        """Locate a prompt's blocks from a host, and then store those that are missing."""
        table, keys, caller = self.table, keys_of(prompt), Caller(local=[host])
        table.advance(next(self._clock_ms))
        self.asked_blocks += len(prompt)
        self.hit_blocks += leading_hits(table.locate(NAMESPACE_ID, keys, caller)[0])
        sizes = BLOCK_BYTES.to_bytes(4, "little") * len(prompt)
        packed = table.reserve(NAMESPACE_ID, keys, sizes, b"", (1, 1), 1000, caller)[1]
        tickets = np.frombuffer(packed, TICKET)
        table.commit(NAMESPACE_ID, keys, tickets["write_id"].tobytes(), b"\1" * len(prompt))
        slots = tickets["node"][tickets["write_id"] != 0]
        self.put_blocks += len(slots)
        self.local_blocks += int((slots == host).sum())
        while table.has_work:
            for number, _, target, *_ in table.plan_copies():
                table.finish_copy(number, target, True)

    def survival(self, prompts: Sequence[TracePrompt], hosts: range) -> list[float]:
        """For the loss of each of these hosts: the share of usable prefix blocks that is left."""

        def usable_blocks() -> int:
            return sum(leading_hits(self.table.lookup(NAMESPACE_ID, keys_of(p))) for p in prompts)

        before, shares = usable_blocks(), []
        for host in hosts:
            self.table.set_segment_up(host, False)
            shares.append(usable_blocks() / before)
            self.table.set_segment_up(host, True)
        return shares


def leading_hits(outcomes: bytes) -> int:
    return (outcomes + bytes([pb.ABSENT])).index(pb.ABSENT)


def chat_turns(host_count: int, head_blocks: int) -> Iterator[tuple[TracePrompt, int, int]]:
    """Yield prompts for ever, each with its conversation and its host.

    32 conversations are live at a time. Each has 1 to 6 turns of 16 to 128 new blocks, stays on one
    host, and starts with the same `head_blocks` blocks.
    """
    rng, block_ids, chat_ids = random.Random(1), itertools.count(head_blocks), itertools.count()
    live: dict[int, tuple[list[int], int]] = {}  # Each one's blocks, and the turns that are left.
    while True:
        while len(live) < 32:
            live[next(chat_ids)] = [*range(head_blocks)], rng.randint(1, 6)
        chat = rng.choice([*live])
        blocks, turns = live.pop(chat)
        blocks += itertools.islice(block_ids, rng.randint(16, 128))
        if turns > 1:
            live[chat] = blocks, turns - 1
        yield np.array(blocks, np.uint32), chat, chat % host_count


def chats(options: argparse.Namespace) -> None:
    """Prints the local puts of the 20th turnover, and what survives the loss of one node."""
    node_blocks = 4000
    for host_count, eviction, head_blocks in itertools.product((8, 32), EVICTIONS, (0, 64)):
        pool = Hosts([node_blocks] * host_count, eviction, options.gap_ms)
        turns, last_prompts = chat_turns(host_count, head_blocks), {}
        for _ in range(20):
            pool.put_blocks = pool.local_blocks = 0
            while pool.put_blocks < host_count * node_blocks:
                prompt, chat, host = next(turns)
                last_prompts[chat] = prompt
                pool.serve(prompt, host)
        recent = [*last_prompts.values()][-40 * host_count :]
        shares = pool.survival(recent, range(8))
        print(
            f"{host_count} nodes  {eviction}  shared head of {head_blocks}",
            f"local {pool.local_blocks / pool.put_blocks:.1%}",
            f"survival {np.mean(shares):.1%}, at worst {min(shares):.1%}",
            sep="  ",
        )


def hosts_of(prompts: Sequence[TracePrompt], host_count: int, writers: str) -> list[int]:
    """The host of each prompt. Prompts with the same first two blocks are one conversation."""
    rng, by_conversation = random.Random(1), {}
    weights = [host_count - 1 if writers == "skewed" else 1] + [1] * (host_count - 1)
    hosts = rng.choices(range(host_count), weights, k=len(prompts))
    if writers == "random":
        return hosts
    pairs = zip(prompts, hosts, strict=True)
    return [by_conversation.setdefault(prompt[:2].tobytes(), host) for prompt, host in pairs]


def replay(
    prompts: Sequence[TracePrompt], hosts: list[int], capacities: list[int], eviction: str
) -> Hosts:
    pool = Hosts(capacities, eviction)
    for prompt, host in zip(prompts, hosts, strict=True):
        pool.serve(prompt, host)
    return pool


def traces(options: argparse.Namespace) -> None:
    """Prints each trace's hit rate on several nodes, less that on one node as large as them all."""
    for name in options.trace or CAPACITIES:
        prompts = read_trace(options.traces / f"{name}.jsonl.xz").prompts
        for capacity, eviction in itertools.product(CAPACITIES[name], EVICTIONS):
            capacities = [capacity // options.nodes] * options.nodes
            one = replay(prompts, [0] * len(prompts), [sum(capacities)], eviction)
            cells = [f"one node {one.hit_blocks / one.asked_blocks:.2%}"]
            for writers in ("even", "skewed", "random"):
                hosts = hosts_of(prompts, options.nodes, writers)
                pool = replay(prompts, hosts, capacities, eviction)
                points = 100 * (pool.hit_blocks - one.hit_blocks) / one.asked_blocks
                local = pool.local_blocks / pool.put_blocks
                survival = np.mean(pool.survival(prompts[-1000:], range(8)))
                cells.append(f"{writers} {points:+.2f}, local {local:.0%}, survival {survival:.0%}")
            print(name, capacity, eviction, *cells, sep="  ", flush=True)


def fragments(options: argparse.Namespace) -> None:
    """Prints how many extents a block has after 100 turnovers of blocks of mixed sizes."""
    capacity_bytes, sizes = 4 << 30, (70_000, 300_000, 1_100_000, 2 << 20, 5 << 20)
    for eviction in EVICTIONS:
        table = Table(1, EvictionPolicy[eviction], copy_timeout_s=COPY_S)
        table.add_segment(0, capacity_bytes)
        turns, extents, used = chat_turns(1, 0), [], []
        while table.totals.stored_bytes < 100 * capacity_bytes:
            prompt, chat, _ = next(turns)
            keys, size = keys_of(prompt[::16].copy()), sizes[chat % len(sizes)]
            count = len(prompt[::16])
            packed_sizes = size.to_bytes(4, "little") * count
            packed = table.reserve(NAMESPACE_ID, keys, packed_sizes, b"", (1, 1), 1000, Caller())[1]
            tickets = np.frombuffer(packed, TICKET)
            table.commit(NAMESPACE_ID, keys, tickets["write_id"].tobytes(), b"\1" * count)
            if size == sizes[-1] and table.totals.stored_bytes > 90 * capacity_bytes:
                extents += tickets["extents"][tickets["write_id"] != 0].tolist()
                used.append(table.usage(0)[1] / capacity_bytes)
        print(f"{eviction}  {np.mean(extents):.1f} extents for 5 MiB  {np.mean(used):.1%} used")


def main() -> None:
    parts = {part.__name__: part for part in (chats, traces, fragments)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    shared = Path(__file__).resolve().parents[2] / "shared"
    parser.add_argument("--traces", type=Path, default=shared / "traces", help="their folder")
    parser.add_argument("--trace", action="append", choices=CAPACITIES, help="only this one")
    parser.add_argument("--nodes", type=int, default=8, help="for traces; at least 8")
    parser.add_argument("--gap-ms", type=int, default=3, help="between requests, for chats")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
