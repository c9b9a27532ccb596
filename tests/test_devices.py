"""The accelerator path: on CPU tensors everywhere, and on a GPU where there is one."""

import pytest
from support.pool import wait_until

from kvpool_client import Agent, PutOutcome, _memory

torch = pytest.importorskip("torch")

from kvpool_client._device import porter, routes  # noqa: E402

KEYS = [str(i) for i in range(7)]
IDS = [9, 0, 4, 5, 6, 2, 11]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(porter, "CHUNK_BYTES", 2 << 20)
    monkeypatch.setattr(routes, "PIN_BYTES", 2 << 20)
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


def on_device(agent, layers):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_memory, "device_of", lambda tensor: tensor.device)
        return agent.register_cache(layers)


def random_layers(device, width=4096):
    """Two strided layers in one allocation, and a third in another."""
    whole = torch.randint(0, 256, (12, 2, 16, 3, width), dtype=torch.uint8, device=device)
    return [*whole.permute(1, 0, 3, 2, 4), whole[:, 0, 0, 0].clone()]


def wait_for_pinning(agent):
    movers = agent._mover._devices.values()
    wait_until(lambda: all(s.ready for mover in movers for s in mover._segments.values()))


def staged_bytes(pool):
    return sum(row["staged_bytes"] for row in pool.status()["transfers"])


@pytest.mark.parametrize("width", [4096, 1001], ids=["words", "odd bytes"])
@pytest.mark.parametrize("path", ["shm", "tcp", pytest.param("engine-tcp", marks=pytest.mark.slow)])
def test_device_and_host_read_each_others_blocks(cluster, device, path, width):
    if path == "engine-tcp":
        pytest.importorskip("mooncake.engine", exc_type=ImportError)
    pool = cluster.serve("16MB", "--protocol", path.replace("shm", "tcp"))
    source, on_host = random_layers(device, width), random_layers("cpu", width)
    target = random_layers(device, width)
    untouched = [layer[1].clone() for layer in target]
    with (
        Agent(pool.address, timeout_s=10, shared_memory=path == "shm") as agent,
        Agent(pool.address) as host,
    ):
        agent.put(["warm-up"], on_device(agent, source)[[0]])
        wait_for_pinning(agent)
        assert set(agent.put(KEYS, on_device(agent, source)[IDS])) == {PutOutcome.STORED}
        assert all(host.get(KEYS, host.register_cache(on_host)[IDS]))
        again = [f"{key} again" for key in KEYS]
        host.put(again, host.register_cache(on_host)[IDS])
        assert agent.get([*again, "absent"], on_device(agent, target)[[*IDS, 3]]) == [True] * 7 + [
            False
        ]
    for expected, layer, before in zip(source, target, untouched, strict=True):
        assert torch.equal(layer[IDS], expected[IDS])
        assert torch.equal(layer[1], before) and not layer[3].any()
    block_bytes = sum(layer[0].nbytes for layer in source)
    is_direct = width == 4096 and (path == "shm" or (path, device.type) == ("engine-tcp", "cpu"))
    assert (staged_bytes(pool) <= block_bytes) == is_direct


def test_a_damaged_block_is_a_miss_and_leaves_zeros(cluster, device):
    pool, layers = cluster.serve("16MB"), random_layers(device)
    with Agent(pool.address) as agent:
        cache = on_device(agent, layers)
        agent.put(KEYS[:2], cache[[0, 1]])
        wait_for_pinning(agent)
        pool.corrupt(300_000, 1)
        assert agent.get(KEYS[:2], cache[[2, 3]]) == [False, True]
    assert all(not layer[2].any() and torch.equal(layer[3], layer[1]) for layer in layers)
    assert pool.status()["failures"]["checksum"] == 1


def test_a_block_in_many_extents_comes_back(cluster, device):
    pool, layers = cluster.serve("1MB"), random_layers(device)
    with Agent(pool.address) as agent:
        for number in range(100):
            agent.put([f"small {number}"], [bytes(10_000)])
        cache = on_device(agent, layers)
        agent.get([f"small {n}" for n in range(0, 100, 3)], [bytearray(10_000)] * 34)
        assert agent.put(["large"], cache[[0]]) == [PutOutcome.STORED]
        wait_for_pinning(agent)
        request = agent._request(["large"])
        request.locate.SetInParent()
        assert len(agent._ask(request).extents) > 16 * 10
        assert agent.get(["large"], cache[[1]]) == [True]
    assert all(torch.equal(layer[0], layer[1]) for layer in layers)


@pytest.mark.slow
def test_a_node_that_ends_is_unpinned_and_its_successor_is_used(cluster, device):
    master = cluster.master()
    node = cluster.node(master, "8MB")
    with Agent(master.address) as agent:
        cache = on_device(agent, random_layers(device))
        for key in KEYS[:2]:
            assert agent.put([key], cache[[0]]) == [PutOutcome.STORED]
            wait_for_pinning(agent)
            assert agent.get([key], cache[[1]]) == [True]
            node.kill()
            wait_until(lambda: not agent.paths)
            node.start()


@needs_gpu
def test_a_put_follows_the_work_that_its_caller_has_queued(pool, namespace):
    layer, into = torch.zeros(2, 1 << 20, device="cuda"), torch.zeros(1 << 20)
    with Agent(pool.address, namespace) as agent:
        cache = agent.register_cache([layer])
        torch.cuda._sleep(1 << 30)
        layer.fill_(7)
        agent.put(["a"], cache[[1]])
        assert agent.get(["a"], [into]) == [True]
    assert (into == 7).all()
