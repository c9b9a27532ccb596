"""One run: a storm of faults under load, then a calm in which everything must be right again."""

import contextlib
from unittest import mock

from kvpool_client import PoolUnavailable, PutOutcome
from kvpool_client._common.protocol.constants import COPY_S
from kvpool_client._common.protocol.keys import make_namespace, pack_keys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.checks import NotFound
from kvpool_server.master.admin import purges
from kvpool_server.master.observe.stats import Stats
from system.simulation.agent import make_agent, patches
from system.simulation.master import Master
from system.simulation.node import Segment
from system.simulation.oracle import Oracle, Purge
from system.simulation.world import World

HOSTS, NAMESPACES, STORM_S = ("a", "b", "c"), ("one", "two"), 15
PROMPTS = [["root", *(f"{prompt}.{i}" for i in range(5))] for prompt in range(6)]


def run(seed):
    """Returns counts of what happened."""
    cluster = Cluster(seed)
    with contextlib.ExitStack() as stack:
        for patch in (*patches(cluster), mock.patch.object(purges, "MAX_PURGES", cluster.history)):
            stack.enter_context(patch)
        story = cluster.world.spawn(cluster.story)
        while not story.dead:
            cluster.world.step()
            for master in cluster.masters:
                if master.is_dirty:
                    master.is_dirty = False
                    master.core.table.audit()
    return cluster.world.counts


