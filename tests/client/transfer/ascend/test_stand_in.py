"""Tests that the CANN stand-in refuses each broken rule. They call Mooncake without kvpool."""

import ctypes
import importlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from client.transfer.ascend import cann
from client.transfer.ascend.cann import PAGE_BYTES, on_the_npu_build


def initialize(host="127.0.0.1"):
    transfer_engine = importlib.import_module("mooncake.engine").TransferEngine()
    return transfer_engine, transfer_engine.initialize(host, "P2PHANDSHAKE", "ascend", "")


def start():
    cann.set_device(0)
    transfer_engine, code = initialize()
    assert code == 0
    return transfer_engine


def registered(transfer_engine, size=4096):
    memory = cann.device_bytes(size)
    assert transfer_engine.register_memory(memory.ctypes.data, size, "npu:0") == 0
    return memory


@on_the_npu_build
def test_a_transfer_engine_needs_a_device_on_each_thread_and_an_ip_address():
    assert initialize()[1] != 0
    transfer_engine = start()
    memory = cann.device_bytes(4096)
    address = memory.ctypes.data
    with ThreadPoolExecutor(1) as without_device:
        assert (
            without_device.submit(transfer_engine.register_memory, address, 4096, "npu").result()
            != 0
        )
        assert transfer_engine.register_memory(address, 4096, "npu") == 0
        assert without_device.submit(transfer_engine.unregister_memory, address).result() != 0
        pointer = ctypes.byref(ctypes.c_void_p())
        assert without_device.submit(cann.runtime().aclrtMallocHost, pointer, 64).result() != 0
    assert initialize("localhost")[1] != 0
    assert cann.refusals() == [
        "no device is set",
        "the AdxlEngine's name is not an IP address and port",
    ]


@on_the_npu_build
def test_memory_of_the_wrong_kind_is_refused():
    transfer_engine = start()
    ordinary = np.zeros(4096, np.uint8).ctypes.data
    own, foreign = (cann.device_bytes(PAGE_BYTES, npu).ctypes.data for npu in (0, 1))
    for address, location, rule in [
        (own + 4096, "npu:0", "device memory is not aligned to 2 MiB"),
        (foreign, "npu:1", "device memory is another NPU's"),
        (ordinary, "npu:0", "that is not device memory"),
        (ordinary, "cpu", "host memory is not from aclrtMallocHost"),
        (own, "cpu", "host memory is not from aclrtMallocHost"),
    ]:
        before = cann.refusals()
        assert transfer_engine.register_memory(address, 4096, location) != 0
        assert cann.refusals() == [*before, rule]


@on_the_npu_build
def test_a_transfer_must_lie_in_memory_that_was_registered_before_connecting():
    transfer_engine = start()
    peer = start()
    source = registered(transfer_engine)
    target = registered(peer)
    source[:] = 7

    def write(local, remote):
        """Its code, and the rules that it broke."""
        name = f"127.0.0.1:{peer.get_rpc_port()}"
        seen = len(cann.refusals())
        code = transfer_engine.batch_transfer_sync_write(name, [local], [remote], [4096])
        return code, set(cann.refusals()[seen:])

    here = source.ctypes.data
    there = target.ctypes.data
    assert write(here + 1, there) == (-1, {"local memory is not registered"})
    assert write(here, there + 1) == (-1, {"remote memory is not registered"})
    assert not target.any() and cann.pieces() == []

    assert write(here, there) == (0, set())
    assert (target == 7).all()
    assert [piece[1:] for piece in cann.pieces()] == [(True, True, here, 4096)]
    # Mooncake answers the refusal by connecting again, so its second try succeeds.
    late = registered(transfer_engine).ctypes.data
    assert write(late, there) == (0, {"local memory was registered after connecting"})


@on_the_npu_build
def test_a_transfer_engine_must_stop_in_its_own_context_and_before_its_memory_is_freed():
    transfer_engine = start()
    host = ctypes.c_void_p()
    assert cann.runtime().aclrtMallocHost(ctypes.byref(host), ctypes.c_size_t(4096)) == 0
    assert transfer_engine.register_memory(host.value, 4096, "cpu") == 0
    assert cann.runtime().aclrtFreeHost(host) == 0
    cann.set_device(1)
    del transfer_engine
    assert set(cann.refusals()) == {
        "the context is another NPU's",
        "memory was freed while it was registered",
    }
