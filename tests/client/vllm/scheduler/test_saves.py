"""Saves, from the step that computes a block to the dump report."""

import threading
from unittest import mock

import pytest
from support.pool import wait_until
from support.vllm.sim import Gate, prompt
from vllm.v1.engine.core import EngineCore

from kvpool_client import Agent

TOKENS = prompt(0, 4 * 16 + 1)
schedulers = pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])


def hexes(request):
    return [block_hash.hex() for block_hash in request.block_hashes]


def skip_ahead(sim, seconds):
    now = sim.side._context.clock
    sim.side._context.clock = lambda: now() + seconds


@schedulers
def test_every_request_of_a_batch_has_its_dumped_blocks(engine, async_scheduling):
    engine().run(TOKENS[:33])
    sim = engine(tp=2, async_scheduling=async_scheduling)
    requests = [sim.add(tokens) for tokens in (TOKENS, prompt(1, 50), prompt(2, 5))]
    sim.drain()
    assert sim.connector.succeed_dumped_blocks == {r.request_id: hexes(r) for r in requests}
    for worker in sim.workers:
        written = {request_id: names for row in worker.dumped for request_id, names in row.items()}
        assert written == {"r0": hexes(requests[0])[2:], "r1": hexes(requests[1])}


def test_nothing_counts_as_dumped_until_every_rank_has_written_it(engine):
    sim = engine(tp=2)
    gate = Gate(sim, puts=True, ranks=[1])
    request = sim.add(TOKENS)
    sim.step_until(lambda: sim.workers[0].dumped)
    assert sim.workers[1].dumped == []
    assert sim.connector.succeed_dumped_blocks == {"r0": []}
    assert sim.reports["r0"] == {
        "mm_hashes": [],
        "loaded_tokens": 0,
        "dumped_blocks": [],
        "pending_blocks": 4,
        "failed_blocks": 0,
    }
    gate.open()
    sim.drain()
    assert sim.connector.succeed_dumped_blocks == {"r0": hexes(request)}


@pytest.mark.parametrize("winner_succeeds", [True, False])
def test_the_loser_of_a_race_reports_what_the_winner_did(engine, winner_succeeds):
    winner, loser = engine(), engine()
    gate = Gate(winner, puts=True)
    winner.add(TOKENS)
    winner.step_until(lambda: gate.held)
    loser.add(TOKENS)
    loser.step_until(lambda: "r0" in loser.reports and not loser.held_blocks())
    assert loser.reports["r0"]["pending_blocks"] == 4

    if not winner_succeeds:
        gate.held[0].fail(3)
    gate.open()
    winner.drain()
    loser.drain()
    assert loser.reports["r0"] == winner.reports["r0"]
    assert loser.reports["r0"]["failed_blocks"] == (not winner_succeeds)


@pytest.mark.parametrize(
    "options", [{}, {"async_scheduling": True}, {"speculative": True}, {"pp": 2}], ids=str
)
@pytest.mark.parametrize("answer_tokens", [31, 32, 33])
def test_generated_tokens_are_saved_so_that_the_next_turn_hits(engine, options, answer_tokens):
    first = engine(**options)
    first.run(TOKENS, answer_tokens)
    next_turn = TOKENS + first.outputs["r0"] + prompt(1, 20)
    assert engine(**options).hit(next_turn) == (64 + answer_tokens) // 16 * 16


@pytest.mark.parametrize("kind", ["window", "chunked"])
def test_generated_blocks_are_saved_before_they_leave_a_window(engine, kind):
    first = engine(layers=["full", kind], prefix_cache_retention_interval=None)
    first.run(TOKENS, 200)
    assert engine(layers=["full", kind]).hit(TOKENS + first.outputs["r0"][:70]) == 128


@pytest.mark.parametrize(
    ("role", "setting", "blocks"),
    [("kv_consumer", None, 0), ("kv_consumer", True, 6), ("kv_both", "false", 4)],
)
def test_the_role_and_save_decode_cache_say_what_is_saved(engine, role, setting, blocks):
    sim = engine(role, extra={"save_decode_cache": setting})
    assert len(sim.run(TOKENS, 40)["dumped_blocks"]) == blocks


