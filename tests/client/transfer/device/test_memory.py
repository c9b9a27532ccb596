"""Tests what the device paths cost the engine: device memory, pinning, and calls into torch."""

from unittest import mock

import pytest
import torch
from support.blocks import names
from support.pool import wait_until
from torch.utils._python_dispatch import TorchDispatchMode

from client.transfer.device.caches import pin, pinned_bytes, random_bytes, traffic
from kvpool_client import Agent, PutOutcome
from kvpool_client._transfer.device.portable import PortablePath

pytestmark = pytest.mark.slow

MIB = 1 << 20
OWN_PINNED_BYTES = 6 * (4 * MIB + (640 << 10))  # The six bounce buffers and their tables.


def wait_until_the_self_test_is_unpinned(stand_in):
    wait_until(lambda: stand_in.count("pinned_bytes") == OWN_PINNED_BYTES)


def put_and_get(agent, cache, name, count=4):
    keys = names(name, count)
    assert set(agent.put(keys, cache[:count])) == {PutOutcome.STORED}
    assert agent.get([*keys, "absent"], cache[count : 2 * count + 1]) == [True] * count + [False]


def test_the_native_path_takes_all_its_device_memory_at_registration(
    stand_in, pool, namespace, caplog
):
    caplog.set_level("INFO")
    with Agent(pool.address, namespace, 10, shared_memory=False) as agent:
        assert stand_in.count("allocated_bytes") == 0
        cache = agent.register_cache([random_bytes(9, MIB)])
        taken = stand_in.count("allocated_bytes")
        assert 0 < taken <= 128 * MIB
        assert f"takes {taken >> 20} MiB" in caplog.text
        for name in ("cuMemAlloc_v2", "cuMemHostAlloc", "cuStreamCreateWithPriority"):
            stand_in.fail(name)
        put_and_get(agent, cache, "first")
        put_and_get(agent, agent.register_cache([random_bytes(9, 5000)]), "second")
    assert stand_in.count("allocated_bytes") == stand_in.count("pinned_bytes") == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_a_gpu_transfers_take_nothing_from_torchs_allocator(gpu, pool, namespace):
    layer = random_bytes(9, MIB, device=gpu.device)
    with Agent(pool.address, namespace, 10) as agent:
        before = torch.cuda.memory_allocated()
        cache = agent.register_cache([layer])
        registered = torch.cuda.memory_allocated()
        assert registered - before <= 128 * MIB
        torch.cuda.reset_peak_memory_stats()
        put_and_get(agent, cache, "a")
        assert torch.cuda.max_memory_allocated() == registered


class Operations(TorchDispatchMode):
    """A recorder of every torch operation, and of those whose result has memory of its own."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.allocating = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = [x for x in (*args, *(kwargs or {}).values()) if torch.is_tensor(x)]
        result = operation(*args, **(kwargs or {}))
        self.names.append(str(operation))
        start = result.untyped_storage().data_ptr()
        if result.numel() and start not in {x.untyped_storage().data_ptr() for x in given}:
            self.allocating.append(str(operation))
        return result


def test_the_portable_path_makes_the_same_calls_for_any_layers_and_allocates_nothing(
    portable_stand_in, pool, namespace
):
    run_call = PortablePath._run_call

    def operations_for(agent, layers, count):
        cache = agent.register_cache(layers)
        operations = Operations()

        def counted(path, call):
            with operations:
                return run_call(path, call)

        with mock.patch.object(PortablePath, "_run_call", counted):
            # The path's thread sees the patch only after its next call.
            put_and_get(agent, cache, f"before {len(layers)}", 1)
            operations.names.clear()
            put_and_get(agent, cache, f"{len(layers)} layers", count)
        assert not operations.allocating
        return sorted(operations.names)

    with Agent(pool.address, namespace, 10) as agent:
        few = operations_for(agent, [random_bytes(3, 8192)], 1)
        storages = [random_bytes(41, size) for _ in range(61) for size in (41984, 8448)]
        assert operations_for(agent, storages, 4) == few
        assert few and not [name for name in few if "index_fill" in name]  # Not in place on NPUs.
        assert agent._transfers.device_path(torch.device("cpu")).device_bytes <= 128 * MIB


def test_pinning_waits_to_be_asked_and_goes_in_small_steps_with_pauses(cluster, stand_in):
    with Agent(cluster.serve("256MB").address, timeout_s=10) as agent:
        agent.register_cache([random_bytes(1, MIB)])
        wait_until(lambda: agent.paths)
        wait_until_the_self_test_is_unpinned(stand_in)
        assert pinned_bytes(agent) == 0
        stand_in.reset()
        pin(agent, 256 * MIB)
        assert stand_in.count("largest_pin_bytes") == 8 * MIB
        # The stand-in takes at least 838 microseconds for a step.
        assert stand_in.count("shortest_pin_pause_us") >= 2 * 838


def test_each_pinned_range_is_used_and_a_failure_only_slows_the_rest(cluster, stand_in, caplog):
    pool = cluster.serve("64MB")
    layer = random_bytes(33, MIB)
    with Agent(pool.address, timeout_s=10) as agent:
        cache = agent.register_cache([layer])
        wait_until_the_self_test_is_unpinned(stand_in)
        stand_in.fail("cuMemHostRegister_v2", after=2)
        agent._transfers.start_pinning()
        wait_until(lambda: "pinned 16 of 64 MiB" in caplog.text)
        agent.put(names("pinned", 15), cache[:15])
        wait_until(lambda: traffic(pool, "moved_bytes") == 15 * MIB)
        assert traffic(pool, "staged_bytes") == 0
        put_and_get(agent, cache, "not pinned", 16)
    assert torch.equal(layer[:16], layer[16:32])
    assert traffic(pool, "staged_bytes") >= 2 * 15 * MIB
    assert stand_in.count("pinned_bytes") == 0


def test_pinning_stops_before_page_tables_could_fill_the_gpu(stand_in, pool, namespace, caplog):
    with Agent(pool.address, namespace, 10) as agent:
        cache = agent.register_cache([random_bytes(9, MIB)])
        stand_in.set_free_bytes(100 * MIB)
        put_and_get(agent, cache, "a")
        wait_until(lambda: "too little free memory" in caplog.text)
        assert pinned_bytes(agent) == 0


def test_a_node_that_ends_is_unpinned_and_its_successor_is_pinned(cluster, stand_in):
    master = cluster.master()
    node = cluster.node(master, "24MB")
    with Agent(master.address, timeout_s=10) as agent:
        cache = agent.register_cache([random_bytes(9, MIB)])
        for name in ("first", "second"):
            put_and_get(agent, cache, name)
            wait_until(lambda: pinned_bytes(agent) == 24 * MIB)
            node.kill()
            wait_until(lambda: stand_in.count("pinned_bytes") == OWN_PINNED_BYTES)
            node.start()
