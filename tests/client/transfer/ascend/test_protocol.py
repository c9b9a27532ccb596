"""Tests real nodes and agents on the protocol ascend: the real NPU wheel, on the CANN stand-in."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.pool import run_kvpool, wait_until

from client.transfer.ascend import cann
from client.transfer.ascend.cann import PAGE_BYTES, on_the_npu_build
from kvpool_client import Agent, ConfigError, PutOutcome
from kvpool_client._common.transfer_engine import TransferEngine, check_available, current_npu

VALUE = np.random.default_rng(0).bytes(3_000_001)


def assert_round_trip(agent, key="a"):
    assert agent.put([key], [VALUE]) == [PutOutcome.STORED]
    assert_holds(agent, key)


def assert_holds(agent, key="a"):
    into = bytearray(len(VALUE))
    assert agent.get([key], [into]) == [True]
    assert into == VALUE


def remote_agent(pool, **settings):
    return Agent(pool.address, timeout_s=20, shared_memory=False, **settings)


@on_the_npu_build
def test_a_put_and_a_get_come_back_exact_and_the_segment_stays_shared(cluster, capfd):
    os.environ.pop("MC_LOG_LEVEL")
    flags = ("--protocol", "ascend", "--device-name", "npu:3", "--advertise", "localhost")
    pool = cluster.serve("64MB", *flags)
    with remote_agent(pool, protocol="ascend") as agent:
        assert_round_trip(agent)
        assert agent.paths == {pool.name: "ascend"}
    with Agent(pool.address, timeout_s=20) as local:
        assert_holds(local)
        assert local.paths == {pool.name: "shm"}
    pool.stop()

    for is_write in (True, False):
        assert sum(p.size for p in cann.pieces() if p.is_write == is_write) >= len(VALUE)
    assert cann.started() == {pool.process.pid: 3, os.getpid(): 0}
    wait_until(lambda: set(cann.stopped()) == {pool.process.pid, os.getpid()})
    assert cann.current_device() is None
    assert cann.refusals() == []
    assert "falling back" not in capfd.readouterr().err


@pytest.mark.parametrize("protocol", ["ascend", None])
@on_the_npu_build
def test_an_agent_takes_the_npu_of_the_thread_that_created_it(cluster, protocol):
    pool = cluster.serve("64MB", "--protocol", "ascend")
    cann.set_device(5)
    with remote_agent(pool, protocol=protocol) as agent:
        cann.set_device(6)
        assert_round_trip(agent)
    wait_until(cann.stopped)
    assert cann.started() == {pool.process.pid: 0, os.getpid(): 5}
    assert cann.current_device() == 6
    assert cann.refusals() == []


@on_the_npu_build
def test_the_node_that_an_agent_starts_shares_its_npu(cluster):
    master = cluster.master()
    cann.set_device(2)
    embedded_node = {"global_segment_size": "16MB", "socket_dir": cluster.socket_dir}
    with remote_agent(master, protocol="ascend", **embedded_node) as agent:
        assert_round_trip(agent)
    assert list(cann.started().values()) == [2, 2]
    assert cann.refusals() == []


@on_the_npu_build
def test_a_cache_in_ordinary_host_memory_is_staged(cluster):
    pool = cluster.serve("64MB", "--protocol", "ascend")
    layers = list(np.random.default_rng(0).integers(0, 256, (2, 4, 32 << 10), np.uint8))
    targets = [np.zeros_like(layer) for layer in layers]
    keys = list("abcd")
    with remote_agent(pool) as agent:
        assert set(agent.put(keys, agent.register_cache(layers)[:])) == {PutOutcome.STORED}
        assert all(agent.get(keys, agent.register_cache(targets)[:]))
    assert np.array_equal(layers, targets)
    assert cann.refusals() == []


@on_the_npu_build
def test_with_a_buffer_pool_the_segment_is_host_memory(cluster, monkeypatch):
    monkeypatch.setenv("ASCEND_BUFFER_POOL", "4:8")
    pool = cluster.serve("64MB", "--protocol", "ascend")
    with remote_agent(pool) as agent:
        assert_round_trip(agent)
    assert cann.refusals() == []


@pytest.mark.parametrize("auto_connect", ["0", "1"])
@on_the_npu_build
def test_any_thread_registers_device_memory_at_any_time_and_reads_it(monkeypatch, auto_connect):
    monkeypatch.setenv("ASCEND_AUTO_CONNECT", auto_connect)
    transfer_engine = TransferEngine("ascend", "127.0.0.1", "", npu=4)
    peer = TransferEngine("ascend", "127.0.0.1", "1")
    name = f"127.0.0.1:{peer.binding.get_rpc_port()}"
    target = peer.allocate(4096)
    assert (transfer_engine.reads_devices, transfer_engine.device_alignment) == (True, PAGE_BYTES)
    assert transfer_engine.version == "0.3.13.post1"

    def register_and_write(fill):
        cache = cann.device_bytes(PAGE_BYTES, npu=4)
        cache[:] = fill
        address = cache.ctypes.data
        transfer_engine.register(address, PAGE_BYTES, on_device=True)
        assert (
            transfer_engine.binding.batch_transfer_sync_write(
                name, [address + 64], [target], [4096]
            )
            == 0
        )
        assert cann.current_device() is None
        assert ctypes.string_at(target, 4096) == bytes([fill]) * 4096
        assert cann.pieces()[-1] == (os.getpid(), True, True, address + 64, 4096)
        return address

    with ThreadPoolExecutor(1) as thread:
        first, _ = thread.map(register_and_write, (1, 2))
    transfer_engine.unregister(first)
    assert cann.refusals() == []
    assert transfer_engine.binding.batch_transfer_sync_write(name, [first], [target], [4096]) != 0


@on_the_npu_build
def test_memory_that_ascend_cannot_take_is_refused_with_the_cause():
    transfer_engine = TransferEngine("ascend", "127.0.0.1", "")
    own, foreign = (cann.device_bytes(PAGE_BYTES, npu).ctypes.data for npu in (0, 1))
    with pytest.raises(ConfigError, match="multiple of 2097152"):
        transfer_engine.register(own + 4096, 4096, on_device=True)
    with pytest.raises(ConfigError, match="own NPU"):
        transfer_engine.register(foreign, PAGE_BYTES, on_device=True)
    with pytest.raises(ConfigError, match="only host memory that CANN allocated"):
        transfer_engine.register(np.zeros(4096).ctypes.data, 4096)

    cann.set_device(0)
    pinned = ctypes.c_void_p()
    assert cann.runtime().aclrtMallocHost(ctypes.byref(pinned), ctypes.c_size_t(4096)) == 0
    transfer_engine.register(pinned.value, 4096)
    with pytest.raises(ConfigError, match="overlaps"):
        transfer_engine.register(pinned.value, 4096)


@on_the_npu_build
def test_a_start_that_fails_says_why():
    ran = run_kvpool("node", "--protocol", "ascend", "--device-name", "8")
    assert ran.returncode == 2
    assert "there is no NPU 8" in ran.stderr and "from 0 to 7" in ran.stderr
    ran = run_kvpool("node", "--protocol", "ascend", LD_LIBRARY_PATH="")
    assert ran.returncode == 2 and "Install CANN" in ran.stderr
    with pytest.raises(ConfigError, match=r"did not start.*one of this host's"):
        TransferEngine("ascend", "192.0.2.1", "")
    assert cann.refusals() == ["the AdxlEngine cannot listen at its name"]


@on_the_npu_build
def test_the_npu_build_moves_bytes_only_by_the_protocol_that_it_reports(cluster, monkeypatch):
    with pytest.raises(ConfigError, match="NPU build has no rdma"):
        check_available("rdma")
    with pytest.raises(ConfigError, match="needs an EFA build"):
        check_available("efa")

    with remote_agent(cluster.serve("64MB", "--protocol", "engine-tcp")) as agent:
        assert_round_trip(agent)
    assert cann.started() == {}

    monkeypatch.setenv("MC_FORCE_TCP", "1")
    with remote_agent(cluster.serve("64MB", "--protocol", "ascend")) as agent:
        assert_round_trip(agent)
    assert sum(piece.size for piece in cann.pieces()) >= 2 * len(VALUE)


@on_the_npu_build
def test_the_doctor_reads_by_ascend_and_warns_until_a_link_is_chosen(cluster):
    pool = cluster.serve("64MB", "--protocol", "ascend")
    doctor = ("doctor", "--master", pool.address)
    settings = {"KVPOOL_SHARED_MEMORY": "false", "KVPOOL_TIMEOUT_S": "20"}
    output = run_kvpool(*doctor, **settings).stdout
    assert ": by ascend" in output and "came back intact" in output and "HCCS" in output
    assert "HCCS" not in run_kvpool(*doctor, **settings, HCCL_INTRA_ROCE_ENABLE="1").stdout


@pytest.mark.parametrize("name", ["mlx5_0", "npu", "npu:-1", "0,1", "cuda:0"])
def test_a_device_name_that_is_not_one_npu_is_refused(refusal, name):
    error = refusal("config", "check", "--protocol", "ascend", "--device-name", name)
    assert f"device_name={name!r} does not name one NPU" in error


def test_no_thread_has_an_npu_where_the_runtime_is_not_loaded():
    assert [current_npu(protocol) for protocol in ("ascend", "rdma", None)] == [None] * 3