def test_a_preempted_requests_blocks_stay_held_while_they_are_copied(engine):
    sim = engine(blocks=30)
    gate = Gate(sim, puts=True)
    request = sim.add(TOKENS, 14)  # Time for the reserve, but no further block.
    sim.step_until(lambda: gate.held, paced=True)
    gate.closed = False
    sim.preempt(request)
    sim.core.abort_requests(["r0"])
    for number in range(1, 4):  # These cycle through every block that is free.
        sim.add(prompt(number, 300))
        sim.step_until(lambda: f"r{number}" in sim.reports and sim.held_blocks() == 4)  # noqa: B023
    gate.open()
    sim.drain()
    assert engine().hit(TOKENS) == 64


@pytest.mark.usefixtures("shipped_limits")
def test_a_save_whose_blocks_are_needed_is_revoked_and_never_yields_other_kv(engine, log):
    sim = engine(blocks=27)
    gate = Gate(sim, puts=True)
    sim.add(TOKENS)
    sim.step_until(lambda: gate.held)
    gate.closed = False
    assert sim.run(prompt(1, 390))["failed_blocks"] == 0  # It needs all but one block.
    gate.open()
    sim.step_until(
        lambda: sim.worker_sides[0].take_dumped() or not sim.worker_sides[0]._jobs.running
    )

    assert (sim.reports["r0"]["dumped_blocks"], sim.reports["r0"]["failed_blocks"]) == ([], 4)
    assert not [row for row in sim.workers[0].dumped if "r0" in row]
    assert sim.stats["dropped_blocks"] == 4
    assert "dropping saves" in log.text
    assert engine().hit(TOKENS) == 0


@pytest.mark.usefixtures("shipped_limits")
def test_a_running_request_takes_blocks_from_a_slow_save_and_is_not_preempted(engine):
    sim = engine(blocks=27)
    gate = Gate(sim, puts=True)
    sim.add(TOKENS)
    sim.step_until(lambda: gate.held)
    gate.closed = False
    request = sim.add(prompt(1, 330), 60)
    sim.drain()
    assert (request.num_preemptions, sim.stats["dropped_blocks"]) == (0, 4)


@pytest.mark.parametrize(
    ("role", "params", "dropped"),
    [("kv_both", None, 3), ("kv_producer", None, 0), ("kv_both", {"kvpool": {}}, 0)],
)
def test_under_backlog_saves_are_dropped_unless_they_are_a_hand_over(engine, role, params, dropped):
    sim = engine(role)
    gate = Gate(sim, puts=True)
    sim.add(TOKENS)
    sim.step_until(lambda: gate.held)
    skip_ahead(sim, 11)
    for _ in range(3):
        sim.step()
    sim.add(prompt(1, 50), params=params)
    sim.step_until(lambda: "r1" in sim.reports)
    gate.open()
    sim.drain()
    assert sim.reports["r1"]["failed_blocks"] == sim.stats["dropped_blocks"] == dropped


@schedulers
def test_a_repeated_prompt_always_finishes_and_frees_its_blocks(engine, async_scheduling):
    # One MLA layer on two ranks leaves the second with nothing to put.
    sim = engine(blocks=32, layers=["mla"], tp=2, async_scheduling=async_scheduling)
    start = sim.worker_sides[0]._transfers.start
    sim.worker_sides[0]._transfers.start = lambda *_: 1 / 0
    assert sim.run(TOKENS)["failed_blocks"] == 4

    sim.worker_sides[0]._transfers.start = start
    requests = [sim.add(TOKENS) for _ in range(200)]
    sim.drain()
    for request in requests:
        sim.check(request.request_id, 1)
        assert sim.reports[request.request_id]["dumped_blocks"] == hexes(request)
    assert sim.workers[1].dumped == []


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_job_of_a_resumed_request_releases_its_own_blocks(engine, order):
    sim = engine(enable_prefix_caching=False)
    gate = Gate(sim, puts=True)
    request = sim.add(TOKENS, 20)
    sim.step_until(lambda: gate.held, paced=True)
    sim.preempt(request)
    sim.step_until(lambda: "r0" in sim.reports and len(gate.held) == 2)
    assert sim.held_blocks() == 5

    gate.held[order[0]].release()
    sim.step_until(lambda: sim.held_blocks() < 5)
    assert sim.held_blocks() == (4, 1)[order[1]]
    gate.open()
    sim.drain()
    assert engine().hit(TOKENS + sim.outputs["r0"]) == 80


