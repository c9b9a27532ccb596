"""The simulation's clock, processes and network."""

import heapq
import itertools
import random
from collections import Counter, deque
from types import SimpleNamespace

import greenlet


class World:
    """A queue of timed events, and the random source of every choice. A process is a greenlet."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.injects_faults = True
        self.counts = Counter()
        self.cuts = Counter()  # How many partitions drop the packets from one host to another.
        self.slow_hosts = Counter()  # How many faults slow each host's link.
        self._events = []
        self._order = itertools.count()  # Breaks ties between events at the same time.
        self._main = greenlet.getcurrent()

    def monotonic(self):
        return self.now

    def after(self, seconds, action, *arguments):
        """Schedule a call."""
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def step(self):
        """Move the clock to the next event, and run it."""
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)

    def spawn(self, function, *arguments):
        process = greenlet.greenlet(function, self._main)
        self.after(0, process.switch, *arguments)
        return process

    def sleep(self, seconds):
        """Suspend the calling process."""
        self.after(seconds, greenlet.getcurrent().switch)
        self._main.switch()

    def wait_for(self, condition, deadline):
        """Sleep until the condition holds, or until the deadline. Returns its value."""
        pause_s = 0.002
        while not condition() and self.now < deadline:
            pause_s = min(2 * pause_s, 0.2)
            self.sleep(pause_s)
        return condition()

    def inject(self, name, chance):
        """Decide whether a fault happens now, and count it under `name` if it does."""
        happens = self.injects_faults and self.rng.random() < chance
        if happens:
            self.counts[name] += 1
        return happens

    def latency(self, *hosts):
        """The time that one message or task takes, between these hosts if any are given."""
        if self.inject("late", 0.01):
            return self.rng.uniform(0, 3)
        if any(map(self.slow_hosts.get, hosts)) and self.inject("slow", 1):
            return self.rng.uniform(0.1, 0.9)
        return 0.003 * self.rng.random()

    def carries(self, source, target):
        """Whether packets get from one host to another."""
        return not self.cuts.get((source, target))

    def connects(self, one, other):
        """Whether two hosts can reach each other."""
        return self.carries(one, other) and self.carries(other, one)


def connect(world, host, reach_master, reach_host):
    """Connect a host to the master. Returns the wire to the master, and the wire back."""
    connection = SimpleNamespace(is_broken=False)
    return (
        Wire(world, connection, (host, "master"), reach_master),
        Wire(world, connection, ("master", host), reach_host),
    )


class Wire:
    """One direction of a connection, on which sending None closes it.

    Messages arrive in order. Once the connection breaks, they are lost, and neither end is told.
    """

    def __init__(self, world, connection, hosts, deliver):
        self._world, self._connection, self._deliver = world, connection, deliver
        self._hosts = hosts  # From, and to.
        self._queue = deque()

    def send(self, message):
        self._connection.is_broken |= self._world.inject("lost", 0.003)
        if not self._connection.is_broken:
            self._queue.append(message)
            if len(self._queue) == 1:
                self._world.after(self._world.latency(*self._hosts), self._arrive)

    def _arrive(self):
        if not self._world.carries(*self._hosts):
            self._world.after(0.25, self._arrive)
            return
        message = self._queue.popleft()
        if self._queue:
            self._world.after(self._world.latency(*self._hosts), self._arrive)
        self._deliver(message)
