"""Measures gets from a node's disk, and fio on the same file. TMPDIR chooses the disk."""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from support.blocks import names
from support.pool import wait_until

from benchmarks.harness import KIB, MIB, kvpool_cluster, print_table
from kvpool_client import Agent

TOTAL_BYTES = 2048 * MIB
CALL_BYTES = 64 * MIB
MEMORY_BYTES = 256 * MIB
ROUNDS = 5
FIO = {"1 MiB, one at a time": ("1M", 1), "1 MiB, 16 deep": ("1M", 16), "4 MiB, 8 deep": ("4M", 8)}


def fio_rate(path: Path, block: str, depth: int) -> float:
    flags = ["--name=read", "--rw=read", "--readonly", "--direct=1", "--ioengine=libaio"]
    flags += [f"--filename={path}", f"--size={TOTAL_BYTES}", f"--bs={block}", f"--iodepth={depth}"]
    report = json.loads(subprocess.check_output(["fio", *flags, "--output-format=json"]))
    return float(report["jobs"][0]["read"]["bw_bytes"])


def measure(block_bytes: int, is_local: bool) -> list[str]:
    """Returns one row of the table, for an agent on the node's host or one that uses TCP."""
    count = CALL_BYTES // block_bytes
    calls = [names(number, count) for number in range(TOTAL_BYTES // CALL_BYTES)]
    source = np.random.default_rng(0).integers(0, 256, (count, block_bytes), np.uint8)
    into = np.ones_like(source)
    with kvpool_cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        master = cluster.master()
        cluster.node(master, MEMORY_BYTES, "--disk", folder, "--disk-size", 2 * TOTAL_BYTES)
        with Agent(master.address, timeout_s=30, shared_memory=is_local) as agent:
            started = time.perf_counter()
            for number, keys in enumerate(calls):
                agent.put(keys, source)
                wait_until(lambda n=number: master.status()["disk_blocks"] >= n * count)
            wait_until(lambda: master.status()["disk_blocks"] == len(calls) * count)
            saving = TOTAL_BYTES / (time.perf_counter() - started)

            def get_rate() -> float:
                # Push every block out of memory, so that each one comes from the disk.
                time.sleep(2.5)
                with Agent(master.address, "filler", 30) as filler:
                    filler.put([str(time.time())], [np.zeros(MEMORY_BYTES - MIB, np.uint8)])
                time.sleep(2.5)
                assert master.status()["blocks"] <= 1 + MIB // block_bytes
                cache, started = agent.register_cache([into]), time.perf_counter()
                for keys in calls:
                    assert all(agent.get(keys, cache[:]))
                rate = TOTAL_BYTES / (time.perf_counter() - started)
                assert (into == source).all()
                time.sleep(2)  # Lets the copies back into memory finish.
                return rate

            path = Path(folder, "disk-0.blocks")
            rounds = [
                [get_rate(), *(fio_rate(path, *shape) for shape in FIO.values())]
                for _ in range(ROUNDS)
            ]
    ratio = statistics.median(ours / max(theirs) for ours, *theirs in rounds)
    rates = [saving, *np.median(rounds, 0)]
    name = f"{block_bytes // KIB:,} KiB, {'same host' if is_local else 'TCP'}"
    return [name, *(f"{rate / 1e9:.2f}" for rate in rates), f"{ratio:.2f}"]


def run() -> None:
    header = ["Blocks", "Saving, GB/s", "Get, GB/s", *(f"fio, {name}" for name in FIO)]
    rows = [measure(*case) for case in ((2 * MIB, True), (64 * KIB, True), (2 * MIB, False))]
    print_table([*header, "Get, times the best fio"], rows)
