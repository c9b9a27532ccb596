"""Time, processes and the network."""

import heapq
import itertools
import random
from collections import Counter, deque
from types import SimpleNamespace

import greenlet


class World:
    def __init__(self, seed):
        self.rng, self.now = random.Random(seed), 0.0
        self.is_stormy = True
        self.counts = Counter()
        self.cuts = set()  # Of one host, or between a pair.
        self._events, self._order = [], itertools.count()
        self._main = greenlet.getcurrent()

    def monotonic(self):
        return self.now

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def step(self):
        self.now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)

    def spawn(self, function, *arguments):
        process = greenlet.greenlet(function, self._main)
        self.after(0, process.switch, *arguments)
        return process

    def sleep(self, seconds):
        self.after(seconds, greenlet.getcurrent().switch)
        self._main.switch()

    def wait_for(self, condition, deadline):
        pause = 0.002
        while not condition() and self.now < deadline:
            self.sleep(pause := min(2 * pause, 0.2))
        return condition()

    def mishap(self, name, chance):
        happens = self.is_stormy and self.rng.random() < chance
        self.counts[name] += happens
        return happens

    def latency(self):
        return self.rng.uniform(0, 3) if self.mishap("late", 0.01) else self.rng.uniform(0, 0.003)

    def connects(self, one, other):
        return not self.cuts & {one, other, frozenset((one, other))}


def connect(world, host, reach_master, reach_host):
    """A connection to the master, as a wire each way."""
    link = SimpleNamespace(hosts=(host, "master"), is_broken=False)
    return Wire(world, link, reach_master), Wire(world, link, reach_host)


class Wire:
    """Messages arrive in order, until the connection breaks in silence. None is their end."""

    def __init__(self, world, link, deliver):
        self._world, self._link, self._deliver = world, link, deliver
        self._queue = deque()

    def send(self, message):
        self._link.is_broken |= self._world.mishap("lost", 0.003)
        if not self._link.is_broken:
            self._queue.append(message)
            if len(self._queue) == 1:
                self._world.after(self._world.latency(), self._arrive)

    def _arrive(self):
        if not self._world.connects(*self._link.hosts):
            self._world.after(0.25, self._arrive)
            return
        message = self._queue.popleft()
        if self._queue:
            self._world.after(self._world.latency(), self._arrive)
        self._deliver(message)
