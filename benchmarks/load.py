"""Measures one master's CPU time and latency under 256 simulated engines.

It takes turns with the first release's master, and with Mooncake's.
"""

import contextlib
import itertools
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from support.commits import FIRST_RELEASE, daemon_options, python_of

from benchmarks import master_calls, mooncake
from benchmarks.harness import Remote, cpu_seconds, kvpool_cluster, print_table
from benchmarks.simulated_engines import SimulatedEngines, Trial
from benchmarks.workload import SEGMENT_BYTES, Workload
from kvpool_client._common.protocol.constants import KEY_BYTES

ENGINES = 256
BLOCK_TOKENS = 16
RATE = 50  # Requests a second, at which CPU time is compared.
RATES = (25, 50, 75, 100, 125, 150, 200, 250, 300, 400, 600, 800)
SECONDS = 8
ROUNDS = 3
MAX_P99_MS = 20
_MOONCAKE_VALUE_BYTES = 256
_MOONCAKE_REQUESTS = 200  # In a round. It evicts in bursts, about once in 150 requests.


class MooncakeEngines:
    """Makes the calls of vLLM's MooncakeStoreConnector for the same requests, from one client.

    Mooncake's client has no calls that skip the bytes, so the blocks and the pool are scaled down.
    """

    def __init__(self, address: str, pid: int) -> None:
        self._pid, self._workload = pid, Workload(BLOCK_TOKENS)
        blocks = ENGINES * (SEGMENT_BYTES // self._workload.block_bytes)
        self._store = mooncake.connect(address, blocks * _MOONCAKE_VALUE_BYTES)
        self._values = np.ones((4096, _MOONCAKE_VALUE_BYTES), np.uint8)
        assert self._store.register_buffer(self._values.ctypes.data, self._values.nbytes) == 0
        self._addresses = [row.ctypes.data for row in self._values]
        self._sizes = [_MOONCAKE_VALUE_BYTES] * len(self._values)

    def fill(self) -> None:
        for _ in range(self._workload.prompts_to_fill(ENGINES)):
            self._put(_names(self._workload.new_keys()))
        self.trial(requests=100)

    def trial(self, requests: int) -> float:
        """Returns the master's CPU time for a request, in ms. They are made one after another."""
        before = cpu_seconds(self._pid)
        for _ in range(requests):
            self._serve()
        return 1e3 * (cpu_seconds(self._pid) - before) / requests

    def _serve(self) -> None:
        store, keys = self._store, self._workload.next_keys()
        prompt = _names(self._workload.prompt_of(keys))
        if hits := [*store.batch_is_exist(prompt), 0].index(0):
            store.batch_get_into(prompt[:hits], self._addresses[:hits], self._sizes[:hits])
        for first, end in itertools.pairwise(self._workload.save_offsets):
            if names := _names(keys[max(first, KEY_BYTES * hits) : end]):
                found = store.batch_is_exist(names)
                self._put([name for name, has in zip(names, found, strict=True) if has != 1])
        self._workload.on_finished(keys)

    def _put(self, names: list[str]) -> None:
        """Mooncake refuses puts while its eviction catches up, so this tries those again."""
        for _ in range(1000):
            count = len(names)
            codes = self._store.batch_put_from(names, self._addresses[:count], self._sizes[:count])
            if not (names := [name for name, code in zip(names, codes, strict=True) if code]):
                return
            time.sleep(0.1)
        raise AssertionError("Mooncake does not take these puts")


def _names(keys: bytes) -> list[str]:
    return [key.hex() for key in master_calls.split(keys)]


@contextlib.contextmanager
def loaded_master(
    python: Path | None = None, engines: int = ENGINES, block_tokens: int = BLOCK_TOKENS
) -> Iterator[tuple[Remote, int]]:
    """Yields the SimulatedEngines of a new master, and its process id."""
    with kvpool_cluster() as cluster:
        master = cluster.master(stderr=subprocess.DEVNULL, **daemon_options(python))
        pid = master.process.pid
        with Remote(SimulatedEngines, master.address, pid, engines, block_tokens) as remote:
            yield remote, pid


def is_in_time(trial: Trial) -> bool:
    return trial.is_served and trial.lookup_p99_ms < MAX_P99_MS


def compare_cpu(ours: Remote, first: Remote) -> None:
    with (
        mooncake.master() as (address, pid),
        Remote(MooncakeEngines, address, pid) as peer,
    ):
        peer.call("fill")
        contestants = {
            "kvpool": lambda: ours.call("trial", RATE, SECONDS).cpu_ms,
            "kvpool, a round trip for each call": (
                lambda: ours.call("trial", RATE, SECONDS, False).cpu_ms
            ),
            "The first release": lambda: first.call("trial", RATE, SECONDS, False).cpu_ms,
            "Mooncake": lambda: peer.call("trial", _MOONCAKE_REQUESTS),
        }
        rounds = [[trial() for trial in contestants.values()] for _ in range(ROUNDS)]
    rows = [
        (
            name,
            f"{statistics.median(each[column] for each in rounds):.1f}",
            f"{statistics.median(each[0] / each[column] for each in rounds):.2f}",
        )
        for column, name in enumerate(contestants)
    ]
    print_table(("Master", "CPU a request, ms", "kvpool's, times"), rows)


def compare_rates(ours: Remote, first: Remote) -> None:
    """Raises the rate until each master has been late at two rates in a row."""
    masters, late_counts, rows = [(ours, True), (first, False)], [0, 0], []
    best_rates = [0, 0]
    for rate in RATES:
        row: list[object] = [rate]
        for number, (engines, shares_round_trips) in enumerate(masters):
            if late_counts[number] == 2:
                row += ["", ""]
                continue
            trial = engines.call("trial", rate, SECONDS, shares_round_trips)
            if is_in_time(trial):
                late_counts[number], best_rates[number] = 0, rate
            else:
                late_counts[number] += 1
            p99 = f"{trial.lookup_p99_ms:.1f}" + ("" if trial.is_served else ", with shedding")
            row += [f"{trial.lookup_median_ms:.1f}", p99]
        rows.append(row)
        if late_counts == [2, 2]:
            break
    header = ("Lookup median, ms", "p99, ms", "The first release's median, ms", "p99, ms")
    print_table(("Requests a second", *header), rows)
    print(
        f"\nThe highest rate with a p99 under {MAX_P99_MS} ms is {best_rates[0]}, "
        f"and {best_rates[1]} in the first release."
    )


def run() -> None:
    with loaded_master() as (ours, _), loaded_master(python_of(FIRST_RELEASE)) as (first, _):
        shares = [engines.call("fill") for engines in (ours, first)]
        print(
            "\nHeartbeats alone take {:.0%} of a core, and {:.0%} in the first release.".format(
                *shares
            )
        )
        compare_cpu(ours, first)
        compare_rates(ours, first)
