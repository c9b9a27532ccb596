"""Derives a run's faults from its seed. They come in bursts, which are called storms."""

import itertools
import random
from typing import NamedTuple

from .cluster import AGENTS, HOSTS, MASTERS, NODES, WORKERS

STORM_S = 50
_GAP_S = 2.0
# One of each role is never ended, so that a leak has the whole run in which to show.
SPARED = ("master-1", "node-1", "agent-1", "agent-3")
_PROCESSES = ("etcd", *MASTERS, *NODES, *AGENTS)
_LINKS = [
    *itertools.product(MASTERS, ("etcd", *WORKERS)),
    *itertools.combinations(WORKERS, 2),
]
_TARGETS = {
    "kill": [(name,) for name in _PROCESSES if name not in SPARED],
    "terminate": [(name,) for name in (*MASTERS, *NODES) if name not in SPARED],
    "freeze": [(name,) for name in _PROCESSES],
    "unplug": [(host,) for host in HOSTS],
    "cut": [*_LINKS, *(link[::-1] for link in _LINKS)],
    "block": [(host,) for host in WORKERS],
    "slow": [(host,) for host in WORKERS],
    "overload": [("the masters",)],
    "drain": [(host,) for host in WORKERS],
    "purge": [("the hottest prompts",)],
}
# A kind that is listed more than once is chosen more often.
_KINDS = (*_TARGETS, "kill", "kill", "freeze", "freeze", "unplug", "cut")


class Fault(NamedTuple):
    """One fault, with its times counted from the start of its storm."""

    start_s: float
    end_s: float
    kind: str
    target: tuple[str, ...]


def plan(seed, seconds):
    """Returns storms that last `seconds` in all. Each is a list of faults, which may overlap."""
    rng = random.Random(seed)
    count = max(2, round(seconds / STORM_S))
    kinds = _shuffled_forever(rng, _KINDS)
    targets = {kind: _shuffled_forever(rng, _TARGETS[kind]) for kind in _TARGETS}
    storms = [[] for _ in range(count)]
    storm_s = seconds / count
    for faults in storms:
        start_s = 0.0
        while start_s < storm_s:
            kind = next(kinds)
            target = next(targets[kind])
            # Most end near some timeout. A few outlast the 30 s for which a silent node is kept.
            length_s = 35 if rng.random() < 0.04 else rng.uniform(0.1, 6)
            if not any(fault.target == target and fault.end_s >= start_s for fault in faults):
                faults.append(Fault(start_s, min(start_s + length_s, storm_s), kind, target))
            start_s += rng.uniform(0, 2 * _GAP_S)
    return storms


def _shuffled_forever(rng, items):
    """Yields the items in random order, each once before any is repeated."""
    while True:
        yield from rng.sample(items, len(items))
