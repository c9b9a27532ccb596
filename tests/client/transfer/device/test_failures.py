"""Tests what happens when a driver or a device fails, in the self-test or later."""

import itertools
from unittest import mock

import pytest
import torch

from client.transfer.device.caches import random_bytes, traffic
from kvpool_client import Agent, ConfigError, PutOutcome
from kvpool_client._transfer.device import portable, runtime

pytestmark = pytest.mark.slow

BLOCK_BYTES = 100_000


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("cuInit", "cuInit gave CUDA_ERROR_UNKNOWN"),
        ("cuModuleLoadData", "cuModuleLoadData gave"),
        ("cuMemAlloc_v2", "cuMemAlloc gave CUDA_ERROR_OUT_OF_MEMORY"),
        ("cuStreamCreateWithPriority", "cuStreamCreateWithPriority gave"),
        ("cuEventRecord", "a put failed"),
        ("cuLaunchKernel", "a put failed; a transfer failed on the GPU: cuLaunchKernel gave"),
        ("wrong_bytes", "a put stored wrong bytes"),
        (None, "no-such-driver"),
    ],
)
def test_the_portable_path_takes_over_from_a_native_one_that_fails(
    cluster, stand_in, caplog, monkeypatch, call, cause
):
    pool = cluster.serve()
    layer = random_bytes(2, BLOCK_BYTES)
    if call:
        stand_in.fail(call)
    else:
        monkeypatch.setattr(runtime, "CUDA_LIBRARY", "no-such-driver.so")
    with Agent(pool.address, timeout_s=10) as agent:
        cache = agent.register_cache([layer])
        assert stand_in.count("allocated_bytes") == 0
        assert agent.put(["a"], cache[[0]]) == [PutOutcome.STORED]
        assert agent.get(["a"], cache[[1]]) == [True]
    monkeypatch.undo()
    assert torch.equal(layer[0], layer[1])
    (warning,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert "portable path" in warning.getMessage() and cause in warning.getMessage()
    assert traffic(pool, "portable_bytes") == 2 * BLOCK_BYTES
    assert 'kvpool_transfer_portable_bytes_total{direction="get",path="shm"} 100000' in (
        pool.metrics_text()
    )


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (mock.patch("torch.cpu.set_device", side_effect=RuntimeError), "a put failed"),
        (
            mock.patch("torch.Tensor.index_copy_"),
            "a table that spans the cache was indexed wrongly",
        ),
        (mock.patch.object(portable._Buffers, "scatter"), "a get left wrong bytes"),
        (mock.patch.object(portable._Buffers, "zero"), "a get left wrong bytes"),
    ],
    ids=["its thread cannot start", "no large tables", "no scatter", "no zeros"],
)
def test_a_device_that_no_path_can_serve_is_refused_without_a_hang(
    portable_stand_in, pool, namespace, broken, cause
):
    with Agent(pool.address, namespace) as agent:
        with broken, pytest.raises(ConfigError, match=f"{cause}.*kvpool doctor --gpu"):
            agent.register_cache([random_bytes(2, BLOCK_BYTES)])
        with pytest.raises(ConfigError, match=cause):  # It is not tried again.
            agent.register_cache([random_bytes(2, BLOCK_BYTES)])
        assert agent.put(["on the host"], [b"x"]) == [PutOutcome.STORED]


@pytest.mark.parametrize("shared_memory", [True, False], ids=["shm", "tcp"])
def test_whichever_driver_call_fails_a_get_leaves_zeros_and_the_next_one_hits(
    stand_in, pool, namespace, caplog, shared_memory
):
    layer = random_bytes(2, BLOCK_BYTES)
    calls = [("cuMemcpyHtoDAsync_v2", 0), ("cuMemcpyHtoDAsync_v2", 1), ("cuLaunchKernel", 0)]
    calls += [("cuMemcpyDtoHAsync_v2", 0), ("cuStreamQuery", 0)]
    with Agent(pool.address, namespace, 10, shared_memory=shared_memory) as agent:
        cache = agent.register_cache([layer])
        agent.put(["a"], cache[[0]])
        for call, successes in calls:
            stand_in.fail(call, after=successes, times=1)
            assert agent.get(["a"], cache[[1]]) == [False]
            assert not layer[1].any()
            assert agent.get(["a"], cache[[1]]) == [True]
            assert torch.equal(layer[0], layer[1])
    assert "a transfer failed on the GPU: cuLaunchKernel" in caplog.text


def test_a_gpu_that_has_died_fails_every_call_and_hangs_none(stand_in, pool, namespace):
    with Agent(pool.address, namespace, 10) as agent:
        cache = agent.register_cache([random_bytes(2, BLOCK_BYTES)])
        agent.put(["a"], cache[[0]])
        for call in ("cuLaunchKernel", "cuStreamQuery", "cuEventQuery", "cuEventCreate"):
            stand_in.fail(call)
            assert agent.get(["a"], cache[[1]]) == [False]
            assert agent.put(["b"], cache[[0]]) == [PutOutcome.TRANSFER_FAILED]
        assert agent.exists(["a", "b"]) == [True, False]


def test_an_exception_in_a_portable_get_leaves_zeros(portable_stand_in, pool, namespace):
    layer = random_bytes(2, BLOCK_BYTES)
    scatter = portable._Buffers.scatter
    calls = itertools.count()

    def fail_once(buffers, batch):
        scatter(buffers, batch)
        if next(calls) == 0:
            raise MemoryError

    with Agent(pool.address, namespace, 10) as agent:
        cache = agent.register_cache([layer])
        agent.put(["a"], cache[[0]])
        with mock.patch.object(portable._Buffers, "scatter", fail_once):
            assert agent.get(["a"], cache[[1]]) == [False]
            assert not layer[1].any()
            assert agent.get(["a"], cache[[1]]) == [True]


def test_a_get_that_starts_as_the_agent_closes_raises(stand_in, pool, namespace):
    with Agent(pool.address, namespace) as agent:
        cache = agent.register_cache([random_bytes(1, 100)])
        request = agent._request(["a"])
        request.locate.SetInParent()
        reply = agent._ask(request)
    with pytest.raises(RuntimeError, match="closed"):
        agent._transfers.start(request, reply, cache[[0]].values)


def test_rocm_takes_the_portable_path_though_it_calls_its_devices_cuda():
    device = torch.device("cuda", 3)
    with mock.patch.object(torch.version, "hip", None):
        assert runtime.cuda_ordinal(device) == 3
    with mock.patch.object(torch.version, "hip", "7.0"):
        assert runtime.cuda_ordinal(device) is None
