"""What the gRPC shell does for a real core."""

import itertools

from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.cluster.nodes import TICK_S
from kvpool_server.master.core import Core


class Master:
    def __init__(self, world, term):
        self._world, rng = world, world.rng
        caps = Caps(rng.choice([0, 20_000]), rng.choice([0, 0, 60_000]))
        self.core = Core(world.monotonic, rng.getrandbits(64), rng.choice(EVICTIONS), caps, term)
        self.is_running = True
        self.streams = itertools.count(1)
        self.lenders = {}  # The wire to each, and its segment's storage.
        self.greetings = []  # When, and the purges that the segment had recorded by then.
        self.is_dirty = self._is_stirred = False
        world.after(TICK_S, self._tick)

    def stop(self, says_goodbye):
        self.is_running = False
        for wire, _ in self.lenders.values() if says_goodbye else ():
            wire.send(None)

    def greet(self, greeting, wire, storage, recorded):
        lender = self.core.lenders.greet(greeting)
        self.lenders[lender] = (wire, storage)
        self.greetings.append((self._world.now, recorded))
        self.stir()
        return lender

    def hear(self, lender, message):
        if message is None:
            self.core.nodes.remove(lender.member)
        else:
            self.core.lenders.receive(lender, message)
        if message != pb.LendRequest():
            self.stir()

    def stir(self):
        self.is_dirty = True
        if not self._is_stirred:
            self._is_stirred = True
            self._world.after(self._world.rng.uniform(0, 0.02), self._send_orders)

    def _tick(self):
        if self.is_running:
            self.core.tick()
            self._send_orders()
            self._world.after(TICK_S, self._tick)

    def _send_orders(self):
        self._is_stirred, self.is_dirty, lenders = False, True, self.core.lenders
        if not self.is_running:
            return
        lenders.work()
        for lender, (wire, _) in list(self.lenders.items()):
            if not self.core.nodes.has(lender.member):
                wire.send(None)
                del self.lenders[lender]
            elif lenders.has_orders(lender):
                wire.send(lenders.take_orders(lender))
        if self.core.table.has_work:
            self.stir()
