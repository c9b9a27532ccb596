"""Measures how long a pool takes to recover after a real daemon is killed or frozen."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from support.blocks import count_hits, names, put_all
from support.etcd import EtcdServer

from benchmarks import master_calls
from benchmarks.harness import MIB, kvpool_cluster, print_table
from benchmarks.scale import BLOCK_BYTES, CHAIN, fill
from kvpool_client import Agent, PoolUnavailable

ROUNDS = 5
MILLION = 1 << 20
KEYS = names("key", 20)
Rows = Iterator[tuple[str, float]]


def seconds_until(condition: Callable[[], object]) -> float:
    """Polls `condition`, and returns the time until it first held."""
    started = time.monotonic()
    while time.monotonic() < started + 60:
        with contextlib.suppress(PoolUnavailable):
            if condition():
                return time.monotonic() - started
        time.sleep(0.01)
    raise TimeoutError


def rebuild() -> Rows:
    """Times a new master's rebuild of an index of a million blocks."""
    with kvpool_cluster() as cluster:
        master, seeds = cluster.master(), range(MILLION // CHAIN)
        cluster.node(master, (MILLION + CHAIN) * BLOCK_BYTES)
        fill(master, seeds)
        last = master_calls.split(master_calls.chain(seeds[-1], CHAIN))
        with Agent(master.address, master_calls.NAMESPACE) as agent:
            calls_s: list[float] = []

            def has_every_block() -> bool:
                started = time.monotonic()
                is_back = all(agent.exists(last))
                calls_s.append(time.monotonic() - started)
                return is_back and master.status()["blocks"] == MILLION

            for _ in range(ROUNDS):
                time.sleep(1)
                master.kill()
                calls_s.clear()
                starting_s = seconds_until(lambda: master.start() or True)
                yield (
                    "A new master's launch until 1,048,576 blocks hit",
                    starting_s + seconds_until(has_every_block),
                )
                yield "Its longest lookup meanwhile", max(calls_s)


def failover() -> Rows:
    """Times a standby's take-over from a leader that is killed or frozen."""
    with kvpool_cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        etcd = EtcdServer(folder)
        try:
            masters = [cluster.master("--etcd", etcd.address) for _ in range(2)]
            both = SimpleNamespace(address=",".join(master.address for master in masters))
            cluster.node(both)
            with Agent(both.address) as agent:
                put_all(agent, KEYS)
                for fault, undo in [("kill", "start"), ("freeze", "thaw")] * ROUNDS:
                    time.sleep(1)
                    leader = next(m for m in masters if "kvpool_leader 1" in m.metrics_text())
                    getattr(leader, fault)()
                    seconds = seconds_until(lambda: count_hits(agent, KEYS) == len(KEYS))
                    yield f"A leader's {fault} until its blocks hit on the standby", seconds
                    getattr(leader, undo)()
        finally:
            etcd.kill()


def lost_node() -> Rows:
    """Times how long the blocks of a killed or frozen node are still reported as present."""
    with kvpool_cluster() as cluster:
        master = cluster.master()
        node = cluster.node(master)
        with Agent(master.address) as agent:
            for fault, undo in [("kill", "start"), ("freeze", "thaw")] * ROUNDS:
                seconds_until(
                    lambda: agent.put(KEYS, [b"x"] * len(KEYS)) and all(agent.exists(KEYS))
                )
                getattr(node, fault)()
                seconds = seconds_until(lambda: not any(agent.exists(KEYS)))
                yield f"A node's {fault} until its blocks miss", seconds
                getattr(node, undo)()


def beside_a_frozen_node() -> None:
    with kvpool_cluster() as cluster:
        master, into = cluster.master(), [bytearray(MIB) for _ in KEYS]
        cluster.node(master)
        with Agent(master.address, shared_memory=False) as agent:
            put_all(agent, KEYS, MIB)
            other = cluster.node(master)
            put_all(agent, names("other", 20), MIB)

            def median_get_s() -> float:
                return statistics.median(
                    seconds_until(lambda: all(agent.get(KEYS, into))) for _ in range(100)
                )

            ratios = []
            for _ in range(ROUNDS):
                usual_s = median_get_s()
                other.freeze()
                with ThreadPoolExecutor() as threads:  # A get waits for it throughout.
                    threads.submit(count_hits, agent, names("other", 20), MIB)
                    ratios.append(median_get_s() / usual_s)
                other.thaw()
                seconds_until(lambda: count_hits(agent, names("other", 20), MIB) == 20)
    times = statistics.median(ratios)
    print(f"\nBeside a frozen node, gets from another take {times:.2f} times as long.")


def restarts() -> None:
    """Prints the host's shared memory over five restarts of a node."""

    def shared_mib() -> int:
        lines = Path("/proc/meminfo").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("Shmem:")) >> 10

    rows = []
    for is_kept in (True, False):
        with kvpool_cluster() as cluster, tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            master, before = cluster.master(), shared_mib()
            node = cluster.node(master, "512MB", *(["--segment-dir", folder] if is_kept else []))
            with Agent(master.address) as agent:
                row: list[object] = ["With `--segment-dir`" if is_kept else "Without"]
                for number in range(6):
                    if number:
                        node.kill()
                        node.start()
                    put_all(agent, names(number, 20))
                    time.sleep(1.5)
                    row.append(shared_mib() - before)
                rows.append([*row, sum(count_hits(agent, names(n, 20)) for n in range(6))])
    header = ["The host's shared memory, MiB", "At first", *(f"Restart {n}" for n in range(1, 6))]
    print_table([*header, "Hits of 120"], rows)


def run() -> None:
    seconds: dict[str, list[float]] = {}
    for scenario in (rebuild, failover, lost_node):
        for name, value in scenario():
            seconds.setdefault(name, []).append(value)
    rows = [[name, f"{statistics.median(s):.2f}", f"{max(s):.2f}"] for name, s in seconds.items()]
    print_table(["From", "Median, s", "Worst, s"], rows)
    beside_a_frozen_node()
    restarts()
