"""Runs the storms of faults. After each one the faults stop, and the pool must recover."""

import json
import time
from collections import Counter
from datetime import datetime

from kvpool_client._common.protocol.wire import PROBE_S

from . import growth
from .checker import DEADLINES_S, CallChecker
from .cluster import SEGMENTS, Cluster
from .plan import plan

START_S = 60  # The most that the pool may take to start.
RECOVERY_S = 20  # The most that it may take to recover after a storm.
STREAK = 20  # Prompts that each thread of each agent must serve in a row.
_NOTICED = ("slow", "unreachable", "silent", "lost", "overloaded")  # As the masters log them.


class Run:
    """One chaos run, with its pool and what has been observed so far."""

    def __init__(self, folder, protocol, seed):
        self._folder, self._seed = folder, seed
        self._checker = CallChecker()
        self._problems = self._checker.problems
        self._cluster = Cluster(folder, protocol, seed, self._checker)
        self._faults, self._paths = Counter(), set()
        self._recoveries_s, self._samples = [], []
        self._has_evicted = False

    def play(self, seconds):
        """Injects faults for `seconds` in all, and returns the promises that were broken."""
        try:
            self._recover(START_S)
            for faults in plan(self._seed, seconds):
                self._storm(faults)
                self._recoveries_s.append(self._recover(RECOVERY_S))
                # A connection whose reset was lost stays until its next probe.
                time.sleep(max(0, PROBE_S + 1 - self._recoveries_s[-1]))
                self._sample()
        except AssertionError as error:
            self._problems.append(str(error))
        else:
            self._problems += growth.leaks(self._samples)
            self._problems += [f"no get came by {p}" for p in {"shm", "tcp", "disk"} - self._paths]
            if not self._checker.counts["reused"]:
                self._problems.append("no block was reused")
            if not self._has_evicted:
                self._problems.append("the pool was never full")
        finally:
            self._cluster.close()
        for log in self._folder.glob("*.log"):
            if b"Traceback" in log.read_bytes():
                self._problems.append(f"{log.name} has a traceback")
        return self._problems

    def describe(self):
        """Yields the lines of the run's summary."""
        counts, longest_s = self._checker.counts, self._checker.longest_s
        yield "Faults    " + ", ".join(f"{n} {kind}" for kind, n in sorted(self._faults.items()))
        yield f"Prompts   {counts['served']:,} served, {counts['unserved']:,} not"
        yield (
            f"Hits      {counts['reused']:,} blocks reused and {counts['read_back']:,} read back, "
            f"by {', '.join(sorted(self._paths))}"
        )
        slowest = (f"{call} {longest_s[call]:.2f} of {s:g} s" for call, s in DEADLINES_S.items())
        yield f"Calls     {counts['calls']:,}; the longest {', '.join(slowest)}"
        logs = b"".join(log.read_bytes() for log in self._folder.glob("master-*.log"))
        noticed = (f"{logs.count(f'is {state}'.encode())} {state}" for state in _NOTICED)
        yield f"Noticed   {', '.join(noticed)}"
        if self._samples:
            yield f"Recovery  {min(self._recoveries_s):.1f} to {max(self._recoveries_s):.1f} s"
            levels = growth.early_and_late(self._samples)
            for name in dict.fromkeys(name for name, _ in levels):
                cells = ("{:4.0f} ->{:4.0f} {}".format(*levels[name, m], m) for m in growth.SLACK)
                yield f"{name:17}{'  '.join(cells)}"

    def _storm(self, faults):
        events = [(fault.start_s, fault, self._cluster.begin) for fault in faults]
        events += [(fault.end_s, fault, self._cluster.end) for fault in faults]
        started = time.monotonic()
        for at_s, fault, act in sorted(events, key=lambda event: event[0]):
            time.sleep(max(0, started + at_s - time.monotonic()))
            self._stop_on_problem()
            self._log_event(" ".join((act.__name__, fault.kind, *fault.target)))
            act(fault)
        self._faults.update(fault.kind for fault in faults)
        self._cluster.end_commands()

    def _recover(self, limit_s):
        """Returns the seconds until every segment is back and every agent is served again."""
        started, checker = time.monotonic(), self._checker
        checker.restart_streaks()
        while True:
            time.sleep(0.25)
            self._stop_on_problem()
            segments_up = self._count_segments()
            streak = checker.shortest_streak(self._cluster.agents)
            seconds = time.monotonic() - started
            if segments_up == SEGMENTS and streak >= STREAK:
                return seconds
            assert seconds < limit_s, (
                f"no recovery in {limit_s} s: {segments_up} of {SEGMENTS} segments are lent, "
                f"and one caller was served only {streak} times in a row"
            )

    def _count_segments(self):
        """Returns how many segments are back. It also notes what has run, and undoes drains."""
        if not (status := self._cluster.status()):
            return 0
        gets = (row for row in status["transfers"] if row["direction"] == "get")
        self._paths |= {row["path"] for row in gets if row["moved_bytes"]}
        self._has_evicted |= bool(status["evictions"])
        for node in status["nodes"]:
            if node["draining"]:
                self._cluster.reopen(node["name"])
        states = [row["state"] for row in status["nodes"] + status["disks"]]
        # A slow node is in the pool, and is tried again only after a pause that can be long.
        return states.count("up") + states.count("slow") - states.count("lost")

    def _sample(self):
        self._stop_on_problem()
        self._count_segments()
        self._samples.append(self._cluster.usage())
        self._log_event(f"calm {json.dumps(self._samples[-1])}")
        print(
            f"Storm {len(self._samples)}: recovered in {self._recoveries_s[-1]:.1f} s", flush=True
        )

    def _stop_on_problem(self):
        """Stops at the first problem, so that the logs end with its cause."""
        for process in self._cluster.processes.values():
            assert not process.crashed, f"{process.name} ended by itself"
        assert not self._problems, "the run was cut short"

    def _log_event(self, text):
        with (self._folder / "faults.log").open("a") as log:
            print(f"{datetime.now():%F %T,%f}"[:-3], text, file=log)
