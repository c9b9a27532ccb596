"""The transport for RDMA and HCCS, on the Transfer Engine's own TCP mode."""

import numpy as np
import pytest

from kvpool_client import Agent, PutOutcome

pytest.importorskip("mooncake.engine", exc_type=ImportError)
pytestmark = pytest.mark.slow


@pytest.fixture
def remote(cluster):
    return cluster.serve("128MB", "--protocol", "engine-tcp")


def staged_bytes(pool):
    return {row["direction"]: row["staged_bytes"] for row in pool.status()["transfers"]}


def test_puts_from_registered_memory_are_zero_copy_and_gets_fit_a_small_buffer(remote):
    layers = list(np.random.default_rng(0).integers(0, 256, (64, 16, 32 << 10), np.uint8))
    targets, keys = [np.zeros_like(layer) for layer in layers], [str(i) for i in range(16)]
    with Agent(remote.address, timeout_s=10, shared_memory=False, local_buffer_size="1MB") as agent:
        assert set(agent.put(keys, agent.register_cache(layers)[:])) == {PutOutcome.STORED}
        assert all(agent.get(keys, agent.register_cache(targets)[:]))
        assert agent.paths == {remote.name: "engine-tcp"}
    assert np.array_equal(layers, targets)
    assert staged_bytes(remote) == {"put": 0, "get": 32 << 20}


def test_unregistered_memory_is_staged_and_damage_is_a_miss(remote):
    value = np.random.default_rng(0).bytes(1_000_003)
    with Agent(remote.address, timeout_s=10, shared_memory=False) as agent:
        agent.put(["a"], [value])
        with Agent(remote.address) as local:
            assert local.get(["a"], [into := bytearray(len(value))]) == [True]
        assert into == value
        remote.corrupt(500_000, 1)
        assert agent.get(["a"], [into]) == [False]
        assert into == bytes(len(value))
    assert max(row["staged_bytes"] for row in remote.status()["transfers"]) == len(value)


def test_a_protocol_that_the_node_lacks_fails_and_says_so(pool, namespace, caplog):
    with Agent(pool.address, namespace, shared_memory=False, protocol="engine-tcp") as agent:
        assert agent.put(["a"], [b"x"]) == [PutOutcome.TRANSFER_FAILED]
    assert "the node serves 'tcp'" in caplog.text
