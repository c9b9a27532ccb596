"""Tests that blocks which a device puts can be read by the host, and the other way round."""

import random

import numpy as np
import pytest
import torch
from support.blocks import names
from support.pool import wait_until

from client.transfer.device.caches import on_host, pin, random_bytes, traffic
from kvpool_client import Agent, PutOutcome

KEYS = names("block", 7)
IDS = [9, 0, 4, 5, 6, 2, 11]


def random_layers(device, width=4096):
    """Two strided layers in one allocation, and a third in another."""
    whole = random_bytes(12, 2, 16, 3, width, device=device)
    return [*whole.permute(1, 0, 3, 2, 4), whole[:, 0, 0, 0].clone()]


@pytest.mark.slow
@pytest.mark.parametrize("width", [4096, 1001], ids=["words", "odd bytes"])
@pytest.mark.parametrize("path", ["shm", "tcp", "engine-tcp"])
def test_device_and_host_read_each_others_blocks(cluster, gpu, path, width):
    if path == "engine-tcp":
        pytest.importorskip("mooncake.engine", exc_type=ImportError)
    pool = cluster.serve("16MB", "--protocol", path.replace("shm", "tcp"))
    source = random_layers(gpu.device, width)
    target = random_layers(gpu.device, width)
    between = [*map(on_host, target)]
    untouched = [layer[1].clone() for layer in target]
    with (
        Agent(pool.address, timeout_s=10, shared_memory=path == "shm") as agent,
        Agent(pool.address) as host,
    ):
        sources = agent.register_cache(source)
        targets = agent.register_cache(target)
        if path == "shm" and not gpu.is_portable:
            pin(agent, 16 << 20)
        assert set(agent.put(KEYS, sources[IDS])) == {PutOutcome.STORED}
        assert all(host.get(KEYS, host.register_cache(between)[IDS]))
        again = [f"{key} again" for key in KEYS]
        host.put(again, host.register_cache(between)[IDS])
        assert agent.get([*again, "absent"], targets[[*IDS, 3]]) == [True] * 7 + [False]
        assert agent.paths == {pool.name: path}
    for expected, layer, before in zip(source, target, untouched, strict=True):
        assert torch.equal(layer[IDS], expected[IDS])
        assert torch.equal(layer[1], before) and not layer[3].any()
    moved_bytes = 2 * len(KEYS) * sum(layer[0].nbytes for layer in source)
    is_dma = path == "shm" and not gpu.is_portable
    assert traffic(pool, "staged_bytes") == (0 if is_dma else moved_bytes)
    assert traffic(pool, "portable_bytes") == (moved_bytes if gpu.is_portable else 0)


def layer_of_any_alignment(rng):
    """Return a size, and a function that cuts a strided layer out of that many flat bytes."""
    unit = rng.choice([1, 2, 8, 16, 16, 512])
    size = unit * rng.choice([1, 3, 33, 130])
    count = rng.choice([1, 1, 2, 16, 70])
    start, gap, block_gap = (unit * rng.randrange(3) for _ in range(3))
    strides = (count * (size + gap) + block_gap, size + gap, 1)
    return start + 4 * strides[0], lambda flat: flat.as_strided((4, count, size), strides, start)


