"""Loads, from the lookup to the recompute of whatever failed."""

from unittest import mock

import numpy as np
import pytest
from support.pool import free_port, wait_until
from support.vllm.sim import Gate, prompt

from kvpool_client._transfer.handle import Result

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 8 * 16 + 1)
schedulers = pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])


def test_the_simulation_notices_wrong_kv(engine):
    same_name = {"extra": {"weights_id": "a lie"}}
    engine(**same_name).run(TOKENS)
    with pytest.raises(AssertionError, match=r"model\.layers"):
        engine(weights=2.0, **same_name).run(TOKENS)


@schedulers
@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 33])
@pytest.mark.parametrize("local", [0, 16])
def test_a_full_hit_leaves_a_token_to_compute(engine, length, local, async_scheduling):
    sim, tokens = engine(async_scheduling=async_scheduling), prompt(0, 40)
    sim.run(tokens[:length])
    sim.forget()
    if local:
        sim.run(tokens[: local + 1])
    reusable = (length - 1) // 16 * 16
    assert sim.hit(tokens[:length], request_id="again") == max(0, reusable - local)
    assert sim.computed["again"] == length - reusable >= 1


@schedulers
@pytest.mark.parametrize("nested", [False, True], ids=["alone", "in MultiConnector"])
def test_a_failed_block_is_reported_with_the_load_and_recomputed(
    engine, nested, async_scheduling, log
):
    engine().run(TOKENS)
    sim = engine(nested=nested, tp=2, async_scheduling=async_scheduling)
    assert len({r for r in log.records if "policy to 'recompute'" in r.message}) == 2  # One each.
    gate = Gate(sim, puts=False, ranks=[1])
    sim.add(TOKENS, 4)
    sim.step_until(lambda: gate.held)
    gate.held[0].fail(5)
    gate.open()
    sim.drain()
    sim.check("r0", 4)
    assert sim.reports["r0"]["loaded_tokens"] == 5 * 16
    assert sim.computed["r0"] == len(TOKENS) - 5 * 16 + 3


@schedulers
@pytest.mark.parametrize("kind", ["window", "mamba"])
def test_a_failed_block_of_a_hybrid_recomputes_the_request(engine, kind, async_scheduling):
    shape = {"layers": ["full", kind], "async_scheduling": async_scheduling}
    engine(**shape).run(TOKENS)
    sim = engine(**shape)
    gate = Gate(sim, puts=False)
    sim.add(TOKENS, 4)
    sim.step_until(lambda: gate.held)
    min(gate.held, key=lambda handle: len(handle.reply.tickets)).fail(0)
    gate.open()
    sim.drain()
    sim.check("r0", 4)
    assert (sim.reports["r0"]["loaded_tokens"], sim.stats["failed_loads"]) == (0, 1)


def test_damaged_blocks_are_recomputed_dropped_and_stored_again(engine, cluster):
    pool = cluster.serve("4MB")
    sim = engine(extra={"master": pool.address})
    sim.run(TOKENS)
    pool.corrupt()
    for expected in (0, 128):
        sim.forget()
        assert sim.hit(TOKENS) == expected
    assert pool.status()["failures"]["checksum"] == 8


@schedulers
@pytest.mark.parametrize("during", ["lookup", "load", "save", "load and save"])
def test_an_abort_frees_blocks_once_and_only_after_the_copy(engine, during, async_scheduling):
    engine().run(TOKENS[:65] if during != "save" else [1])
    sim = engine(tp=2, async_scheduling=async_scheduling)
    loads, saves = Gate(sim, puts=False), Gate(sim, puts=True)
    if during == "load and save":
        sim.add(prompt(1, 40), 100, request_id="saving")
    sim.add(TOKENS, 100, request_id="victim")
    gates = [gate for name, gate in (("load", loads), ("save", saves)) if name in during]
    sim.step_until(lambda: all(gate.held for gate in gates))

    sim.core.abort_requests(["victim", "saving"])
    for _ in range(5):
        sim.step()
    assert bool(sim.held_blocks()) == bool(gates)
    loads.open()
    saves.open()
    sim.drain()
    assert (
        not sim.scheduler.requests
        and not sim.side._requests.by_id
        and not sim.side._reporter._pending
    )
    assert engine().run(TOKENS)["failed_blocks"] == 0


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("victim", ["master", "node"])
def test_requests_finish_without_the_pool_and_caching_resumes(engine, cluster, victim, fault):
    daemons = {"master": (master := cluster.master()), "node": cluster.node(master)}
    extra = {"master": master.address, "shared_memory": False}
    sim = engine(extra=extra | {"timeout_s": 0.5, "lookup_timeout_s": 0.2})
    gate = Gate(sim, puts=False)
    mid_load = wait_until(lambda: gate.catch(TOKENS, 3))  # The first try stores the blocks.
    getattr(daemons[victim], fault)()
    gate.open()
    for number in range(20):
        sim.add(prompt(number, 50), 3, request_id=str(number))
    sim.drain()
    for request_id in (mid_load, *map(str, range(20))):
        sim.check(request_id, 3)
    assert sim.stats["failed_blocks"] >= 19 * 3

    daemons[victim].thaw() if fault == "freeze" else daemons[victim].start()
    wait_until(lambda: (sim.forget(), sim.hit(prompt(99, 50)))[1] == 48)


