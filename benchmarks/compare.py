"""Runs the hot paths of the checkout and of another commit in turns, and lists what got slower.

Each side has its own build of kvpool, for its clients and for its daemons.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support.commits import daemon_options, python_of

from benchmarks import index, load, transfers
from benchmarks.harness import Remote, kvpool_cluster, print_table, ratio_with_quartiles

ROUNDS = 9
# A measure is listed if it is this many times as slow in the median, and slower in most rounds.
LEAST_SLOWDOWN = 1.05

Costs = dict[str, float]  # By the measure's name and unit. Less is better.
Round = Callable[[int], Costs]  # It takes the round's number.


class Change(NamedTuple):
    """One measure, in each round."""

    name: str
    ours: Sequence[float]
    theirs: Sequence[float]

    @property
    def quartiles(self) -> list[float]:
        """Of the rounds' own ratios. Above 1, the checkout is slower."""
        return [*np.percentile(np.divide(self.ours, self.theirs), [25, 50, 75])]

    @property
    def is_slower(self) -> bool:
        lower, median, _ = self.quartiles
        return bool(median >= LEAST_SLOWDOWN and lower > 1)


@contextlib.contextmanager
def transfer_rounds(python: Path | None) -> Iterator[Round]:
    with kvpool_cluster() as cluster, contextlib.ExitStack() as stack:
        pool = cluster.serve(transfers.SEGMENT_BYTES, **daemon_options(python))
        near, far = (
            stack.enter_context(Remote(transfers.Kvpool, pool.address, shares, python=python))
            for shares in (True, False)
        )
        cases = [("Same host", near, transfers.LARGE), ("Same host", near, transfers.SMALL)]
        cases += [("TCP", far, transfers.LARGE)]

        def one_round(number: int) -> Costs:
            costs = {}
            for case, (path, agent, shape) in enumerate(cases):
                rates = agent.call("round", shape, number * len(cases) + case)
                for direction, gb_per_s in zip(("put", "get"), rates, strict=True):
                    costs[f"{path}, {shape.name}: {direction}, ms a GB"] = 1e3 / gb_per_s
            return costs

        yield one_round


@contextlib.contextmanager
def index_rounds(python: Path | None) -> Iterator[Round]:
    with kvpool_cluster() as cluster:
        master = cluster.master(**daemon_options(python))
        cluster.node(master, index.SEGMENT_BYTES, **daemon_options(python))
        with Remote(index.Kvpool, master.address, python=python) as agent:

            def one_round(number: int) -> Costs:
                costs = {"Small puts, µs a key": 1e6 / agent.call("put_more")}
                for count in index.LOOKUP_KEYS:
                    costs[f"Lookup of {count:,}, µs"] = 1e6 * agent.call("look_up", count)
                return costs

            yield one_round


@contextlib.contextmanager
def load_rounds(python: Path | None) -> Iterator[Round]:
    with load.loaded_master(python) as (engines, _):
        engines.call("fill")

        def one_round(number: int) -> Costs:
            trial = engines.call("trial", load.RATE, load.SECONDS / 4)
            return {
                "Under load: the master's CPU for a request, ms": trial.cpu_ms,
                "Under load: median lookup, ms": trial.lookup_median_ms,
            }

        yield one_round


def take_turns(ours: Round, theirs: Round) -> list[Change]:
    """The sides go first in turn. The first round only warms pages and connections."""
    costs: dict[Round, list[Costs]] = {ours: [], theirs: []}
    for number in range(1 + ROUNDS):
        for side in (ours, theirs) if number % 2 else (theirs, ours):
            costs[side].append(side(number))
    return [
        Change(name, *([each[name] for each in costs[side][1:]] for side in (ours, theirs)))
        for name in costs[ours][0]
    ]


def report(changes: list[Change], commit: str) -> None:
    rows = [
        (
            change.name,
            *(f"{np.median(costs):,.2f}" for costs in (change.ours, change.theirs)),
            ratio_with_quartiles(change.ours, change.theirs),
        )
        for change in changes
    ]
    print_table(("Measure", "The checkout", commit, "The checkout's, times"), rows)
    slower = [change for change in changes if change.is_slower]
    print(f"\nSlower than {commit}:" if slower else f"\nNothing is slower than {commit}.")
    for change in slower:
        print(f"- {change.name.rpartition(',')[0]}, by {change.quartiles[1] - 1:.0%}")


def run(commit: str) -> None:
    changes = []
    for rounds in (transfer_rounds, index_rounds, load_rounds):
        with rounds(None) as ours, rounds(python_of(commit)) as theirs:
            changes += take_turns(ours, theirs)
    report(changes, commit)
