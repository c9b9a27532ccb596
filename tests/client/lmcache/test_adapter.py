"""Tests KVPoolAdapter against a real pool, through the calls that LMCache makes on it."""

import contextlib
import ctypes
import importlib.metadata
import random
import select
import threading
from unittest import mock

import pytest
from support.blocks import value_of
from support.pool import free_port, run_kvpool, wait_until

from kvpool_client import ConfigError
from kvpool_client.lmcache import KVPoolAdapter, _parents, _tier
from kvpool_client.lmcache._parents import Chain, ChunkParents

SIZE = 100_000


@pytest.fixture(autouse=True)
def lmcache_version(tmp_path, monkeypatch):
    """Installs the record of an LMCache, and returns a function that changes its version."""
    record = tmp_path / "site/lmcache-0.dist-info"
    record.mkdir(parents=True)
    monkeypatch.syspath_prepend(record.parent)

    def set_version(version):
        (record / "METADATA").write_text(f"Name: lmcache\nVersion: {version}\n")

    set_version("0.5.7.post1")
    return set_version


def keys_of(prompt, count, rank=0, salt=""):
    return [f"org/model@{rank:08x}@0@{f'{prompt} {n}'.encode().hex()}{salt}" for n in range(count)]


def chunk(data):
    """A view of the kind that LMCache passes."""
    return memoryview((ctypes.c_ubyte * len(data)).from_buffer_copy(data))


class Caller(contextlib.closing):
    """An adapter, with calls that submit a task and wait for its completion."""

    def __init__(self, master, weights_id="weights", **parameters):
        parameters = {"timeout_s": 10, "lookup_timeout_s": 10} | parameters
        self.adapter = KVPoolAdapter(master=master, weights_id=weights_id, **parameters)
        self._completions = {}
        super().__init__(self.adapter)

    def __enter__(self):
        return self

    def wait(self, task_id):
        while task_id not in self._completions:
            assert select.select([self.adapter.event_fd()], [], [], 60)[0]
            for completed_id, *completion in self.adapter.drain_completions():
                assert completed_id not in self._completions
                self._completions[completed_id] = completion
        return self._completions[task_id]

    def look_up(self, keys):
        succeeded, _, results = self.wait(self.adapter.submit_batch_exists(keys))
        assert succeeded  # Or LMCache would ignore the results.
        return results

    def store(self, keys):
        chunks = [chunk(value_of(key, SIZE)) for key in keys]
        return self.wait(self.adapter.submit_batch_set(keys, chunks))[0]

    def load(self, keys, size=SIZE):
        """Returns whether each key hit. Every hit must be exact."""
        chunks = [chunk(b"?" * size) for _ in keys]
        hits = self.wait(self.adapter.submit_batch_get(keys, chunks))[2]
        for key, is_hit, loaded in zip(keys, hits, chunks, strict=True):
            assert not is_hit or loaded.tobytes() == value_of(key, SIZE)
        return hits