@pytest.mark.parametrize("seed", range(4))
def test_layouts_of_any_alignment_match_the_host(pool, namespace, gpu, seed):
    rng = random.Random(seed)
    with Agent(pool.address, namespace, 10, shared_memory=bool(seed % 2)) as agent:
        for key in names("layout", 5):
            shapes = [layer_of_any_alignment(rng) for _ in range(rng.randint(1, 5))]
            flats = [random_bytes(size, device=gpu.device) for size, _ in shapes]
            layers = [cut(flat) for (_, cut), flat in zip(shapes, flats, strict=True)]
            expected = [flat.clone() for flat in flats]
            for (_, cut), flat in zip(shapes, expected, strict=True):
                cut(flat)[0], cut(flat)[3] = cut(flat)[2], 0
            cache = agent.register_cache(layers)
            payload = [on_host(x)[2].ravel() for x in layers]

            assert agent.put([key], cache[[2]]) == [PutOutcome.STORED]
            into = np.zeros_like(np.concatenate(payload))
            assert agent.get([key], [into]) == [True]
            assert np.array_equal(into, np.concatenate(payload))
            assert agent.get([key, "absent"], cache[[0, 3]]) == [True, False]
            assert all(map(torch.equal, flats, expected))


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False], ids=["shm", "tcp"])
def test_a_transfer_larger_than_every_buffer_comes_back(cluster, gpu, shared_memory):
    pool = cluster.serve("128MB")
    keys = names("large", 5)
    source, target = (random_bytes(5, 20 << 20, device=gpu.device) for _ in range(2))
    with Agent(pool.address, timeout_s=20, shared_memory=shared_memory) as agent:
        assert set(agent.put(keys, agent.register_cache([source])[:])) == {PutOutcome.STORED}
        assert all(agent.get(keys, agent.register_cache([target])[:]))
    assert torch.equal(source, target)


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False], ids=["read buffer", "tcp"])
def test_blocks_on_disk_reach_the_device(cluster, gpu, tmp_path, shared_memory):
    master = cluster.master()
    node = cluster.node(master, "8MB", "--disk", tmp_path / "disk", "--disk-size", "16MB")
    source = random_layers(gpu.device)
    target = random_layers(gpu.device)
    with Agent(master.address, timeout_s=10, shared_memory=shared_memory) as agent:
        assert set(agent.put(KEYS, agent.register_cache(source)[IDS])) == {PutOutcome.STORED}
        node.stop()
        node.start()
        wait_until(lambda: all(agent.exists(KEYS)))
        assert all(agent.get(KEYS, agent.register_cache(target)[IDS]))
    assert all(torch.equal(a[IDS], b[IDS]) for a, b in zip(source, target, strict=True))
    assert "disk" in {row["path"] for row in master.status()["transfers"] if row["moved_bytes"]}


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False], ids=["shm", "tcp"])
def test_a_damaged_block_is_a_miss_and_leaves_zeros(cluster, gpu, shared_memory):
    pool = cluster.serve("16MB")
    layers = random_layers(gpu.device)
    with Agent(pool.address, timeout_s=10, shared_memory=shared_memory) as agent:
        cache = agent.register_cache(layers)
        agent.put(KEYS[:2], cache[[0, 1]])
        pool.corrupt(300_000, 1)
        assert agent.get(KEYS[:2], cache[[2, 3]]) == [False, True]
    assert all(not layer[2].any() and torch.equal(layer[3], layer[1]) for layer in layers)
    assert pool.status()["failures"]["checksum"] == 1


@pytest.mark.slow
def test_a_block_in_many_extents_comes_back(cluster, gpu):
    pool = cluster.serve("1MB")
    layers = random_layers(gpu.device)
    with Agent(pool.address, timeout_s=10) as agent:
        for number in range(100):
            agent.put([f"small {number}"], [bytes(10_000)])
        cache = agent.register_cache(layers)
        if not gpu.is_portable:
            pin(agent, 1 << 20)
        agent.get([f"small {n}" for n in range(0, 100, 3)], [bytearray(10_000)] * 34)
        assert agent.put(["large"], cache[[0]]) == [PutOutcome.STORED]
        request = agent._request(["large"])
        request.locate.SetInParent()
        assert len(agent._ask(request).extents) > 16 * 10
        assert agent.get(["large"], cache[[1]]) == [True]
    assert all(torch.equal(layer[0], layer[1]) for layer in layers)


@pytest.mark.slow
def test_a_get_from_a_dead_node_leaves_zeros_and_its_successor_is_used(cluster, gpu):
    master = cluster.master()
    node = cluster.node(master, "8MB")
    layers = random_layers(gpu.device)
    with Agent(master.address, shared_memory=False) as agent:
        cache = agent.register_cache(layers)
        assert agent.put(["a"], cache[[0]]) == [PutOutcome.STORED]
        node.freeze()
        assert agent.get(["a"], cache[[1]]) == [False]
        assert not any(layer[1].any() for layer in layers)
        node.kill()
        node.start()
        wait_until(lambda: agent.put(["b"], cache[[0]]) == [PutOutcome.STORED])
        assert agent.get(["b"], cache[[1]]) == [True]
    assert all(torch.equal(layer[0], layer[1]) for layer in layers)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("on_side_stream", [False, True], ids=["default stream", "side stream"])
def test_on_a_gpu_transfers_follow_the_work_that_their_caller_has_queued(
    pool, namespace, gpu, on_side_stream
):
    layer = torch.zeros(2, 1 << 20, device=gpu.device)
    into = np.zeros(1 << 20, np.float32)
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if on_side_stream else torch.cuda.current_stream()
    with Agent(pool.address, namespace) as agent, torch.cuda.stream(stream):
        cache = agent.register_cache([layer])
        torch.cuda._sleep(1 << 30)
        layer.fill_(7)
        agent.put(["a"], cache[[1]])
        assert agent.get(["a"], [into]) == [True]
        assert (into == 7).all()
        torch.cuda._sleep(1 << 30)
        layer.fill_(9)
        assert agent.get(["a"], cache[[0]]) == [True]
        assert (layer[0] == 7).all() and (layer[1] == 9).all()
