"""One run of the simulation: random faults under load, then checks that the pool has recovered."""

import contextlib

from kvpool_client import PoolUnavailable, PutOutcome
from kvpool_client._common.protocol.constants import COPY_S
from kvpool_client._common.protocol.keys import make_namespace, pack_keys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.admin.purges import MAX_PURGES
from kvpool_server.master.checks import NotFound
from kvpool_server.master.status import MasterStatus
from system.simulation.agent import make_agent, patches, tenant_of
from system.simulation.master import TENANT, Master
from system.simulation.node import Segment
from system.simulation.oracle import Oracle, Purge
from system.simulation.world import World

HOSTS = ("a", "b", "c")
NAMESPACES = ("one", "two", "tagged")
TAGS = ("x", "y")  # Each put to the last namespace has one.
OWN_TAGS = {"0": "x", "1": "y", "2": "x"}  # These prompts are only ever put with one.
FILLER = "filler"
MEMORY_BYTES = (32_000, 64_000, 128_000)
FAULTS_S = 15  # For how long faults are injected.
PROMPTS = [["root", *(f"{prompt}.{i}" for i in range(5))] for prompt in range(6)]


def run(seed, **core_options):
    """Run one seed, and return counts of what happened. Each master's Core gets the options."""
    cluster = Cluster(seed, core_options)
    with contextlib.ExitStack() as stack:
        for patch in patches(cluster):
            stack.enter_context(patch)
        scenario = cluster.world.spawn(cluster.scenario)
        while not scenario.dead:
            cluster.world.step()
            for master in cluster.masters:
                if master.needs_audit:
                    master.needs_audit = False
                    master.core.table.audit()
    return cluster.world.counts