@pytest.mark.parametrize("seed", range(3))
def test_random_tasks_agree_with_a_set_of_the_stored_keys(pool, namespace, seed):
    rng, stored = random.Random(seed), set()
    variants = [(0, ""), (1, ""), (0, "@salt")]
    prompts = [keys_of(prompt, 6, *variant) for prompt in "ab" for variant in variants]
    with Caller(pool.address, namespace) as caller:
        for _ in range(40):
            keys = [key for prompt in rng.sample(prompts, 2) for key in prompt[: rng.randrange(7)]]
            expected = [key in stored for key in keys]
            assert caller.look_up(keys) == caller.load(keys) == expected
            keys = rng.sample(keys, len(keys) // 3)
            assert caller.store(keys)
            stored.update(keys)
        assert caller.adapter.drain_completions() == []
    assert len(stored) > 10


def test_servers_share_only_under_one_name_and_tenant(pool, namespace, monkeypatch):
    keys = keys_of("a", 2)
    with Caller(pool.address, namespace) as first:
        assert first.store(keys)
    monkeypatch.setenv("KVPOOL_WEIGHTS_ID", namespace)
    for parameters, is_shared in [
        ({"weights_id": None}, True),
        ({"weights_id": "other"}, False),
        ({"weights_id": namespace, "tenant_id": "other"}, False),
    ]:
        with Caller(pool.address, **parameters) as second:
            assert second.load(keys) == [is_shared] * 2


def test_chunks_of_another_size_miss_and_the_log_says_why(pool, namespace, caplog):
    keys = keys_of("a", 2)
    with Caller(pool.address, namespace) as caller:
        assert caller.store(keys)
        assert caller.load(keys, SIZE // 2) == caller.load(keys, SIZE // 2) == [False] * 2
        assert caller.load(keys) == [True] * 2
    assert caplog.text.count("a weights_id of its own") == 1


@pytest.mark.slow
def test_a_prompts_tail_is_evicted_first_though_its_head_was_stored_earlier(cluster):
    keys = keys_of("a", 8)
    with Caller(cluster.serve("1MB").address) as caller:
        caller.look_up(keys)
        assert all(caller.store([key]) for key in keys)
        assert all(caller.store(keys_of(other, 1)) for other in range(5))
        found = caller.look_up(keys)
    assert found[0] and not found[-1] and found == sorted(found, reverse=True)


def test_a_store_that_mixes_prompts_and_ranks_is_divided_into_their_chains(monkeypatch):
    monkeypatch.setattr(_parents, "_MAX_REMEMBERED_KEYS", 6)
    a, a_on_rank_1, b, forgotten = (
        keys_of("a", 3),
        keys_of("a", 3, 1),
        keys_of("b", 3),
        keys_of("c", 2),
    )
    parents = ChunkParents()
    for lookup in (forgotten, a + a_on_rank_1, b, b[1:]):
        parents.on_lookup(lookup)
    assert parents.chains([a[0], b[1], a[1], a_on_rank_1[0], b[2], *forgotten]) == [
        Chain(None, [0, 2]),
        Chain(b[0], [1, 4]),
        Chain(None, [3]),
        Chain(None, [5]),
        Chain(None, [6]),
    ]


@pytest.mark.slow
def test_a_purge_by_salt_says_that_it_could_not_search_the_chunks(cluster):
    pool = cluster.serve()
    with Caller(pool.address) as caller:
        assert caller.store(keys_of("a", 2, salt="@customer"))
    purge = run_kvpool("purge", "--cache-salt", "customer", "--master", pool.address)
    assert purge.returncode == 1 and "could not be searched: 2 blocks" in purge.stderr


@pytest.mark.slow
def test_it_starts_without_a_pool_and_joins_one_later(cluster):
    address, keys = f"127.0.0.1:{free_port()}", keys_of("a", 2)
    with Caller(address) as caller:
        assert not caller.store(keys)
        assert caller.look_up(keys) == caller.load(keys) == [False] * 2
        cluster.serve(listen=address)
        wait_until(lambda: caller.store(keys))
        assert caller.load(keys) == [True] * 2


@pytest.mark.slow
def test_only_the_first_task_waits_for_a_frozen_master(cluster, caplog):
    pool, keys = cluster.serve(), keys_of("a", 2)
    with Caller(pool.address, timeout_s=300, lookup_timeout_s=0.5) as caller:
        assert caller.store(keys)
        pool.freeze()
        assert caller.look_up(keys) == [False] * 2
        assert caller.load(keys) == [False] * 2 and not caller.store(keys)  # Not after 300 s.
        pool.thaw()
        wait_until(lambda: all(caller.load(keys)))
    assert "lookup_timeout_s=0.5" in caplog.text and "gave up a transfer" not in caplog.text


@pytest.mark.slow
def test_a_task_that_takes_too_long_ends_and_never_uses_its_memory_again(cluster):
    master = cluster.master()
    node, old, new = cluster.node(master), keys_of("old", 1), keys_of("new", 2)
    with Caller(master.address, timeout_s=300, shared_memory=False) as caller:
        assert caller.store(old)
        node.freeze()
        chunks = [chunk(bytes(SIZE)) for _ in range(3)]
        with mock.patch.object(_tier, "_MAX_TRANSFER_S", 0.2):
            load = caller.adapter.submit_batch_get(old, chunks[:1])
            store = caller.adapter.submit_batch_set(new, chunks[1:])
            assert caller.wait(load)[2] == [False] and not caller.wait(store)[0]
        for each in chunks:
            each.cast("B")[:] = b"?" * SIZE
        node.thaw()
        wait_until(lambda: caller.store(new))
        assert caller.load(old + new) == [True] * 3
        assert {each.tobytes() for each in chunks} == {b"?" * SIZE}


@pytest.mark.slow
def test_a_close_waits_for_no_frozen_node_and_leaves_no_thread(cluster):
    master = cluster.master()
    node, keys = cluster.node(master), keys_of("a", 1)
    with Caller(master.address, timeout_s=300, shared_memory=False) as caller:
        assert caller.store(keys)
        node.freeze()
        caller.adapter.submit_batch_get(keys, [chunk(bytes(SIZE))])
        caller.look_up(keys)  # By now the get has its tickets.
    caller.adapter.close()
    assert "kvpool-lmcache" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("version", ["0.5.7", "0.5.7.post2", "0.5.7+cu130"])
def test_every_build_of_the_supported_version_starts(pool, lmcache_version, version):
    lmcache_version(version)
    with Caller(pool.address) as caller:
        assert caller.look_up(keys_of("absent", 1)) == [False]


@pytest.mark.parametrize("version", ["0.5.6", "0.5.70", "0.5.7rc1", "0.5.8.dev3", "0.6.0"])
def test_another_version_is_refused_with_the_reason(pool, lmcache_version, version):
    lmcache_version(version)
    with pytest.raises(ConfigError, match=rf"only LMCache 0\.5\.7, and LMCache here is {version}"):
        Caller(pool.address)


def test_a_missing_lmcache_is_refused(pool):
    missing = importlib.metadata.PackageNotFoundError
    with (
        mock.patch("importlib.metadata.version", side_effect=missing),
        pytest.raises(ConfigError, match="not installed"),
    ):
        Caller(pool.address)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"weights_id": None}, "needs a weights_id"),
        ({"weights_id": ""}, "needs a weights_id"),
        ({"weights_id": ["a"]}, "weights_id"),
        ({"lookup_timeout_s": 0}, "lookup_timeout_s=0"),
        ({"protocol": "udp"}, "not one of"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(pool, parameters, words):
    with pytest.raises(ConfigError, match=words):
        Caller(pool.address, **parameters)
