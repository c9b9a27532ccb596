"""Saves that are at each of their stages when an engine pauses, or gives up its cache's memory."""

from unittest import mock

import pytest
from support.vllm.sim import Gate, prompt
from support.vllm.sim_worker import Worker

TOKENS = prompt(0, 65)


def submit_save(sim):
    """Stops after the step that computes the blocks, so no rank has their save yet."""
    sim.add(TOKENS)
    sim.step_until(lambda: sim.side._saves.pending_blocks)
    sim.await_master()


def test_a_job_that_reaches_a_sleeping_rank_does_not_touch_the_cache(engine):
    sim = engine()
    submit_save(sim)
    sim.side._saves.poll()
    assert sim.side._context.new_jobs
    sim.core.sleep(level=1)
    with mock.patch.object(sim.worker_sides[0]._transfers, "start", side_effect=OSError) as start:
        sim.drain()
    start.assert_not_called()

    sim.core.wake_up()
    assert [engine("kv_consumer").hit(TOKENS), sim.hit(TOKENS), engine().hit(TOKENS)] == [0, 0, 64]


@pytest.mark.parametrize(("method", "argument"), [("sleep", 1), ("discard", ("kv_cache",))])
def test_a_save_does_not_outlive_a_sleep_that_was_sent_straight_to_the_workers(
    engine, method, argument
):
    sim = engine()
    submit_save(sim)
    sim.core.collective_rpc(method, args=(argument,))
    sim.core.collective_rpc("wake_up")
    sim.forget()
    sim.drain()
    assert engine().hit(TOKENS) == 0


@pytest.mark.parametrize("kind", ["full", "window", "mamba"])
def test_an_answer_that_is_under_way_at_such_a_sleep_saves_nothing_more(engine, kind):
    sim = engine(layers=["full", kind])
    sim.add(TOKENS, 200)
    sim.step_until(lambda: len(sim.outputs["r0"]) > 60 and not sim.side._saves.pending_blocks)
    assert bool(sim.side._answers._pinned) == (kind != "full")
    sim.core.collective_rpc("sleep", args=(1,))
    sim.core.collective_rpc("wake_up")
    sim.drain()
    assert sim.workers[0].wrong  # The engine itself went on from zeros.
    assert engine(layers=["full", kind]).hit(TOKENS + sim.outputs["r0"]) == 64


def test_a_discard_that_keeps_the_kv_changes_nothing(engine):
    sim = engine()
    sim.run(TOKENS)
    sim.core.collective_rpc("discard", args=(("weights",),))
    sim.run(TOKENS + prompt(1, 64))
    assert engine("kv_consumer").hit(TOKENS + prompt(1, 64)) == 128


@pytest.mark.parametrize("method", ["sleep", "a_method_of_an_extension"])
def test_after_such_a_sleep_an_engine_shares_nothing_until_its_own_cache_is_reset(
    engine, method, monkeypatch, log
):
    def extension(worker, level):
        worker.sleep(level)

    monkeypatch.setattr(Worker, "a_method_of_an_extension", extension, raising=False)
    sim = engine()
    sim.run(TOKENS)
    sim.core.collective_rpc(method, args=(1,))
    sim.core.collective_rpc("wake_up")
    sim.add(TOKENS + prompt(1, 64))
    sim.drain()
    assert sim.workers[0].wrong  # Its own cache gave it blocks of zeros.
    assert engine("kv_consumer").hit(TOKENS + prompt(1, 64)) == 64
    assert "its own caches are out of date" in log.text
    sim.workers[0].wrong.clear()
    sim.forget()
    assert sim.hit(TOKENS) == 64


@pytest.mark.usefixtures("shipped_limits")
@pytest.mark.parametrize(("role", "dropped"), [("kv_both", 4), ("kv_producer", 0)])
def test_a_pause_does_not_wait_for_a_slow_save_unless_it_is_a_hand_over(engine, role, dropped):
    sim = engine(role)
    gate = Gate(sim, puts=True)
    sim.add(TOKENS)
    sim.step_until(lambda: gate.held)
    sim.core.pause_scheduler(clear_cache=False)
    now = sim.side._context.clock
    sim.side._context.clock = lambda: now() + 1
    for _ in range(5):
        sim.step()
    assert sim.held_blocks() == 4 - dropped
    gate.open()
    sim.drain()
    assert sim.reports["r0"]["failed_blocks"] == dropped


def test_a_pause_lets_a_healthy_save_finish(engine):
    sim = engine()
    submit_save(sim)
    sim.core.pause_scheduler(clear_cache=False)
    sim.drain()
    assert engine().hit(TOKENS) == 64
