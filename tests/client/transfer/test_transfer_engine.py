"""Tests the transport for RDMA and HCCS, on the Transfer Engine's own TCP mode.

The Transfer Engine listens on every interface, so each test that starts one runs in a network
namespace that has only loopback.
"""

from unittest import mock

import numpy as np
import pytest
from support.blocks import names
from support.builds import on_build, on_the_cuda_build
from support.sandbox import need_library

from kvpool_client import Agent, PutOutcome
from kvpool_client._common.transfer_engine import build
from kvpool_client._memory.paged import Blocks, Paged, Share
from kvpool_client._memory.views import View

pytest.importorskip("mooncake.engine", exc_type=ImportError)
pytestmark = pytest.mark.slow
on_the_installed_build = on_build(None)


def remote_pool(cluster):
    """Not a fixture, since that would also run outside the test's network namespace."""
    return cluster.serve("128MB", "--protocol", "engine-tcp")


def staged_bytes(pool):
    return {row["direction"]: row["staged_bytes"] for row in pool.status()["transfers"]}


@on_the_installed_build
def test_puts_from_registered_memory_are_zero_copy_and_gets_fit_a_small_buffer(cluster):
    remote = remote_pool(cluster)
    layers = list(np.random.default_rng(0).integers(0, 256, (64, 16, 32 << 10), np.uint8))
    targets = [np.zeros_like(layer) for layer in layers]
    keys = [str(i) for i in range(16)]
    with Agent(remote.address, timeout_s=10, shared_memory=False, local_buffer_size="1MB") as agent:
        assert set(agent.put(keys, agent.register_cache(layers)[:])) == {PutOutcome.STORED}
        assert all(agent.get(keys, agent.register_cache(targets)[:]))
        assert agent.paths == {remote.name: "engine-tcp"}
    assert np.array_equal(layers, targets)
    assert staged_bytes(remote) == {"put": 0, "get": 32 << 20}


@on_the_installed_build
def test_unregistered_memory_is_staged_and_damage_is_a_miss(cluster):
    remote = remote_pool(cluster)
    value = np.random.default_rng(0).bytes(1_000_003)
    with Agent(remote.address, timeout_s=10, shared_memory=False) as agent:
        agent.put(["a"], [value])
        with Agent(remote.address) as local:
            into = bytearray(len(value))
            assert local.get(["a"], [into]) == [True]
        assert into == value
        remote.corrupt(500_000, 1)
        assert agent.get(["a"], [into]) == [False]
        assert into == bytes(len(value))
    assert max(row["staged_bytes"] for row in remote.status()["transfers"]) == len(value)


def test_a_protocol_that_the_node_lacks_fails_and_says_so(pool, namespace, caplog):
    with Agent(pool.address, namespace, shared_memory=False, protocol="engine-tcp") as agent:
        assert agent.put(["a"], [b"x"]) == [PutOutcome.TRANSFER_FAILED]
    assert "the node serves 'tcp'" in caplog.text


def assert_round_trip(pool):
    layers = list(np.random.default_rng(0).integers(0, 256, (4, 8, 300_000), np.uint8))
    with Agent(pool.address, timeout_s=10, shared_memory=False) as agent:
        cache = agent.register_cache(layers)
        keys = names("block", 4)
        assert set(agent.put(keys, cache[:4])) == {PutOutcome.STORED}
        assert all(agent.get(keys, cache[4:]))
    assert all(np.array_equal(layer[:4], layer[4:]) for layer in layers)
    assert staged_bytes(pool)["put"] == 0


def assert_called_natively(cluster, caplog):
    pool = cluster.serve("64MB", "--protocol", "engine-tcp")
    with mock.patch("kvpool_client._transfer.transports.nic.serve_call") as from_python:
        assert_round_trip(pool)
    assert not from_python.called and not caplog.text


@on_the_installed_build
def test_the_native_workers_call_the_installed_release(cluster, caplog):
    assert_called_natively(cluster, caplog)


@on_the_cuda_build
def test_the_native_workers_call_the_cuda_release_whose_requests_are_larger(cluster, caplog):
    need_library("libmlx5.so.1")
    assert_called_natively(cluster, caplog)


@on_the_installed_build
def test_a_release_of_unknown_types_is_called_from_python_with_a_warning(cluster, caplog):
    remote = remote_pool(cluster)
    unknown = [build.Wheel("mooncake-transfer-engine", "0.0")]
    with mock.patch.object(build, "installed_wheels", return_value=unknown):
        assert_round_trip(remote)
    assert "will call the Transfer Engine from Python" in caplog.text


@on_the_installed_build
def test_a_part_larger_than_the_staging_buffer_fails_and_names_the_setting(cluster, caplog):
    remote = remote_pool(cluster)
    block = np.ones((1, 2 << 20), np.uint8)
    blocks = Blocks(Paged([View.of(block)], Share([(0, 0, block.nbytes)], 1, block.nbytes)), [0])
    with Agent(remote.address, timeout_s=10, shared_memory=False, local_buffer_size="1MB") as agent:
        assert agent.put(["a"], blocks) == [PutOutcome.TRANSFER_FAILED]
        assert agent.put(["b"], [b"x"]) == [PutOutcome.STORED]
    assert "local_buffer_size=1048576 is too small" in caplog.text
