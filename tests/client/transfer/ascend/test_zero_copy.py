"""Tests that the real NPU wheel, called by the native workers, reads puts from the cache itself."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from client.transfer.ascend import cann
from client.transfer.ascend.backend import backend_under, register_buffers
from client.transfer.ascend.cann import on_the_npu_build
from kvpool_client import Agent, PutOutcome
from kvpool_client._memory.views import Span

PIECE_BYTES = (4096, 100, 300_000)


def layers_on_the_npu():
    """Return layers of four blocks. They start off a 2 MiB boundary, as torch's tensors do."""
    memory = cann.device_bytes(4 << 20)
    layers = []
    memory[:] = np.random.default_rng(0).integers(1, 256, len(memory))
    for number, size in enumerate(PIECE_BYTES):
        layers.append(memory[512 + (number << 20) :][: 4 * size].reshape(4, size))
    return layers


def assert_read_in_place(layers, block):
    in_place = [(p.address, p.size) for p in cann.pieces() if p.is_write and p.on_device]
    assert sorted(in_place) == [(x[block].ctypes.data, x[block].nbytes) for x in layers[::2]]
    assert not [piece for piece in cann.pieces() if piece.on_device and not piece.is_write]
    assert all(np.array_equal(layer[0], layer[block]) for layer in layers)
    assert cann.refusals() == []


@on_the_npu_build
def test_an_agent_puts_from_the_cache_itself_on_the_portable_path(cluster, caplog):
    torch = pytest.importorskip("torch")
    pool = cluster.serve("64MB", "--protocol", "ascend")
    layers = layers_on_the_npu()
    on_the_npu = mock.patch(
        "kvpool_client._memory.views.place_of", lambda tensor: (tensor.data_ptr(), tensor.device)
    )
    with on_the_npu, Agent(pool.address, timeout_s=20, shared_memory=False) as agent:
        agent.put(["before the cache is registered"], [b"x"])
        cache = agent.register_cache(map(torch.from_numpy, layers))
        assert agent.put(["a"], cache[[2]]) == [PutOutcome.STORED]
        assert agent.get(["a"], cache[[0]]) == [True]
    assert_read_in_place(layers, 2)
    assert "from Python" not in caplog.text


@on_the_npu_build
def test_the_backend_puts_from_the_cache_itself(cluster):
    pytest.importorskip("vllm")
    import torch

    pool = cluster.serve("64MB", "--protocol", "ascend")
    layers = layers_on_the_npu()
    with (
        backend_under("0.35.0rc1") as backend_class,
        mock.patch("kvpool_client.ascend._current_npu", lambda: torch.device("cpu")),
        mock.patch(
            "kvpool_client._memory.views.place_of", lambda x: (x.data_ptr(), torch.device("cpu"))
        ),
    ):
        settings = {"master": pool.address, "shared_memory": False, "timeout_s": 20}
        backend = backend_class(None, extra_config=settings)
        register_buffers(backend, [(layer.ctypes.data, layer.nbytes) for layer in layers])
        addresses = [[layer[block].ctypes.data for layer in layers] for block in range(4)]
        assert backend.put(["a"], addresses[3:], [PIECE_BYTES]) == [True]
        assert backend.get(["a"], addresses[:1], [PIECE_BYTES]) == [0]
        backend.close()
    assert_read_in_place(layers, 3)


@on_the_npu_build
def test_an_agent_runs_its_transfer_engine_on_the_npu_of_its_cache(cluster):
    pool = cluster.serve("64MB", "--protocol", "ascend")
    memory = cann.device_bytes(1 << 20, npu=4)
    cann.set_device(1)
    with Agent(pool.address, timeout_s=20, shared_memory=False) as agent:
        npu = SimpleNamespace(type="npu", index=4)
        agent._transfers.transports.nics.register([Span(memory.ctypes.data, memory.nbytes, npu)])
        assert agent.put(["a"], [b"x"]) == [PutOutcome.STORED]
    assert sorted(cann.started().values()) == [0, 4]
    assert cann.refusals() == []