class Cluster:
    def __init__(self, seed):
        self.world = world = World(seed)
        self._rng = rng = world.rng
        self._oracle = Oracle(world)
        # A short record of purges, or else masters whose clocks disagree.
        self.history, self._skew_s = rng.choice([(2, 0), (purges.MAX_PURGES, 9)])
        self.masters = [Master(world, 1)]
        self._segments = []
        for host in HOSTS:
            size_bytes, is_durable = rng.choice([32_000, 64_000, 128_000]), rng.random() < 0.5
            self._segments.append(Segment(self, host, size_bytes, False, is_durable))
            if rng.random() < 0.4:
                self._segments.append(Segment(self, host, 4096 * rng.randint(8, 48), True, True))

    def any_master(self):
        return self._rng.choice([m for m in self.masters if m.is_running] or self.masters)

    def reach(self, host, segment_id):
        for segment in self._segments:
            if segment.lendable and segment.lendable.node.segment_id == segment_id:
                return segment if self.world.connects(host, segment.host) else None

    def story(self):
        world = self.world
        for segment in self._segments:
            segment.start()
        workers = [world.spawn(self._work, host) for host in HOSTS]
        faults = [self._replace_master, self._restart_node, self._cut, self._purge, self._drain]
        faults += [self._replace_master, self._purge, self._cut, self._rot]
        while world.now < STORM_S:
            world.sleep(self._rng.expovariate(1.0))
            workers.append(world.spawn(self._rng.choice(faults)))
        world.is_stormy = False
        assert world.wait_for(lambda: all(w.dead for w in workers), world.now + 60), "a call hangs"
        world.sleep(COPY_S)
        self._check_calm()

    # Load.

    def _work(self, host):
        agents = {name: make_agent(host, name) for name in NAMESPACES}
        while self.world.is_stormy:
            self.world.sleep(self._rng.expovariate(5))
            namespace = self._rng.choice(NAMESPACES)
            keys = PROMPTS[int(len(PROMPTS) * self._rng.random() ** 2)][: self._rng.randint(1, 6)]
            call = self._put if self._rng.random() < 0.4 else self._get
            with contextlib.suppress(PoolUnavailable):
                call(agents[namespace], namespace, keys)

    def _put(self, agent, namespace, keys):
        offer, values = self._oracle.offer(namespace, keys)
        try:
            return agent.put(keys, values)
        finally:
            offer.ended_at = self.world.now

    def _get(self, agent, namespace, keys):
        into, began_at = [bytearray(b"x" * self._oracle.size(key)) for key in keys], self.world.now
        hits = agent.get(keys, into)
        for key, is_hit, value in zip(keys, hits, into, strict=True):
            self._oracle.check(namespace, key, is_hit, value, began_at, agent._transfers.located)
        return hits

    # Faults.

    def _replace_master(self):
        old = self.masters[-1]
        if not old.is_running:
            return
        if self.world.mishap("two leaders", 0.2):  # Its clock stood still, so it goes on.
            self.masters.append(Master(self.world, old.core.term + 1))
            self.world.sleep(self._rng.uniform(1, 6))
            return self._retire(old)
        self._retire(old)
        self.world.sleep(self._rng.uniform(0, 1.5))
        self.masters.append(Master(self.world, old.core.term + 1))

    def _retire(self, master):
        master.stop(says_goodbye=self._rng.random() < 0.7)
        status = Stats(master.core).document()
        self.world.counts.update(status["copied_bytes"], checksum=status["failures"]["checksum"])
        self.world.counts.update(recovered=status["recovered_blocks"], evicted=status["evictions"])

    def _restart_node(self):
        host = self._rng.choice(HOSTS)
        segments = {s: s.lendable for s in self._segments if s.host == host and s.lendable}
        for segment, lendable in segments.items() if self._rng.random() < 0.4 else ():
            lendable.is_leaving, deadline = True, self.world.now + 2
            self.world.wait_for(lambda s=segment: s.stream and s.stream.lending.may_leave, deadline)
        segments = [
            segment for segment, lendable in segments.items() if segment.lendable is lendable
        ]
        for segment in segments:
            segment.kill()
        self.world.sleep(self._rng.uniform(0, 4))
        for segment in segments:
            segment.start()

    def _cut(self):
        ends = self._rng.sample([*HOSTS, "master"], 2)
        self.world.cuts.add(cut := self._rng.choice([ends[0], frozenset(ends)]))
        self.world.sleep(self._rng.uniform(0.2, 5))
        self.world.cuts.discard(cut)

    def _rot(self):
        memory = self._rng.choice(self._segments).storage.memory
        memory[self._rng.randrange(len(memory))] ^= 1

    def _drain(self):
        master, request = self.masters[-1], pb.DrainRequest(node=self._rng.choice(HOSTS))

        def is_settled():
            master.stir()
            return not master.is_running or master.core.drains.ask(request).settled

        with contextlib.suppress(NotFound):
            self.world.wait_for(is_settled, self.world.now + 3)
            request.undo = True
            is_settled()

    def _purge(self, namespace=None):
        keys = [] if namespace or self._rng.random() < 0.5 else self._rng.choice(PROMPTS)[:3]
        master, world = self.masters[-1], self.world
        purge = Purge(namespace or self._rng.choice(NAMESPACES), keys, master, world.now)
        if not master.is_running:
            return
        namespace_id = make_namespace({"name": purge.namespace}).id
        request = pb.PurgeRequest(namespace_id=namespace_id, keys=pack_keys(keys))
        clock_s = 100 + world.now + self._skew_s * self._rng.uniform(-1, 1)
        number = master.core.purge(request, int(1e9 * clock_s))
        self._oracle.begin(purge, number)
        master.stir()
        world.wait_for(
            lambda: not master.is_running or master.core.is_recorded(number), world.now + 9
        )
        if master.is_running and master.core.is_recorded(number):
            purge.acknowledged_at = world.now
            unrecorded = master.core.lenders.unrecorded(number)
            for lender in master.core.lenders.all():
                if lender not in unrecorded:
                    master.lenders[lender][1].purges.add(purge)

    # The calm.

    def _check_calm(self):
        world, keys = self.world, sorted({key for prompt in PROMPTS for key in prompt})
        agents = {name: make_agent("elsewhere", name) for name in NAMESPACES}
        present = {name: agent.exists(keys) for name, agent in agents.items()}
        self._replace_master()
        world.sleep(5)
        for name, agent in agents.items():
            # A disk that is too small may have made way for what only memory held.
            is_same = agent.exists(keys) == present[name]
            is_churned = self.masters[-1].core.table.move_totals.disk_evictions
            assert is_same or is_churned, "a restart in the calm changed the contents"
        for name, agent in agents.items():
            self._get(agent, name, keys)

        fresh = ["fresh", "fresher"]
        assert self._put(agents["one"], "one", fresh) == [PutOutcome.STORED] * 2, "puts still fail"
        assert all(self._get(make_agent("a", "one"), "one", fresh)), "hits did not return"

        for name in NAMESPACES:
            self._purge(name)
        world.sleep(0.5)
        core = self.masters[-1].core
        status = Stats(core).document()
        assert len(core.nodes.members) == len(self._segments), "a segment did not come back"
        assert not core.table.entries + status["used_bytes"] + status["disk_used_bytes"], "a leak"
        for segment in self._segments:
            assert not [*segment.lendable.ledger.inventory()], "a ledger keeps a freed block"
        self._retire(self.masters[-1])