def test_another_connectors_failed_load_revokes_the_open_saves(engine):
    sim = engine(nested=True)
    gate = Gate(sim, puts=True)
    sim.add(TOKENS, 5)
    sim.step_until(lambda: gate.held)
    sim.workers[0].connector._connectors[0].invalid_blocks = {199}
    sim.step()
    gate.open()
    sim.drain()
    assert sim.reports["r0"]["failed_blocks"] == 4


def test_a_reset_of_the_local_cache_works_while_a_save_goes_on(engine):
    sim = engine()
    gate = Gate(sim, puts=True)
    sim.add(TOKENS)
    sim.step_until(lambda: gate.held)
    sim.forget()
    assert sim.held_blocks() == 4
    gate.open()
    sim.drain()
    assert sim.hit(TOKENS) == 64


def test_an_engine_in_its_callers_process_finishes_its_saves_with_the_last_token(engine):
    sim = engine(core_class=EngineCore)
    sim.add(TOKENS)
    sim.step_until(lambda: sim.outputs["r0"])
    assert engine().hit(TOKENS) == 64


def test_a_prefiller_hands_over_through_the_masters_report(engine, pool, namespace):
    prefiller, decoder = engine("kv_producer", tp=2), engine("kv_consumer")
    gate, api_id, reports = Gate(prefiller, puts=True), f"chatcmpl-{namespace}", []
    request = prefiller.add(TOKENS, request_id=f"{api_id}-0123abcd")
    prefiller.step_until(lambda: gate.held)
    prefiller.await_master()
    with Agent(pool.address) as proxy:
        assert proxy.dump_report("never seen") is None
        assert proxy.dump_report(api_id, wait_s=0.2)["pending_blocks"] == 4
        waiter = threading.Thread(target=lambda: reports.append(proxy.dump_report(api_id, 60)))
        waiter.start()
        gate.open()
        prefiller.drain()
        waiter.join(10)
    assert prefiller.reports[request.request_id].pop("mm_hashes") == []
    assert reports == [{**prefiller.reports[request.request_id], "finished": True}]
    assert reports[0]["dumped_blocks"] == hexes(request)
    assert decoder.hit(TOKENS) == 64


def test_a_report_covers_every_prompt_and_sample_of_a_completion(engine, pool, namespace):
    sim = engine()
    for sample, index in ((0, 0), (1, 0), (0, 1)):
        sim.add(prompt(index, 33), request_id=f"{sample}_cmpl-{namespace}-{index}-0123abcd")
    sim.drain()
    with Agent(pool.address) as proxy:
        assert len(proxy.dump_report(f"cmpl-{namespace}", 10)["dumped_blocks"]) == 4


def test_a_state_that_the_pool_lost_is_saved_again_from_the_engines_own_cache(engine):
    prefiller = engine("kv_producer", layers=["full", "mamba"])
    with mock.patch.object(prefiller.worker_sides[0]._transfers, "start", side_effect=OSError):
        assert prefiller.run(TOKENS)["failed_blocks"] == 4
    assert prefiller.run(TOKENS)["failed_blocks"] == 0
    assert engine("kv_consumer", layers=["full", "mamba"]).hit(TOKENS) == 64


@pytest.mark.slow
def test_a_report_that_the_master_missed_reaches_it_when_it_returns(engine, cluster):
    pool = cluster.serve()
    sim = engine(extra={"master": pool.address, "timeout_s": 0.3})
    gate = Gate(sim, puts=True)
    request_id = wait_until(lambda: gate.catch(TOKENS))
    pool.freeze()
    gate.open()
    sim.drain()
    pool.thaw()
    with Agent(pool.address) as proxy:
        assert (report := sim.reports[request_id]).pop("mm_hashes") == []
        assert proxy.dump_report(request_id, wait_s=20) == {**report, "finished": True}


def test_two_engines_that_are_given_one_id_both_stay_in_its_report(engine, pool, namespace):
    engine("kv_producer").run(TOKENS, request_id=f"{namespace}-0123abcd")
    engine("kv_consumer").run(TOKENS, request_id=f"{namespace}-4567abcd")
    with Agent(pool.address) as proxy:
        report = proxy.dump_report(namespace, wait_s=10)
    assert (len(report["dumped_blocks"]), report["loaded_tokens"]) == (4, 64)
