"""Tests that over a NIC a put is read from the KV cache itself, and a get is staged."""

import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from support.blocks import names
from support.cuda_stand_in.gpu import DEVICE, tensors_on_gpu
from support.pool import wait_until

from client.transfer.device.caches import on_host, random_bytes, results_of, start_put, traffic
from client.transfer.device.recording_transfer_engine import RecordingTransferEngine
from kvpool_client import Agent, PutOutcome
from kvpool_client._transfer.device import portable
from kvpool_client._transfer.handle import Result

pytest.importorskip("mooncake.engine", exc_type=ImportError)  # For the node.
pytestmark = pytest.mark.slow

KEYS = names("block", 3)
IDS = [4, 0, 2]


@pytest.fixture(params=["native", "portable"])
def driver(request):
    with tensors_on_gpu(is_nvidia=request.param == "native") as driver:
        yield driver


@pytest.fixture
def node(cluster):
    return cluster.serve("64MB", "--protocol", "engine-tcp")


def remote_agent(node):
    return Agent(node.address, timeout_s=20, shared_memory=False)


def pieces_of(driver, layers, piece_bytes):
    """The device address of each byte of the blocks IDS that lies in a piece of these layers."""
    starts = [driver.address_of(layer[block]) for layer in layers for block in IDS]
    sizes = [size for size in piece_bytes for _ in IDS]
    return np.sort(np.concatenate([*map(np.arange, starts, np.add(starts, sizes))]))


def assert_stored(node, layers):
    into = [np.zeros_like(on_host(layer)) for layer in layers]
    with Agent(node.address) as host:
        assert all(host.get(KEYS, host.register_cache(into)[IDS]))
    assert all(np.array_equal(a[IDS], on_host(b)[IDS]) for a, b in zip(into, layers, strict=True))


def test_every_piece_of_4_kib_or_more_is_read_from_the_cache_itself(node, driver):
    # The first is 1,000 bytes short of a part, so that the next is cut into a sliver and the rest.
    large_bytes = [(256 << 10) - 5096, 4096, 4096, 300_000]
    small_bytes = 4088 + 16 * 256
    large = [random_bytes(6, size) for size in large_bytes]
    small = [random_bytes(6, 4088), random_bytes(6, 16, 2, 256)[:, :, 1]]
    layers = [*large[:3], small[0], large[3], small[1]]
    transfer_engine = RecordingTransferEngine(node)
    with transfer_engine.installed(), remote_agent(node) as agent:
        cache = agent.register_cache(layers)
        downloaded = driver.count("to_host_bytes")
        assert set(agent.put(KEYS, cache[IDS])) == {PutOutcome.STORED}
        downloaded = driver.count("to_host_bytes") - downloaded
    in_place = [
        np.arange(p.address, p.address + p.size) for p in transfer_engine.pieces if p.on_device
    ]
    assert np.array_equal(np.sort(np.concatenate(in_place)), pieces_of(driver, large, large_bytes))
    assert traffic(node, "staged_bytes", "put") == len(IDS) * small_bytes
    assert downloaded < len(IDS) * (small_bytes + sum(large_bytes) / 100)
    assert_stored(node, layers)


def test_pieces_at_odd_addresses_are_read_in_place_too(node, driver):
    layers = [random_bytes(6, 5003)[:, 1:], random_bytes(6, 4099)]
    transfer_engine = RecordingTransferEngine(node)
    with transfer_engine.installed(), remote_agent(node) as agent:
        assert set(agent.put(KEYS, agent.register_cache(layers)[IDS])) == {PutOutcome.STORED}
    assert sum(piece.size for piece in transfer_engine.pieces if piece.on_device) == 3 * (
        5002 + 4099
    )
    assert_stored(node, layers)


def test_a_get_never_lets_the_nic_write_to_the_cache(node, driver):
    layer = random_bytes(6, 1 << 20)
    transfer_engine = RecordingTransferEngine(node)
    with transfer_engine.installed(), remote_agent(node) as agent:
        cache = agent.register_cache([layer])
        agent.put(KEYS, cache[:3])
        assert all(agent.get(KEYS, cache[3:]))
    assert torch.equal(layer[:3], layer[3:])
    reads = [piece for piece in transfer_engine.pieces if not piece.is_write]
    assert reads and not any(piece.on_device for piece in reads)
    assert [traffic(node, "staged_bytes", way) for way in ("put", "get")] == [0, 3 << 20]


