"""Tests AsyncAgent against a real pool: its results, its threads and its cancellations."""

import asyncio
import gc
import inspect
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support.blocks import count_hits, names, put_all, value_of
from support.pool import free_port, wait_until

from kvpool_client import Agent, AsyncAgent, ConfigError, PoolUnavailable, PutOutcome
from kvpool_client._proto import kvpool_pb2 as pb

STORED, PRESENT = PutOutcome.STORED, PutOutcome.PRESENT
# A call that waits for this long fails its test, since the tests' own waits are shorter.
NEVER_S = 300


@pytest.fixture(params=["shm", "tcp"])
def async_agent(request, pool, namespace):
    agent = AsyncAgent(pool.address, namespace, 10, shared_memory=request.param == "shm")
    yield agent
    asyncio.run(agent.close())


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def own_threads():
    return {t for t in threading.enumerate() if t.name in ("kvpool-calls", "kvpool-transfers")}


def record_transfers(agent):
    """Returns a list that gains the handle of each transfer that the agent starts."""
    handles, transfers = [], agent._agent._transfers
    start = transfers.start
    transfers.start = lambda *arguments: handles.append(start(*arguments)) or handles[-1]
    return handles


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


async def cancel(task):
    """Cancels a task at every turn of the loop, until it ends. Returns whether it was cancelled."""
    while task.cancel():
        await asyncio.sleep(0)
    return task.cancelled()


def test_it_has_every_call_of_agent_with_the_same_parameters():
    for name, call in inspect.getmembers(Agent, inspect.isfunction):
        if not name.startswith("_"):
            assert inspect.signature(getattr(AsyncAgent, name)) == inspect.signature(call)


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_give_what_they_give_on_agent(pool, namespace, async_agent, seed):
    rng = random.Random(seed)
    sizes = {key: rng.choice([0, 1, 999, 300_000]) for key in names("key", 30)}

    async def compare(agent):
        for _ in range(60):
            keys = rng.sample([*sizes], rng.randrange(5))
            call = rng.choice(["put", "get", "exists", "match_prefix", "sizes", "prefetch"])
            ours, theirs = [], []
            if call == "put":
                ours = theirs = [[value_of(key, sizes[key]) for key in keys]]
            elif call == "get":  # Into strided arrays, which need a copy back.
                ours, theirs = ([[np.ones(2 * sizes[k], "u1")[::2] for k in keys]] for _ in "ab")
            expected = getattr(agent, call)(keys, *theirs)
            assert await getattr(async_agent, call)(keys, *ours) == expected
            np.testing.assert_equal(ours, theirs)
        assert sum(await async_agent.exists(sizes)) > 5

    with Agent(pool.address, f"{namespace} blocking", 10) as agent:
        run(compare(agent))


def test_paged_caches_policies_and_dump_reports_work(async_agent):
    layer = np.arange(32).reshape(4, 8)
    cache = async_agent.register_cache([layer])
    report = pb.DumpReport(request_id=f"id {id(layer)}", finished=True, hash_bytes=1)

    async def use():
        assert await async_agent.put(["a", "b"], cache[[0, 1]], tags=["x"]) == [STORED] * 2
        assert await async_agent.get(["b", "a"], cache[[2, 3]]) == [True, True]
        assert await async_agent.retain(["a", "absent", "b"], 60) == 1
        assert await async_agent.retain(["a"], 0) == 0
        assert await async_agent.dump_report("unknown") is None
        waiting = asyncio.create_task(async_agent.dump_report(report.request_id, NEVER_S))
        assert await async_agent.exists(["a"]) == [True] and not waiting.done()
        async_agent._agent._master.exchange([], [report])
        assert (await waiting)["finished"]

    run(use())
    assert np.array_equal(layer[[3, 2]], layer[:2])
    assert len(async_agent.paths) == 1


def test_a_thousand_calls_at_once_share_round_trips_and_start_no_thread(async_agent):
    master = async_agent._agent._master

    async def round_trip(key):
        into = bytearray(1000)
        assert await async_agent.put([key], [value_of(key, 1000)]) == [STORED]
        assert await async_agent.get([key], [into]) == [True] and into == value_of(key, 1000)

    async def many():
        await round_trip("first")
        with (
            mock.patch.object(master, "exchange", wraps=master.exchange) as exchange,
            mock.patch.object(threading.Thread, "start", side_effect=AssertionError),
        ):
            await asyncio.gather(*map(round_trip, names("key", 1000)))
        assert exchange.call_count < 1500  # Of 3,000 requests.

    run(many())


def test_several_event_loops_share_one_agent(async_agent):
    async def use(name):
        for key in names(name, 20):
            assert await async_agent.put([key], [key.encode()]) == [STORED]
            assert await async_agent.sizes([key]) == [len(key)]

    with ThreadPoolExecutor(3) as threads:
        [*threads.map(run, map(use, "abc"))]


def test_a_bad_call_fails_alone(async_agent):
    async def use():
        await async_agent.put(["kept"], [b"safe"])
        refused = pb.Request(namespace_id=b"short", lookup=pb.Empty())
        return await asyncio.gather(
            async_agent.sizes(["kept"]),
            async_agent._pool.ask(refused),
            async_agent.get(["kept"], [bytearray(3)]),
            async_agent.exists("kept"),
            async_agent.exists(["kept"]),
            return_exceptions=True,
        )

    first, *errors, last = run(use())
    assert (first, last) == ([4], [True])
    assert [*map(type, errors)] == [ConfigError, ValueError, TypeError]


