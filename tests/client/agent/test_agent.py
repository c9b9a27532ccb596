"""Tests the agent's public calls against a real pool, over shared memory and TCP."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.pool import wait_until

from kvpool_client import Agent, ConfigError, PutOutcome

STORED, PRESENT = PutOutcome.STORED, PutOutcome.PRESENT


def test_what_is_put_comes_back_and_a_miss_leaves_zeros(agent):
    assert agent.put(["a", b"b"], [b"first", np.arange(3)]) == [STORED, STORED]
    into = [bytearray(5), np.zeros(3, int), bytearray(b"stale")]
    assert agent.get([b"a", "b", "c"], into) == [True, True, False]
    assert (into[0], into[1].tolist(), into[2]) == (b"first", [0, 1, 2], bytes(5))
    assert agent.exists(["c", "b"]) == [False, True]
    assert agent.match_prefix(["a", "b", "c", "a"]) == 2


def test_sizes_are_those_that_were_put(agent):
    sizes = [0, 1, 8, (256 << 10) - 1, 256 << 10, (256 << 10) + 1, 512 << 10, 3_000_001]
    keys = [*map(str, sizes)]
    assert agent.put(keys, map(bytes, sizes)) == [STORED] * len(keys)
    assert agent.sizes(["absent", *keys]) == [None, *sizes]
    assert agent.sizes([]) == []


def test_a_put_moves_only_the_missing_keys(cluster):
    pool, keys = cluster.serve(), [str(i) for i in range(10)]
    with Agent(pool.address) as agent:
        agent.put([key for key in keys if key not in "26"], [bytes(1000)] * 8)
        assert agent.match_prefix(keys) == 2
        outcomes = agent.put(keys, [b"x" * 1000] * 10)
        assert outcomes == [STORED if key in "26" else PRESENT for key in keys]
        into = np.ones((10, 1000), np.uint8)
        assert agent.get(keys, into) == [True] * 10
        assert np.flatnonzero(into.any(1)).tolist() == [2, 6]
    moved = {row["direction"]: row["moved_bytes"] for row in pool.status()["transfers"]}
    assert moved == {"put": 10_000, "get": 10_000}


@pytest.mark.parametrize("seed", range(5))
def test_bytes_survive_any_division_into_pieces(agent, seed):
    rng = random.Random(seed)

    def pieces(data):
        cuts = [0, *sorted(rng.randint(0, len(data)) for _ in range(rng.randrange(9))), len(data)]
        return [memoryview(data)[a:b] for a, b in itertools.pairwise(cuts)]

    sizes = [0, 1, 7, 8, 63, 4097, (256 << 10) - 1, 256 << 10, (256 << 10) + 1, 5_000_003]
    values, into = [rng.randbytes(size) for size in sizes], [bytearray(size) for size in sizes]
    keys = [*map(str, sizes)]
    assert agent.put(keys, map(pieces, values)) == [STORED] * len(keys)
    assert all(agent.get(keys, map(pieces, into)))
    assert into == values


def test_a_paged_cache_holds_the_same_bytes_as_a_list_of_its_layers(agent):
    rng = np.random.default_rng(0)
    layers = [rng.random((8, 4, 5)), rng.random((4, 8, 3)).transpose(1, 0, 2)]
    targets = [np.zeros_like(layer, order="F") for layer in layers]
    assert agent.put(["a", "b"], agent.register_cache(layers)[[6, 1]]) == [STORED] * 2
    assert agent.get(["b"], agent.register_cache(targets)[[0]]) == [True]
    assert agent.get(["a"], [[target[2] for target in targets]]) == [True]
    for layer, target in zip(layers, targets, strict=True):
        assert np.array_equal(target[[2, 0]], layer[[6, 1]])
        assert not np.delete(target, [2, 0], 0).any()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8", "complex64"])
def test_tensors_of_any_dtype_come_back(agent, dtype):
    torch = pytest.importorskip("torch")
    value = (10 * torch.rand(4, 6, 8)).to(getattr(torch, dtype))
    dense, strided, paged = (torch.zeros_like(value) for _ in range(3))
    agent.put(["whole", "strided"], [value, value.transpose(0, 2)])
    agent.put(["block"], agent.register_cache([value])[torch.tensor([3])])
    assert agent.get(["whole", "strided"], [dense, strided.transpose(0, 2)]) == [True, True]
    assert agent.get(["block"], agent.register_cache([paged])[[3]]) == [True]
    for got, expected in ((dense, value), (strided, value), (paged[3], value[3])):
        assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))


def test_keys_and_namespaces_never_alias(pool, agent, namespace):
    keys = [b"", b"\0", b"\0" * 31, b"\0" * 32, b"\0" * 33, "é" * 2048, "é" * 2047 + "e"]
    assert agent.put(keys, [bytes([i]) for i in range(7)]) == [STORED] * 7
    with Agent(pool.address, namespace + "2") as other:
        assert not any(other.exists(keys))


def test_a_key_named_twice_in_a_call_is_stored_once(agent):
    assert agent.put(["a", "a"], [b"x", b"x"]) == [STORED, PRESENT]


def test_a_million_token_prompt_goes_in_one_call(agent):
    count = 1_000_000 // 16
    keys, values = [b"%d" % i for i in range(count)], np.arange(8 * count).reshape(count, 8)
    into = np.zeros_like(values)
    assert set(agent.put(keys, agent.register_cache([values])[:])) == {STORED}
    assert agent.match_prefix(keys) == count
    assert all(agent.get(keys, agent.register_cache([into])[:]))
    assert np.array_equal(into, values)


@pytest.mark.slow
def test_threads_that_race_under_eviction_get_exact_bytes_or_a_miss(cluster):
    pool = cluster.serve("2MB")

    def value(key):
        return random.Random(key).randbytes(20_000 + 3001 * int(key))

    def work(seed):
        rng, hits = random.Random(seed), 0
        for _ in range(100):
            keys = [str(rng.randrange(60)) for _ in range(4)]
            agents[seed % 2].put(keys[:2], map(value, keys[:2]))
            into = [bytearray(b"?" * len(value(key))) for key in keys]
            for key, found, got in zip(keys, agents[seed % 2].get(keys, into), into, strict=True):
                assert got == (value(key) if found else bytes(len(got)))
                hits += found
        return hits

    with Agent(pool.address) as shm, Agent(pool.address, shared_memory=False) as tcp:
        agents = [shm, tcp]
        with ThreadPoolExecutor(6) as threads:
            assert sum(threads.map(work, range(6))) > 500
    assert pool.status()["evictions"] > 100


def test_an_agent_logs_and_exports_its_transport(pool, namespace, caplog):
    caplog.set_level("INFO")
    for path in ("shm", "tcp"):
        with Agent(pool.address, namespace, shared_memory=path == "shm") as agent:
            agent.put([path], [b"x"])
            assert agent.paths == {pool.name: path}
        assert f"by {path}" in caplog.text
        assert f'direction="put",path="{path}"' in pool.metrics_text()


@pytest.mark.slow
def test_an_agent_lends_memory_until_it_closes(cluster):
    master = cluster.master()
    with Agent(master.address, global_segment_size="8 MB", socket_dir=cluster.socket_dir) as agent:
        assert agent.put(["a"], [b"x"]) == [STORED]
        assert master.status()["capacity_bytes"] == 8 << 20
        assert [*agent.paths.values()] == ["shm"]
    wait_until(lambda: not master.status()["nodes"])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: a.exists("key"), TypeError, "list of keys"),
        (lambda a: a.exists([1]), TypeError, "bytes or str"),
        (lambda a: a.exists(["k" * 4097]), ValueError, "limit is 4096"),
        (lambda a: a.exists(iter(lambda: "k", None)), ValueError, "at most 262144"),
        (lambda a: a.put(["x", "y"], [b"1"]), ValueError, "2 values, not 1"),
        (lambda a: a.put([b"x"], {b"x": b"1"}), TypeError, "not a dict"),
        (lambda a: a.put(["x"], ["text"]), TypeError, "not str"),
        (lambda a: a.put(["x"], [np.array([None])]), TypeError, "numeric dtype"),
        (lambda a: a.put(["x"], [np.zeros(1 + (1 << 30), np.uint8)]), ValueError, "1073741824"),
        (lambda a: a.put(["x"], [np.broadcast_to(0, 1 << 40)]), ValueError, "1073741824"),
        (lambda a: a.get(["kept"], [bytearray(3)]), ValueError, "holds 4 bytes"),
        (lambda a: a.get(["kept"], [bytearray(5)]), ValueError, "destination has 5"),
        (lambda a: a.get(["kept"], [bytes(4)]), ValueError, "read-only"),
        (lambda a: a.register_cache([np.ones((2, 1)), np.ones((3, 1))]), ValueError, "same number"),
        (lambda a: a.register_cache([]), ValueError, "layers"),
        (lambda a: a.register_cache([np.ones((2, 1))])[[2]], IndexError, "0 to 1"),
        (lambda a: a.register_cache([np.ones((2, 1))])[[-1]], IndexError, "0 to 1"),
        (lambda a: a.dump_report("id", wait_s=-1), ValueError, "wait_s"),
    ],
)
def test_a_bad_call_gets_a_clear_error_and_loses_nothing(pool, namespace, call, error, words):
    with Agent(pool.address, namespace) as agent:
        agent.put(["kept"], [b"safe"])
        with pytest.raises(error, match=words):
            call(agent)
        into = bytearray(4)
        assert agent.get(["kept"], [into]) == [True]
        assert into == b"safe"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"master": "no port"}, "HOST:PORT"),
        ({"timeout_s": 0}, "timeout_s=0"),
        ({"shared_memory": "maybe"}, "true or false"),
        ({"protocol": "udp"}, "not one of"),
        ({"protocol": "ascend"}, "te-npu"),
        ({"global_segment_size": "900TB"}, "not enough memory"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(pool, settings, words):
    with pytest.raises(ConfigError, match=words):
        Agent(**{"master": pool.address, **settings})


@pytest.mark.skipif(os.path.exists("/dev/infiniband"), reason="this host has RDMA")
def test_rdma_without_a_device_is_an_error_and_no_fallback(pool):
    with pytest.raises(ConfigError, match="no RDMA device"):
        Agent(pool.address, protocol="rdma")
