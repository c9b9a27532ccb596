"""Checks the calls that the agents report, for wrong bytes and for missed deadlines."""

import json
import threading
import time
from collections import Counter

from .load import THREADS, TIMEOUT_S

# A get or a put asks the master, moves bytes and asks again, and each has its own timeout.
DEADLINES_S = {"match_prefix": TIMEOUT_S, "get": 3 * TIMEOUT_S, "put": 3 * TIMEOUT_S}
SCHEDULING_S = 0.5  # What a busy host may add.


class CallChecker:
    """Collects every agent's reports. `problems` describes each promise that was broken."""

    def __init__(self):
        self.problems = []
        self.counts = Counter()
        self.longest_s = dict.fromkeys(DEADLINES_S, 0.0)
        self._calls = {}  # Calls in progress, by agent and thread.
        self._streaks = Counter()  # Prompts served in a row, by agent and thread.
        self._lock = threading.Lock()

    def on_report(self, agent, line):
        """Takes one line that load.py printed in the process `agent`."""
        report = json.loads(line)
        caller = (agent, report["thread"])
        with self._lock:
            if "begins" in report:
                self._calls[caller] = (report["begins"], report["at"])
            if "ends" in report:
                self.counts["calls"] += 1
                self._check_duration(agent, *self._calls.pop(caller), report["at"])
            if "served" in report:
                self.counts["served" if report["served"] else "unserved"] += 1
                self._streaks[caller] = self._streaks[caller] + 1 if report["served"] else 0
            if report.get("wrong"):
                self.problems.append(f"{agent.name} got wrong bytes in {report['wrong']} blocks")
            self.counts.update({name: report.get(name, 0) for name in ("reused", "read_back")})

    def end_open_calls(self, agent):
        """Checks the calls of a killed agent as if they ended now, so that a hung call is seen."""
        with self._lock:
            for caller in [caller for caller in self._calls if caller[0] is agent]:
                self._check_duration(agent, *self._calls.pop(caller), time.monotonic())

    def restart_streaks(self):
        with self._lock:
            self._streaks.clear()

    def shortest_streak(self, agents):
        """Returns the fewest prompts in a row that any thread of these agents has served."""
        with self._lock:
            return min(self._streaks[agent, str(n)] for agent in agents for n in range(THREADS))

    def _check_duration(self, agent, call, start, end):
        seconds = agent.seconds_awake(start, end)
        self.longest_s[call] = max(self.longest_s[call], seconds)
        if seconds > DEADLINES_S[call] + SCHEDULING_S:
            self.problems.append(f"a {call} of {agent.name} took {seconds:.2f} s")
