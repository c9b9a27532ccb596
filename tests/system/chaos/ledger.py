"""What the agents say of their calls, and the promises that those break."""

import json
import threading
import time
from collections import Counter

from .load import THREADS, TIMEOUT_S

# A get or a put asks the master, moves bytes and asks again, and each has its own timeout.
DEADLINES_S = {"match_prefix": TIMEOUT_S, "get": 3 * TIMEOUT_S, "put": 3 * TIMEOUT_S}
SCHEDULING_S = 0.5  # What a busy host may add.


class Ledger:
    def __init__(self):
        self.problems = []
        self.counts = Counter()
        self.longest_s = dict.fromkeys(DEADLINES_S, 0.0)
        self._calls = {}  # Those under way, by agent and thread.
        self._streaks = Counter()  # Prompts served in a row, likewise.
        self._lock = threading.Lock()

    def hear(self, agent, line):
        news = json.loads(line)
        caller = (agent, news["thread"])
        with self._lock:
            if "begins" in news:
                self._calls[caller] = (news["begins"], news["at"])
            if "ends" in news:
                self.counts["calls"] += 1
                self._time(agent, *self._calls.pop(caller), news["at"])
            if "served" in news:
                self.counts["served" if news["served"] else "unserved"] += 1
                self._streaks[caller] = self._streaks[caller] + 1 if news["served"] else 0
            if news.get("wrong"):
                self.problems.append(f"{agent.name} got wrong bytes in {news['wrong']} blocks")
            self.counts.update({name: news.get(name, 0) for name in ("reused", "read_back")})

    def close_calls(self, agent):
        """For an agent that was killed: a call that hung has no end of its own."""
        with self._lock:
            for caller in [caller for caller in self._calls if caller[0] is agent]:
                self._time(agent, *self._calls.pop(caller), time.monotonic())

    def restart_streaks(self):
        with self._lock:
            self._streaks.clear()

    def shortest_streak(self, agents):
        with self._lock:
            return min(self._streaks[agent, str(n)] for agent in agents for n in range(THREADS))

    def _time(self, agent, call, start, end):
        seconds = agent.seconds_awake(start, end)
        self.longest_s[call] = max(self.longest_s[call], seconds)
        if seconds > DEADLINES_S[call] + SCHEDULING_S:
            self.problems.append(f"a {call} of {agent.name} took {seconds:.2f} s")
