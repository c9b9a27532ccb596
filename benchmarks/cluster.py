"""Replays a trace on eight hosts, in kvpool and in Mooncake Store.

A host is a network namespace with one segment and one client. For each request, its client loads
the stored prefix, checks every byte of it, and stores the rest.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from support.network import SWITCH, Network, enter
from support.pool import Cluster

from benchmarks import master_calls, mooncake
from benchmarks.harness import KIB, Remote, print_table
from benchmarks.placement import hosts_of
from kvpool_client import Agent, ConfigError
from kvpool_server.replay.chains import TracePrompt
from kvpool_server.replay.player import keys_of
from kvpool_server.replay.trace import read_trace

HOSTS = [f"host-{number}" for number in range(8)]
BLOCK_BYTES = 64 * KIB  # It stands for one block of the trace.
SEGMENT_BLOCKS = 1938
TURN_REQUESTS = 250
TIMED_TURNS = 10
_SETTLE_S = 0.3  # After a turn, for the copies that nodes make in the background.
_WORDS = np.arange(BLOCK_BYTES // 8, dtype=np.uint64)
# With the default lease of 10 s, a replay that is this much faster than life could evict nothing.
_MOONCAKE_FLAGS = {
    "default_kv_lease_ttl": 1000,
    "eviction_high_watermark_ratio": 0.98,
    "eviction_ratio": 0.02,
}


class HostClient:
    """The client on one host. A subclass makes the calls to one of the stores."""

    def __init__(self, host: str, longest_prompt: int) -> None:
        enter(host)
        self.blocks = np.ones((longest_prompt, len(_WORDS)), np.uint64)

    def serve(self, prompt: TracePrompt) -> tuple[int, float]:
        """Returns how many leading blocks were loaded, and the seconds that it took."""
        keys = self.names(master_calls.split(keys_of(prompt)))
        self.blocks[: len(prompt)] = 0
        started = time.perf_counter()
        hits = self.load(keys)
        seconds = time.perf_counter() - started
        for row, block_id in enumerate(prompt.astype(np.uint64) << np.uint64(32)):
            if row < hits:
                assert np.array_equal(self.blocks[row], _WORDS + block_id), "a block is wrong"
            else:
                self.blocks[row] = _WORDS + block_id
        if hits < len(keys):
            self.store(keys, hits)
        return hits, seconds

    def names(self, keys: list[bytes]) -> list[Any]:
        return keys

    def load(self, keys: list[Any]) -> int:
        raise NotImplementedError

    def store(self, keys: list[Any], first: int) -> None:
        raise NotImplementedError


class Kvpool(HostClient):
    """An agent, beside a node that runs as a daemon."""

    def __init__(self, host: str, longest_prompt: int, master: str, socket_dir: Path) -> None:
        super().__init__(host, longest_prompt)
        self._agent = Agent(master, socket_dir=socket_dir)
        self._cache = self._agent.register_cache([self.blocks])

    def load(self, keys: list[Any]) -> int:
        return [*self._agent.get(keys, self._cache[: len(keys)]), False].index(False)

    def store(self, keys: list[Any], first: int) -> None:
        after = keys[first - 1] if first else None
        self._agent.put(keys[first:], self._cache[first : len(keys)], after)


class Mooncake(HostClient):
    """A Mooncake Store client with its segment in its own process, which is its fastest path."""

    def __init__(
        self, host: str, longest_prompt: int, master: str, address: str, prefers_local: bool
    ) -> None:
        super().__init__(host, longest_prompt)
        self._store = mooncake.connect(master, SEGMENT_BLOCKS * BLOCK_BYTES, address)
        assert self._store.register_buffer(self.blocks.ctypes.data, self.blocks.nbytes) == 0
        self._addresses = [row.ctypes.data for row in self.blocks]
        self._config = sys.modules["mooncake.store"].ReplicateConfig()
        if prefers_local:
            self._config.preferred_segment = self._store.get_hostname()

    def names(self, keys: list[bytes]) -> list[Any]:
        return [key.hex() for key in keys]

    def load(self, keys: list[Any]) -> int:
        found = [*self._store.batch_is_exist(keys), 0].index(0)
        if not found:
            return 0
        sizes = self._store.batch_get_into(
            keys[:found], self._addresses[:found], [BLOCK_BYTES] * found
        )
        return [*(size == BLOCK_BYTES for size in sizes), False].index(False)

    def store(self, keys: list[Any], first: int) -> None:
        """Mooncake refuses puts while its eviction catches up, so this tries those again."""
        rows = [*range(first, len(keys))]
        for _ in range(200):
            names, addresses = [keys[row] for row in rows], [self._addresses[row] for row in rows]
            sizes = [BLOCK_BYTES] * len(rows)
            codes = self._store.batch_put_from(names, addresses, sizes, self._config)
            if not (rows := [row for row, code in zip(rows, codes, strict=True) if code]):
                return
            time.sleep(0.02)


@dataclass
class Tally:
    """What one store did in some turns."""

    asked_blocks: int = 0
    hit_blocks: int = 0
    network_bytes: int = 0
    load_seconds: list[float] = field(default_factory=list)  # Of each request that hit.


def take_turn(
    network: Network,
    clients: list[Remote],
    requests: Sequence[tuple[TracePrompt, int]],
    tally: Tally,
) -> None:
    before = network.carried_bytes()
    for prompt, host in requests:
        hits, seconds = clients[host].call("serve", prompt)
        tally.asked_blocks += len(prompt)
        tally.hit_blocks += hits
        if hits:
            tally.load_seconds.append(seconds)
    time.sleep(_SETTLE_S)
    tally.network_bytes += network.carried_bytes() - before


def start_kvpool(stack: contextlib.ExitStack, longest_prompt: int) -> list[Remote]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    cluster = stack.enter_context(contextlib.closing(Cluster(folder)))
    master, clients = cluster.master(listen=f"{SWITCH}:0", stderr=subprocess.DEVNULL), []
    for host in HOSTS:
        cluster.socket_dir = folder / host
        on_host = {"prefix": ("ip", "netns", "exec", host), "stderr": subprocess.DEVNULL}
        cluster.node(master, SEGMENT_BLOCKS * BLOCK_BYTES, **on_host)
        client = Remote(Kvpool, host, longest_prompt, master.address, folder / host)
        clients.append(stack.enter_context(client))
    return clients


def start_mooncake(
    stack: contextlib.ExitStack, longest_prompt: int, network: Network, prefers_local: bool
) -> list[Remote]:
    master, _ = stack.enter_context(mooncake.master(SWITCH, **_MOONCAKE_FLAGS))
    return [
        stack.enter_context(Remote(Mooncake, host, longest_prompt, master, address, prefers_local))
        for host, address in network.addresses.items()
    ]


def prompts_to_fill(prompts: Sequence[TracePrompt]) -> int:
    """How many of the first prompts have as many distinct blocks as the pool holds."""
    seen: set[int] = set()
    for count, prompt in enumerate(prompts, 1):
        seen.update(prompt.tolist())
        if len(seen) >= len(HOSTS) * SEGMENT_BLOCKS:
            return count
    return len(prompts)


def race(network: Network, prompts: list[TracePrompt], writers: str) -> dict[str, Tally]:
    """Fills each store's pool, and then returns what each did with the requests that follow."""
    first_timed = prompts_to_fill(prompts) + TURN_REQUESTS
    end = first_timed + TIMED_TURNS * TURN_REQUESTS
    if end > len(prompts):
        sys.exit("The trace is too short to fill the pool and then be timed. Give a longer one.")
    requests = [*zip(prompts[:end], hosts_of(prompts[:end], len(HOSTS), writers), strict=True)]
    longest_prompt = max(map(len, prompts[:end]))
    with contextlib.ExitStack() as stack:
        stores = {
            "kvpool": start_kvpool(stack, longest_prompt),
            "Mooncake, preferring its host": start_mooncake(stack, longest_prompt, network, True),
            "Mooncake, by default": start_mooncake(stack, longest_prompt, network, False),
        }
        for clients in stores.values():
            take_turn(network, clients, requests[:first_timed], Tally())
        tallies = {name: Tally() for name in stores}
        for first in range(first_timed, end, TURN_REQUESTS):
            for name, clients in stores.items():
                take_turn(network, clients, requests[first : first + TURN_REQUESTS], tallies[name])
    return tallies


def report(title: str, tallies: dict[str, Tally]) -> None:
    ours, rows = tallies["kvpool"], []
    for name, tally in tallies.items():
        load_s = np.mean(tally.load_seconds)
        rows.append(
            (
                name,
                f"{tally.hit_blocks / tally.asked_blocks:.1%}",
                f"{tally.network_bytes / 1e9:.1f}",
                f"{1e3 * load_s:.1f}",
                f"{ours.network_bytes / tally.network_bytes:.2f}",
                f"{np.mean(ours.load_seconds) / load_s:.2f}",
            )
        )
    header = ("Hit rate", "Network, GB", "Load, ms", "kvpool's bytes, times", "Its load, times")
    print_table((title, *header), rows)


def run(trace: Path) -> None:
    try:
        prompts = [prompt for prompt in read_trace(trace).prompts if len(prompt)]
    except ConfigError as error:
        sys.exit(str(error))
    # The names of network namespaces are kept in /run, so this run gets a /run of its own.
    subprocess.run(["mount", "-t", "tmpfs", "run", "/run"], check=True)
    network = Network(HOSTS)
    report("A conversation stays on one host", race(network, prompts, "even"))
    report("Each request goes to any host", race(network, prompts, "random"))
