"""Measures a writer's puts into a full pool, before and after one node of four falls sick.

The kernel's traffic control shapes the packets of that node's data port. The node's heartbeats are
not touched, so only the writer can notice.
"""

import itertools
import subprocess
import time
from collections import Counter

import numpy as np
from support.pool import free_port

from benchmarks.harness import KIB, kvpool_cluster, print_table
from kvpool_client import Agent, PutOutcome

NODES = 4
VALUES = [np.ones(256 * KIB, np.uint8)] * 16
HEALTHY_S = 4
NOTICE_S = 5  # The time that the pool has to notice the fault.
SICK_S = 10
LONGEST_RETURN_S = 40
FAULTS = ("unreachable", "10 times slower", "10 times slower, for puts only")
_numbers = itertools.count()


def tc(command: str) -> None:
    subprocess.run(["tc", *command.split()], check=True)


def inject(fault: str, port: int, healthy_bytes_per_s: float) -> None:
    tc("qdisc add dev lo root handle 1: htb")
    shape = f"rate {healthy_bytes_per_s / 10:.0f}bps quantum 65536 burst 256k cburst 256k"
    tc(f"class add dev lo parent 1: classid 1:1 htb {shape}")
    if fault == "unreachable":
        tc("qdisc add dev lo parent 1:1 pfifo limit 0")
    for side in ("dport",) if "puts only" in fault else ("dport", "sport"):
        tc(f"filter add dev lo parent 1: protocol ip u32 match ip {side} {port} 0xffff flowid 1:1")


def put_for(agent: Agent, seconds: float) -> tuple[float, float]:
    """Returns the share of the puts that were stored, and the bytes stored a second."""
    outcomes: Counter[PutOutcome] = Counter()
    started = time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        number = next(_numbers)
        outcomes.update(agent.put([f"{number} {i}" for i in range(len(VALUES))], VALUES))
    stored = outcomes[PutOutcome.STORED]
    return stored / outcomes.total(), stored * VALUES[0].nbytes / elapsed


def measure(fault: str) -> tuple[str, ...]:
    with kvpool_cluster() as cluster:
        master, port = cluster.master(), free_port()
        for _ in range(NODES - 1):
            cluster.node(master, "256MB")
        sick = cluster.node(master, "256MB", "--data-listen", f"127.0.0.1:{port}")

        def state() -> str:
            return next(n["state"] for n in master.status()["nodes"] if n["name"] == sick.name)

        with Agent(master.address, shared_memory=False) as agent:
            while not master.status()["evictions"]:
                put_for(agent, 1)
            _, healthy_rate = put_for(agent, HEALTHY_S)
            inject(fault, port, healthy_rate)
            injected = time.monotonic()
            put_for(agent, NOTICE_S)
            late_s = time.monotonic() - injected - NOTICE_S  # The last put may have ended late.
            share, rate = put_for(agent, SICK_S)
            rate *= SICK_S / (SICK_S + late_s)
            shown = state()
            tc("qdisc del dev lo root")
            healed = time.monotonic()
            while state() != "up" and time.monotonic() < healed + LONGEST_RETURN_S:
                put_for(agent, 0.2)
            returned = f"{time.monotonic() - healed:.1f}" if state() == "up" else "never"
    return fault, f"{share:.1%}", f"{rate / healthy_rate:.2f}", shown, returned


def run() -> None:
    header = ("The node is", "Puts stored", "Of the healthy rate", "Shown as", "Back after, s")
    print_table(header, [measure(fault) for fault in FAULTS])
