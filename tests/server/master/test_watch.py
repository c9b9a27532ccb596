"""The Watch RPC, which reports the blocks that are stored, removed and purged."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.core import BLOCK_BYTES, Master, chain

from kvpool_client import Agent, ConfigError
from kvpool_client._common.protocol.keys import pack_keys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.cluster.segments import TICK_S
from kvpool_server.master.observe.watch import IDLE_S, ChangeLogLimits


class Watcher:
    """A client of the change log, which rebuilds the set of (namespace, key) in the pool."""

    def __init__(self, master, *namespaces):
        self.master, self.blocks = master, set()
        self.request = pb.WatchRequest(namespace_ids=[bytes([n]) * 16 for n in namespaces])
        assert self.read().resynchronise

    def read(self, is_rebuilding=False):
        changes, rest = self.master.core.changes.read(self.request, lambda: is_rebuilding)
        reply = pb.WatchReply.FromString(changes + rest.SerializeToString())
        self.request.cursor = reply.cursor
        for changes in reply.changes:
            namespace = changes.namespace_id[0]
            if changes.cleared:
                self.blocks = {block for block in self.blocks if block[0] != namespace}
            for row, outcome in enumerate(changes.outcomes):
                block = (namespace, changes.keys[32 * row : 32 * row + 32])
                assert (block in self.blocks) == (outcome == pb.ABSENT)
                self.blocks ^= {block}
        return reply

    def catch_up(self):
        self.master.core.changes.tick()
        while (reply := self.read()).has_more:
            pass
        return reply


@pytest.mark.parametrize("seed", range(10))
def test_watchers_at_any_pace_rebuild_the_pool(seed):
    rng = random.Random(seed)
    limits = ChangeLogLimits(chunk_keys=3, reply_bytes=500)
    master = Master(30 * BLOCK_BYTES, seed=seed, change_log_limits=limits)
    chains = [chain(name, 8) for name in range(6)]
    keys = [key for keys in chains for key in keys]
    everything, one = Watcher(master), Watcher(master, 1)
    for _ in range(300):
        namespace, some = rng.randrange(3), rng.choice(chains)[: rng.randrange(1, 9)]
        if (action := rng.random()) < 0.08:
            purged = b"".join(some[-2:]) if action < 0.05 else b""
            master.core.purge(pb.PurgeRequest(namespace_id=bytes([namespace]) * 16, keys=purged), 0)
        elif action < 0.15:
            master.remove(some[-1:], namespace=namespace)
        elif action < 0.3:
            master.core.table.sweep()
        else:
            master.put(some, namespace=namespace)
        for watcher, namespaces, pace in ((everything, range(3), 0.5), (one, [1], 0.05)):
            if rng.random() < pace:
                assert not watcher.catch_up().resynchronise
                assert watcher.blocks == {
                    (n, key)
                    for n in namespaces
                    for key, is_present in zip(keys, master.present(keys, namespace=n), strict=True)
                    if is_present
                }
    assert master.core.table.totals.evicted_blocks > 100


def test_asking_again_with_a_cursor_gives_the_same_changes():
    master = Master(8 * BLOCK_BYTES)
    watcher = Watcher(master)
    cursor = watcher.request.cursor
    master.put(chain("a", 3))
    first = watcher.catch_up()
    watcher.request.cursor, watcher.blocks = cursor, set()
    assert watcher.read() == first and len(watcher.blocks) == 3
    assert not watcher.read().changes


@pytest.mark.parametrize("limits", [ChangeLogLimits(log_bytes=1000), ChangeLogLimits(log_chunks=3)])
def test_a_slow_watcher_is_told_to_resynchronise_and_the_log_stays_small(limits):
    master = Master(8 * BLOCK_BYTES, change_log_limits=limits)
    slow, quick = Watcher(master), Watcher(master)
    for name in range(50):
        master.put(chain(name, 4))
        assert not quick.catch_up().resynchronise
    assert len(master.core.changes._chunks) <= 3
    assert slow.read().resynchronise and not slow.read().resynchronise


def test_nothing_is_recorded_without_watchers():
    master = Master(8 * BLOCK_BYTES)
    watcher = Watcher(master)
    for _ in range(int(IDLE_S / TICK_S)):
        master.core.changes.tick()
    master.put(chain("a", 3))
    assert not master.core.table.take_changes()
    assert watcher.read().resynchronise


def test_a_new_master_says_to_resynchronise_once_it_has_rebuilt_its_index():
    watcher = Watcher(Master(seed=1))
    watcher.master, cursor = Master(seed=2), watcher.request.cursor
    assert watcher.read(is_rebuilding=True) == pb.WatchReply(cursor=cursor)
    assert watcher.read().resynchronise


def call(agent, **fields):
    request = pb.WatchRequest(**{"namespace_ids": [agent._namespace.id], **fields})
    return agent._master.watch(request)


def test_a_call_waits_for_the_next_change(pool, namespace):
    with Agent(pool.address, namespace) as agent, ThreadPoolExecutor() as threads:
        cursor = call(agent, wait_ms=30_000).cursor
        assert not call(agent, cursor=cursor, wait_ms=1).changes
        waiting = threads.submit(call, agent, cursor=cursor, wait_ms=30_000)
        agent.put(["a"], [b"x"])
        (changes,) = waiting.result().changes
        assert (changes.keys, list(changes.outcomes)) == (pack_keys(["a"]), [pb.PRESENT])


@pytest.mark.parametrize(
    "fields, error",
    [
        ({"cursor": b"x"}, "cursor must be"),
        ({"namespace_ids": [b"x"]}, "ids of 16 bytes"),
        ({"namespace_ids": [bytes(16)] * 4097}, "at most 4096"),
        ({"wait_ms": 600_001}, "at most 600 s"),
    ],
)
def test_a_bad_request_is_refused(pool, fields, error):
    with Agent(pool.address) as agent, pytest.raises(ConfigError, match=error):
        call(agent, **fields)
