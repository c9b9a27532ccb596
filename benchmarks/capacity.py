"""Measures what limits one master: its cost for each node, and for each request by block size."""

import statistics

from benchmarks.harness import GIB, print_table, resident_bytes
from benchmarks.load import RATE, ROUNDS, SECONDS, loaded_master

SET_UPS = ((256, 16), (256, 64), (256, 256), (768, 64), (2560, 64), (2560, 256))
_SATURATED_SHARE = 0.75  # Of a core. Past this, heartbeats give way to requests.


def measure(engines: int, block_tokens: int) -> list[object]:
    with loaded_master(None, engines, block_tokens) as (simulated, pid):
        idle_share = simulated.call("fill")
        trials = [simulated.call("trial", RATE, SECONDS) for _ in range(ROUNDS)]
        memory_bytes = resident_bytes(pid)
    cpu_ms = statistics.median(trial.cpu_ms for trial in trials)
    return [
        *(f"{engines:,}", block_tokens, f"{idle_share:.0%}"),
        f"{cpu_ms:.1f}" if idle_share < _SATURATED_SHARE else "Saturated",
        f"{statistics.median(trial.lookup_p99_ms for trial in trials):.1f}",
        f"{memory_bytes / GIB:.1f}",
    ]


def run() -> None:
    header = ["Engines and nodes", "Tokens a block", "Heartbeats, of a core", "CPU a request, ms"]
    print_table([*header, "Lookup p99, ms", "Memory, GiB"], [measure(*each) for each in SET_UPS])