@pytest.mark.parametrize("seed", range(3))
def test_memory_is_the_callers_again_after_a_cancellation_at_any_moment(async_agent, seed):
    rng, size = random.Random(seed), 1 << 20
    handles = record_transfers(async_agent)

    async def cancel_soon(call):
        task, earlier = asyncio.create_task(call), len(handles)
        if rng.random() < 0.7:
            await until(lambda: len(handles) > earlier or task.done())
        for _ in range(rng.choice([0, 1, 2, 10, 100])):
            await asyncio.sleep(0)
        was_cancelled = await cancel(task)
        assert all(handle.done for handle in handles)
        return was_cancelled

    async def use():
        cancelled = 0
        for key in names("key", 10):
            value = value_of(key, size)
            memory = bytearray(value)
            cancelled += await cancel_soon(async_agent.put([key], [memory]))
            memory[:] = b"?" * size
            assert await async_agent.put([key], [value]) in ([STORED], [PRESENT])
            cancelled += await cancel_soon(async_agent.get([key], [memory]))
            assert memory in (b"?" * size, bytes(size), value)
            assert await async_agent.get([key], [memory]) == [True] and memory == value
        assert cancelled > 5

    run(use())


@pytest.mark.slow
def test_a_cancellation_waits_for_no_frozen_node_and_its_late_bytes_go_nowhere(cluster):
    master = cluster.master()
    node = cluster.node(master)
    size = 8 << 20

    async def use():
        async with AsyncAgent(master.address, None, NEVER_S, shared_memory=False) as agent:
            await agent.put(["old"], [value_of("old", size)])
            handles, source, into = record_transfers(agent), bytearray(size), bytearray(size)
            node.freeze()
            calls = [agent.put(["new"], [source]), agent.get(["old"], [into])]
            tasks = [*map(asyncio.create_task, calls)]
            await until(lambda: len(handles) == 2)
            await asyncio.sleep(0.05)
            assert [await cancel(task) for task in tasks] == [True, True]
            source[:] = into[:] = b"?" * size
            node.thaw()
            assert await agent.put(["new"], [value_of("new", size)]) == [STORED]
            assert count_hits(agent._agent, ["old", "new"], size) == 2
            assert into == b"?" * size

    run(use())


@pytest.mark.slow
def test_a_put_that_is_cancelled_before_its_tickets_arrive_gives_them_back(cluster):
    pool = cluster.serve()

    async def use():
        async with AsyncAgent(pool.address, None, NEVER_S) as agent:
            master = agent._agent._master
            await agent.exists(["a"])
            pool.freeze()
            with mock.patch.object(master, "exchange", wraps=master.exchange) as exchange:
                sent = asyncio.create_task(agent.put(["a"], [b"wrong"]))
                await until(lambda: exchange.called)
                queued = asyncio.create_task(agent.put(["b"], [b"wrong"]))
                await asyncio.sleep(0)
                assert await cancel(sent) and await cancel(queued)
            again = asyncio.create_task(agent.put(["a", "b"], [b"right"] * 2))
            await asyncio.sleep(0)
            pool.thaw()
            assert await again == [STORED] * 2

    run(use())


@pytest.mark.slow
def test_a_damaged_block_misses_and_is_dropped(cluster):
    pool = cluster.serve("4MB")

    async def use():
        async with AsyncAgent(pool.address, timeout_s=10) as agent:
            await agent.put(["a"], [b"right"])
            pool.corrupt()
            into = bytearray(b"stale")
            assert await agent.get(["a"], [into]) == [False] and into == bytes(5)
            assert await agent.put(["a"], [b"right"]) == [STORED]

    run(use())


@pytest.mark.slow
def test_a_frozen_master_fails_every_call_and_leaves_the_loop_running(cluster):
    pool = cluster.serve()

    async def use():
        async with AsyncAgent(pool.address, timeout_s=1) as agent:
            put_all(agent._agent, ["a"])
            pool.freeze()
            tasks = []
            for _ in range(5):
                tasks.append(asyncio.create_task(agent.exists(["a"])))
                await asyncio.sleep(0.02)
            assert not tasks[-1].done()
            errors = await asyncio.gather(*tasks, return_exceptions=True)
            assert {*map(type, errors)} == {PoolUnavailable}
            pool.thaw()
            while (await asyncio.gather(agent.exists(["a"]), return_exceptions=True)) != [[True]]:
                await asyncio.sleep(0.02)

    run(use())


@pytest.mark.slow
def test_a_slow_transfer_is_renewed_and_a_close_ends_it(cluster):
    master = cluster.master()
    node = cluster.node(master)

    async def use():
        agent = AsyncAgent(master.address, None, NEVER_S, shared_memory=False)
        await agent.put(["a"], [b"right"])
        node.freeze()
        client, into = agent._agent._master, bytearray(b"stale")
        with mock.patch.object(client, "exchange", wraps=client.exchange) as exchange:
            get = asyncio.create_task(agent.get(["a"], [into]))
            await until(lambda: exchange.called and exchange.call_args.kwargs["renewals"])
        await agent.close()
        assert await get == [False] and into == bytes(5)

    run(use())


def test_an_absent_master_is_named_in_the_error():
    async def use():
        async with AsyncAgent(address := f"127.0.0.1:{free_port()}") as agent:
            with pytest.raises(PoolUnavailable, match=address):
                await agent.put(["a"], [b"x"])

    run(use())


def test_an_agent_that_is_closed_or_forgotten_leaves_no_thread(pool):
    before = own_threads()
    closed, forgotten = AsyncAgent(pool.address), AsyncAgent(pool.address)
    assert len(own_threads() - before) == 4
    run(closed.close())
    with pytest.raises(RuntimeError, match="closed"):
        run(closed.exists(["a"]))
    del forgotten
    gc.collect()
    wait_until(lambda: own_threads() <= before)