class Cluster:
    """The masters, segments and agents of one run, and the faults that are injected into them."""

    def __init__(self, seed, core_options):
        self.world = world = World(seed)
        self._rng = rng = world.rng
        self.oracle = Oracle(world)
        # A run has either a short record of purges, or masters whose clocks disagree.
        max_purges, self._skew_s = rng.choice([(2, 0), (MAX_PURGES, 9)])
        self._core_options = {"max_purges": max_purges, **core_options}
        self.masters = []
        self._start_master(term=1)
        self._segments = []
        for host in HOSTS:
            size_bytes, is_durable = rng.choice(MEMORY_BYTES), rng.random() < 0.5
            self._segments.append(
                Segment(self, host, size_bytes, is_disk=False, is_durable=is_durable)
            )
            if rng.random() < 0.4:
                disk_bytes = 4096 * rng.randint(8, 48)
                self._segments.append(
                    Segment(self, host, disk_bytes, is_disk=True, is_durable=True)
                )

    def any_master(self):
        return self._rng.choice([m for m in self.masters if m.is_running] or self.masters)

    def find(self, segment_id):
        """The running segment with this id, or None."""
        for segment in self._segments:
            if segment.lent_segment and segment.lent_segment.node.segment_id == segment_id:
                return segment

    def reach(self, host, segment_id):
        """The same, or None if `host` cannot reach it."""
        segment = self.find(segment_id)
        return segment if segment and self.world.connects(host, segment.host) else None

    def scenario(self):
        """The main process: it injects faults under load, then stops them and checks the pool."""
        world = self.world
        world.injects_faults = False
        for segment in self._segments:
            segment.start()
        self._fill()
        world.injects_faults = True
        end_s = world.now + FAULTS_S
        processes = [world.spawn(self._put_and_get, host) for host in HOSTS]
        faults = [
            self._replace_master,
            self._restart_node,
            self._partition,
            self._purge,
            self._drain,
        ]
        faults += [self._replace_master, self._purge, self._partition, self._flip_a_bit]
        faults += [self._slow_a_link, self._overload, self._purge_a_tag, self._set_quota]
        while world.now < end_s:
            world.sleep(self._rng.expovariate(1.2))
            processes.append(world.spawn(self._rng.choice(faults)))
        world.injects_faults = False
        assert world.wait_for(lambda: all(p.dead for p in processes), world.now + 60), (
            "a call hangs"
        )
        world.sleep(COPY_S)
        self._check_recovery()

    # Load.

    def _fill(self):
        """Stores more than the memory holds, in a namespace that only the last purge removes."""
        self.world.sleep(0.1)
        agent, value = make_agent("elsewhere", FILLER), bytes(9000)
        for number in range(len(HOSTS) * max(MEMORY_BYTES) // len(value) // 4):
            agent.put([f"{number}.{i}" for i in range(5)], [value] * 5)
            if self.masters[-1].core.table.totals.evicted_blocks:
                return
        raise AssertionError("the pool did not fill")

    def _put_and_get(self, host):
        agents = {name: make_agent(host, name) for name in NAMESPACES}
        while self.world.injects_faults:
            self.world.sleep(self._rng.expovariate(5))
            namespace = self._rng.choice(NAMESPACES)
            keys = PROMPTS[int(len(PROMPTS) * self._rng.random() ** 2)][: self._rng.randint(1, 6)]
            call = self._put if self._rng.random() < 0.4 else self._get
            with contextlib.suppress(PoolUnavailable):
                call(agents[namespace], namespace, keys)

    def _put(self, agent, namespace, keys):
        policy = {}
        if namespace == "tagged":
            tag = OWN_TAGS.get(keys[-1].partition(".")[0]) or self._rng.choice(TAGS)
            policy = {"ttl_s": self._rng.uniform(0.5, 6), "tags": [tag]}
            policy["retain_s"] = self._rng.choice([None, 3])
        put, values = self.oracle.begin_put(namespace, keys, policy)
        try:
            return agent.put(keys, values, **policy)
        finally:
            put.ended_at = self.world.now

    def _get(self, agent, namespace, keys):
        into = [bytearray(b"x" * self.oracle.size(key)) for key in keys]
        began_at = self.world.now
        hits = agent.get(keys, into)
        for key, is_hit, value in zip(keys, hits, into, strict=True):
            self.oracle.check_get(namespace, key, is_hit, value, began_at, agent._transfers.located)
        return hits

    # Faults.

    def _start_master(self, term):
        self.masters.append(Master(self.world, term, **self._core_options))

    def _replace_master(self):
        old = self.masters[-1]
        if not old.is_running:
            return
        if self.world.inject("two leaders", 0.2):
            # The old master's clock stood still, so it does not know that its term has ended.
            self._start_master(old.core.term + 1)
            self.world.sleep(self._rng.uniform(1, 6))
            return self._stop_master(old)
        self._stop_master(old)
        self.world.sleep(self._rng.uniform(0, 1.5))
        self._start_master(old.core.term + 1)

    def _stop_master(self, master):
        """Stop a master, and add its figures to the counts of the run."""
        master.stop(closes_connections=self._rng.random() < 0.7)
        status = MasterStatus(master.core).document()
        self.world.counts.update(status["copied_bytes"], checksum=status["failures"]["checksum"])
        self.world.counts.update(recovered=status["recovered_blocks"], evicted=status["evictions"])
        self.world.counts.update(expired=status["expired_blocks"])

    def _restart_node(self):
        host = self._rng.choice(HOSTS)
        segments = {s: s.lent_segment for s in self._segments if s.host == host and s.lent_segment}
        if self._rng.random() < 0.4:  # A graceful stop, which asks the master first.
            for segment, lent_segment in segments.items():
                lent_segment.is_leaving = True
                self.world.wait_for(
                    lambda s=segment: s.stream and s.stream.session_state.may_leave,
                    self.world.now + 2,
                )
        # Another fault may have restarted some of them meanwhile.
        segments = [
            segment
            for segment, lent_segment in segments.items()
            if segment.lent_segment is lent_segment
        ]
        for segment in segments:
            segment.kill()
        self.world.sleep(self._rng.uniform(0, 4))
        for segment in segments:
            segment.start()

    def _partition(self):
        """Cuts a host off from one other or from all, in one direction or in both."""
        host, *others = self._rng.sample([*HOSTS, "master"], 4)
        outward = [(host, other) for other in others[: self._rng.choice([1, 3])]]
        inward = [(other, host) for _, other in outward]
        is_one_way = self.world.inject("one-way", 0.5)
        cuts = self._rng.choice([outward, inward]) if is_one_way else outward + inward
        self.world.cuts.update(cuts)
        self.world.sleep(self._rng.uniform(0.2, 5))
        self.world.cuts.subtract(cuts)

    def _slow_a_link(self):
        host = self._rng.choice(HOSTS)
        self.world.slow_hosts[host] += 1
        self.world.sleep(self._rng.uniform(1, 5))
        self.world.slow_hosts[host] -= 1

    def _overload(self):
        master = self.masters[-1]
        master.overloads += 1
        self.world.sleep(self._rng.uniform(0.2, 3))
        master.overloads -= 1

    def _flip_a_bit(self):
        memory = self._rng.choice(self._segments).storage.memory
        memory[self._rng.randrange(len(memory))] ^= 1

    def _drain(self):
        master, request = self.masters[-1], pb.DrainRequest(node=self._rng.choice(HOSTS))

        def is_settled():
            master.notify()
            return not master.is_running or master.core.drains.apply(request).settled

        with contextlib.suppress(NotFound):
            self.world.wait_for(is_settled, self.world.now + 3)
            request.undo = True
            is_settled()

    def _set_quota(self):
        master, quota = self.masters[-1], pb.Quota(memory_bytes=self._rng.choice([20_000, 40_000]))
        master.core.quotas.apply(pb.SetQuotaRequest(tenant=TENANT, quota=quota))
        master.notify()

    def _purge_a_tag(self):
        self._purge("tagged", self._rng.choice(TAGS))

    def _purge(self, namespace=None, tag=None):
        keys = [] if namespace or self._rng.random() < 0.5 else self._rng.choice(PROMPTS)[:3]
        master, world = self.masters[-1], self.world
        purge = Purge(namespace or self._rng.choice(NAMESPACES), keys, master, world.now, tag=tag)
        if not master.is_running:
            return
        fields = {"name": purge.namespace} | (
            {"tenant_id": TENANT} if tenant_of(purge.namespace) else {}
        )
        request = pb.PurgeRequest(namespace_id=make_namespace(fields).id, keys=pack_keys(keys))
        if tag:
            request = pb.PurgeRequest(selector={"tag": tag}, wipe=world.inject("wipe", 0.3))
        clock_s = 100 + world.now + self._skew_s * self._rng.uniform(-1, 1)
        number = master.core.purge(request, int(1e9 * clock_s))
        self.oracle.begin_purge(purge, number)
        master.notify()
        world.wait_for(
            lambda: not master.is_running or master.core.is_purge_recorded(number), world.now + 9
        )
        if master.is_running and master.core.is_purge_recorded(number):
            purge.acknowledged_at = world.now
            # What `kvpool purge` goes by, for the segments that can bring blocks back.
            reply = master.core.deletions.reply(number)
            lacking = master.core.sessions.lacking_purge(number)
            purge.is_durable = bool(
                reply.recorded_segments and not (lacking or reply.absent_segments)
            )
            # A master cannot know of a segment that no segment which it has met knows of, and a
            # node that is only cut off keeps its memory.
            joined = {s.segment.description.segment_id for s in master.core.sessions.active()}
            named = {(node.host, node.is_disk) for node in master.core.sessions.durable.absent()}
            for segment in self._segments:
                lent = segment.lent_segment
                is_away = not (lent and lent.node.segment_id in joined)
                if is_away and (lent or segment.is_durable):
                    purge.is_durable &= (segment.host, segment.is_disk) in named
            purge.is_durable &= master is self.masters[-1]
            world.counts["durable purges"] += purge.is_durable
            unrecorded = master.core.sessions.lacking_purge(number)
            for session in master.core.sessions.active():
                if session not in unrecorded:
                    master.peers[session].storage.purges.add(purge)

    # After the faults.

    def _check_recovery(self):
        world, keys = self.world, sorted({key for prompt in PROMPTS for key in prompt})
        agents = {name: make_agent("elsewhere", name) for name in NAMESPACES}
        present = {name: agent.exists(keys) for name, agent in agents.items()}
        self._replace_master()
        world.sleep(5)
        for name, agent in agents.items():
            # A disk that is too small may have evicted blocks to save those that only memory held.
            is_same = agent.exists(keys) == present[name]
            has_disk_evicted = self.masters[-1].core.table.copy_totals.disk_evictions
            may_have_changed = has_disk_evicted or tenant_of(name)  # By expiry, or by a quota.
            assert is_same or may_have_changed, "a restart after the faults changed the contents"
        for name, agent in agents.items():
            self._get(agent, name, keys)

        fresh = ["fresh", "fresher"]
        assert self._put(agents["one"], "one", fresh) == [PutOutcome.STORED] * 2, "puts still fail"
        assert all(self._get(make_agent("a", "one"), "one", fresh)), "hits did not return"

        for name in (*NAMESPACES, FILLER):
            self._purge(name)
        world.sleep(0.5)
        core = self.masters[-1].core
        status = MasterStatus(core).document()
        assert len(core.segments.by_slot) == len(self._segments), "a segment did not come back"
        states = {row["state"] for row in status["nodes"] + status["disks"]}
        assert states == {"up"}, f"a segment is still {states - {'up'}}"
        assert not core.table.entries + status["used_bytes"] + status["disk_used_bytes"], "a leak"
        for segment in self._segments:
            assert not [*segment.lent_segment.ledger.inventory()], "a ledger keeps a freed block"
        self._stop_master(self.masters[-1])