def test_a_cache_that_cannot_be_registered_is_staged_with_a_warning(node, driver, caplog):
    layers = [random_bytes(6, 8192)]
    transfer_engine = RecordingTransferEngine(node, has_gpudirect=False)
    with transfer_engine.installed(), remote_agent(node) as agent:
        assert set(agent.put(KEYS, agent.register_cache(layers)[IDS])) == {PutOutcome.STORED}
    assert "will stage its puts in host memory, since there is no GPUDirect" in caplog.text
    assert traffic(node, "staged_bytes", "put") == 3 * 8192
    assert_stored(node, layers)


def test_a_device_whose_64_bit_sums_are_wrong_stages_its_puts(node, portable_stand_in, caplog):
    layers = [random_bytes(6, 8192)]
    transfer_engine = RecordingTransferEngine(node)
    exact_sum = portable._Buffers.sum

    def sum_in_32_bits(buffers, batch):
        exact_sum(buffers, batch)
        buffers._host_column(batch, portable._PRODUCTS).bitwise_and_(0xFFFFFFFF)

    wrong_sums = mock.patch.object(portable._Buffers, "sum", sum_in_32_bits)
    with wrong_sums, transfer_engine.installed(), remote_agent(node) as agent:
        assert set(agent.put(KEYS, agent.register_cache(layers)[IDS])) == {PutOutcome.STORED}
    assert "will stage any puts" in caplog.text
    assert not any(piece.on_device for piece in transfer_engine.pieces)
    assert_stored(node, layers)


def test_a_cache_is_kept_alive_only_while_a_nic_has_it(node, stand_in):
    transfer_engine = RecordingTransferEngine(node)
    with transfer_engine.installed(), remote_agent(node) as agent:
        replaced, current = (agent.register_cache([random_bytes(1, 8192)]) for _ in range(2))
        tensors = [weakref.ref(cache._paged.views[0].owner) for cache in (replaced, current)]
        del replaced
        assert tensors[0]() is None
        assert agent.put(["a"], current[[0]]) == [PutOutcome.STORED]
        del current
        assert tensors[1]() is not None
        transfer_engine.batch_transfer_sync_write = lambda *pieces: -1
        assert agent.put(["b"], [b"x"]) == [PutOutcome.TRANSFER_FAILED]
    assert tensors[1]() is None
    assert (
        len(transfer_engine.registered) == 1
    )  # The staging buffer, which the failed put may still use.


@pytest.mark.parametrize("settings", [{}, {"shared_memory": False, "protocol": "tcp"}])
def test_shared_memory_and_tcp_register_nothing(node, driver, settings):
    transfer_engine = RecordingTransferEngine(node)
    with transfer_engine.installed(), Agent(node.address, timeout_s=20, **settings) as agent:
        cache = agent.register_cache([random_bytes(6, 8192)])
        agent._upkeep._start_nic()
        assert set(agent.put(KEYS, cache[IDS])) == {PutOutcome.STORED}
    assert not transfer_engine.registered


def test_the_nic_reads_nothing_until_the_engines_queued_work_has_ended(node, stand_in):
    layer = random_bytes(2, 8192)
    computed = random_bytes(8192)
    transfer_engine = RecordingTransferEngine(node)
    with transfer_engine.installed(), remote_agent(node) as agent:
        cache = agent.register_cache([layer])
        agent.put(["warm"], cache[[1]])
        transfer_engine.pieces.clear()
        with stand_in.holding("engine"):
            stand_in.engine_copy(layer[0], computed)
            put = start_put(agent, ["held"], cache[[0]])
            time.sleep(0.1)
            assert not transfer_engine.pieces
        assert results_of(put) == {Result.MOVED}
    assert transfer_engine.pieces[0].on_device


def test_the_portable_path_holds_the_nic_back_for_its_event_too(
    node, portable_stand_in, monkeypatch
):
    transfer_engine = RecordingTransferEngine(node)
    step_ended = threading.Event()
    with transfer_engine.installed(), remote_agent(node) as agent:
        cache = agent.register_cache([random_bytes(2, 8192)])
        agent.put(["warm"], cache[[1]])
        transfer_engine.pieces.clear()
        monkeypatch.setattr(
            torch.get_device_module(DEVICE).Event, "query", lambda _: step_ended.is_set()
        )
        put = start_put(agent, ["held"], cache[[0]])
        time.sleep(0.1)
        assert not transfer_engine.pieces
        step_ended.set()
        assert results_of(put) == {Result.MOVED}


def test_no_call_of_the_transfer_engine_starts_a_thread(node, stand_in):
    transfer_engine = RecordingTransferEngine(node)
    with transfer_engine.installed(), remote_agent(node) as agent:
        cache = agent.register_cache([random_bytes(1, 8192)])
        for key in names("call", 50):
            assert agent.put([key], cache[[0]]) == [PutOutcome.STORED]
    assert len(transfer_engine.threads) <= 5
    wait_until(lambda: not any(thread.is_alive() for thread in transfer_engine.threads))
