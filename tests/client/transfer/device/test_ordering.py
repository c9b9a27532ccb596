"""Tests what a transfer waits for: the engine's stream, the other direction, or a frozen node."""

import time

import pytest
import torch
from support.blocks import names
from support.pool import wait_until

from client.transfer.device.caches import pin, random_bytes, results_of, start_get, start_put
from kvpool_client import Agent, PutOutcome
from kvpool_client._transfer.handle import Result

pytestmark = pytest.mark.slow

BLOCK_BYTES = 1 << 20
LONG_ENOUGH_S = 0.1  # For a transfer that wrongly goes ahead to show it.


@pytest.fixture(params=["shm", "tcp"])
def agent(request, stand_in, pool, namespace):
    with Agent(pool.address, namespace, 10, shared_memory=request.param == "shm") as agent:
        yield agent


def test_a_put_reads_nothing_until_the_engines_queued_work_has_ended(agent, stand_in):
    layer = torch.zeros(2, BLOCK_BYTES, dtype=torch.uint8)
    computed = random_bytes(BLOCK_BYTES)
    cache = agent.register_cache([layer])
    launches = stand_in.count("cuLaunchKernel")
    with stand_in.holding("engine"):
        stand_in.engine_copy(layer[0], computed)
        put = start_put(agent, ["held"], cache[[0]])
        time.sleep(LONG_ENOUGH_S)
        assert not put.done and stand_in.count("cuLaunchKernel") == launches
    assert results_of(put) == {Result.MOVED}


def test_a_get_crosses_the_bus_during_the_engines_step_and_writes_only_after_it(agent, stand_in):
    layer = random_bytes(3, BLOCK_BYTES)
    engines_output = random_bytes(2, BLOCK_BYTES)
    cache = agent.register_cache([layer])
    agent.put(["a"], cache[[0]])
    before = layer.clone()
    uploaded = stand_in.count("to_device_bytes")
    with stand_in.holding("engine"):
        stand_in.engine_copy(layer[1:], engines_output)
        get = start_get(agent, ["a", "absent"], cache[[1, 2]])
        wait_until(lambda: stand_in.count("to_device_bytes") >= uploaded + BLOCK_BYTES)
        time.sleep(LONG_ENOUGH_S)
        assert not get.done and torch.equal(layer, before)
    assert results_of(get) == {Result.MOVED, Result.NO_TICKET}
    assert torch.equal(layer[1], layer[0]) and not layer[2].any()


def test_an_engine_step_longer_than_the_timeout_fails_nothing(stand_in, pool, namespace):
    layer = random_bytes(96, BLOCK_BYTES)
    keys = names("long step", 48)
    with Agent(pool.address, namespace, 1.0, shared_memory=False) as agent:
        cache = agent.register_cache([layer])
        stand_in.set_delay(0)
        wait_until(lambda: agent.put(keys, cache[:48]) and all(agent.exists(keys)))
        with stand_in.holding("engine"):
            transfers = [start_get(agent, keys, cache[48:]), start_put(agent, ["b"], cache[[0]])]
            time.sleep(2)
        assert [*map(results_of, transfers)] == [{Result.MOVED}] * 2


def test_a_cancelled_put_ends_without_waiting_for_the_engine(agent, stand_in):
    cache = agent.register_cache([random_bytes(1, BLOCK_BYTES)])
    with stand_in.holding("engine"):
        put = start_put(agent, ["cancelled"], cache[[0]])
        put.cancel()
        assert results_of(put) == {Result.FAILED}


@pytest.mark.parametrize("held", ["to_host", "to_device"])
def test_puts_and_gets_use_the_bus_at_the_same_time(cluster, stand_in, held):
    pool = cluster.serve("192MB")
    keys = names("stored", 80)
    with Agent(pool.address, timeout_s=20) as agent:
        cache = agent.register_cache([random_bytes(160, BLOCK_BYTES)])
        stand_in.set_delay(0)
        pin(agent, 192 << 20)
        agent.put(keys, cache[:80])
        with stand_in.holding(held):
            put = start_put(agent, names("new", 80), cache[:80])
            get = start_get(agent, keys, cache[80:])
            stalled, free = (put, get) if held == "to_host" else (get, put)
            assert results_of(free) == {Result.MOVED}
            assert not stalled.done
        assert results_of(stalled) == {Result.MOVED}


@pytest.mark.parametrize("protocol", ["tcp", "engine-tcp"])
def test_frozen_nodes_delay_no_transfer_to_a_healthy_one(cluster, gpu, protocol):
    if protocol != "tcp":
        pytest.importorskip("mooncake.engine", exc_type=ImportError)
    master = cluster.master()
    layer = random_bytes(160, BLOCK_BYTES, device=gpu.device)
    with Agent(master.address, timeout_s=120, shared_memory=False) as agent:
        cache = agent.register_cache([layer])
        nodes = []
        requests = []
        for number in range(4):  # Each newcomer is by far the emptiest, and gets the next blocks.
            nodes.append(cluster.node(master, f"{64 + 40 * number}MB", "--protocol", protocol))
            keys = names(f"node {number}", 32)
            assert set(agent.put(keys, cache[:32])) == {PutOutcome.STORED}
            request = agent._request(keys)
            request.locate.SetInParent()
            requests.append((request, agent._ask(request)))
            assert [node.name for node in requests[-1][1].nodes] == [nodes[-1].name]

        def start(number):
            blocks = cache[32 * (number + 1) : 32 * (number + 2)]
            return agent._transfers.start(*requests[number], blocks.values)

        for node in nodes[:3]:
            node.freeze()
        stuck = [start(number) for number in range(3)]
        time.sleep(LONG_ENOUGH_S)
        assert results_of(start(3)) == {Result.MOVED}
        assert not any(get.done for get in stuck)
        for get in stuck:
            get.cancel()
        assert [*map(results_of, stuck)] == [{Result.FAILED}] * 3
        for node in nodes[:3]:
            node.thaw()
        time.sleep(0.5)  # For late bytes, if any are to come.
    assert torch.equal(layer[128:], layer[:32]) and not layer[32:128].any()