def test_an_engine_starts_without_the_pool_and_joins_it(engine, cluster):
    address = f"127.0.0.1:{free_port()}"
    sim = engine(extra={"master": address})
    report = sim.run(TOKENS)
    assert (report["dumped_blocks"], report["failed_blocks"]) == ([], 8)
    assert sim.stats["failed_lookups"] == 1
    cluster.serve(listen=address)
    wait_until(lambda: (sim.forget(), sim.hit(TOKENS))[1] == 128)


def test_a_waiting_request_sees_blocks_that_were_stored_after_it_arrived(engine):
    sim = engine(max_num_seqs=1)
    sim.add(prompt(1, 5), 300, request_id="long")
    sim.add(TOKENS, request_id="waiting")
    sim.step_until(lambda: sim.outputs["long"], paced=True)
    engine().run(TOKENS)
    sim.side._requests.by_id["waiting"].lookup_sent_at_s -= 10
    sim.step()
    sim.await_master()
    sim.drain()
    assert sim.reports["waiting"]["loaded_tokens"] == 128


@pytest.mark.parametrize(
    ("role", "params", "loaded"),
    [("kv_both", None, 0), ("kv_both", {"kvpool": {}}, 128), ("kv_consumer", None, 128)],
)
def test_a_load_that_measures_slower_is_skipped_unless_it_is_a_hand_over(
    engine, role, params, loaded
):
    engine().run(TOKENS)
    sim = engine(role)
    for number in range(1, 4):
        sim.run(prompt(number, 300))
        sim.side._cost_model.loads.add(sim.side._context.clock(), 100, seconds=100)
    assert sim.hit(TOKENS, params=params) == loaded
    assert sim.stats["skipped_loads"] == (not loaded)

    now = sim.side._context.clock
    sim.side._context.clock = lambda: now() + 31
    sim.forget()
    assert sim.hit(TOKENS) == 128


def test_a_request_is_counted_once_however_often_it_is_looked_up(engine):
    engine().run(TOKENS[:65])
    sim = engine(blocks=27)
    sim.add(prompt(1, 250), 140, request_id="hog")
    victim = sim.add(TOKENS, 100, request_id="victim")
    for _ in range(50):
        sim.connector.get_num_new_matched_tokens(victim, 0)
    sim.await_master()
    sim.step_until(lambda: victim.num_preemptions)
    gate = Gate(sim, puts=False)
    sim.step_until(lambda: gate.held)
    gate.held[0].fail(1)
    gate.open()
    sim.drain()
    sim.check("victim", 100)

    stats = sim.stats
    assert (stats["requests"], stats["failed_loads"]) == (2, 1)
    assert (stats["hit_tokens"], stats["queried_tokens"]) == (64, 250 + len(TOKENS))
    assert sim.connector.get_kv_connector_stats() is None


def test_loads_back_off_after_three_that_were_slow_to_fail(engine):
    engine().run(TOKENS)
    sim = engine(enable_prefix_caching=False)
    timed_out = mock.Mock(
        done=True, seconds=2.0, results=lambda: np.full(8, Result.FAILED, np.uint8)
    )
    with mock.patch.object(sim.worker_sides[0]._transfers, "start", return_value=timed_out):
        assert [sim.hit(TOKENS) for _ in range(5)] == [0] * 5
    assert (sim.stats["failed_loads"], sim.stats["skipped_loads"]) == (3, 2)

    now = sim.side._context.clock
    sim.side._context.clock = lambda: now() + 11
    assert sim.hit(TOKENS) == 128
