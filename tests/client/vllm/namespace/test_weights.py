"""KV from one set of weights is never loaded by an engine with another."""

from unittest import mock

import pytest
import torch
from support.pool import free_port
from support.vllm.sim import Gate, prompt

from kvpool_client._vllm_compat import call_stack

pytestmark = pytest.mark.slow

TOKENS, OTHER = prompt(0, 65), prompt(1, 65)


def update(sim, value, version=None, reset=True):
    if value:
        sim.update_weights(value)
    if version:
        sim.core.set_weight_version(version)
    if reset:
        assert sim.core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)


def test_old_kv_is_never_served_after_an_update_and_others_keep_it(engine):
    updated, old = engine(tp=2), engine()
    updated.run(TOKENS)
    gate = Gate(updated, puts=True)
    updated.add(OTHER)
    updated.step_until(lambda: gate.held)
    update(updated, 2.0)
    gate.open()

    assert [updated.hit(tokens) for tokens in (TOKENS, OTHER)] == [0, 0]
    assert [old.hit(tokens) for tokens in (TOKENS, OTHER)] == [64, 0]
    updated.forget()
    assert updated.hit(TOKENS) == 64  # From its private namespace.


def test_a_staggered_update_shares_again_once_both_have_the_version(engine):
    first, second = engine(tp=2), engine(pp=2)
    first.run(TOKENS)
    update(first, 2.0, "step 2")
    assert first.hit(TOKENS) == 0
    first.run(OTHER)
    assert [second.hit(tokens) for tokens in (TOKENS, OTHER)] == [64, 0]
    update(second, 2.0, "step 2")
    assert [second.hit(tokens) for tokens in (TOKENS, OTHER)] == [64, 64]


@pytest.mark.parametrize(
    "updates",
    [
        ([(2.0, None)], [(2.0, None)]),
        ([(2.0, "a")], [(3.0, "a")]),
        ([(2.0, "a"), (3.0, None)], [(2.0, "a")]),
        ([(None, "a"), (2.0, None)], [(2.0, "a")]),
    ],
    ids=["no version", "one name for other weights", "a version left over", "a version set first"],
)
def test_updated_engines_do_not_share_without_a_true_version(engine, updates):
    sims = [engine(), engine()]
    for sim, steps in zip(sims, updates, strict=True):
        for value, version in steps:
            update(sim, value, version)
            sim.run(OTHER)
    assert [sim.hit(TOKENS) for sim in sims] == [0, 0]


def test_an_engine_whose_own_cache_is_stale_stays_private_until_it_is_reset(engine):
    careless, careful = engine(), engine()
    careless.run(TOKENS[:33])
    update(careless, 2.0, "step 2", reset=False)
    update(careful, 2.0, "step 2")
    careless.add(TOKENS)
    careless.drain()
    assert careless.workers[0].wrong  # vLLM reused its old blocks.
    assert careful.hit(TOKENS) == 0

    careless.workers[0].wrong.clear()
    careless.forget()
    assert careless.hit(TOKENS) == 64


def test_a_request_that_spans_an_update_saves_nothing_more(engine):
    first, second = engine(enable_prefix_caching=False), engine()
    first.add(TOKENS, 60)
    first.step_until(lambda: len(first.outputs["r0"]) == 5)
    for sim in (first, second):
        update(sim, 2.0, "step 2", reset=False)
    first.drain()
    assert len(first.reports["r0"]["dumped_blocks"]) == 4
    assert second.hit(TOKENS + first.outputs["r0"]) == 0


def test_an_update_before_the_first_request_is_noticed(engine):
    engine().run(TOKENS)
    sim = engine()
    update(sim, 2.0, reset=False)
    assert sim.hit(TOKENS) == 0


@pytest.mark.parametrize(("is_packed", "hit"), [(False, 64), (True, 0)])
def test_a_reload_counts_as_a_change_if_a_kernel_hides_some_weights(
    engine, monkeypatch, is_packed, hit
):
    hidden = {"linear.weight": torch.ones(0 if is_packed else 1)}
    parameters = torch.nn.LayerNorm.named_parameters
    monkeypatch.setattr(
        torch.nn.LayerNorm, "named_parameters", lambda model: [*parameters(model), *hidden.items()]
    )
    engine().run(TOKENS)
    sim = engine()
    sim.core.collective_rpc("get_model")
    sim.core.collective_rpc(method="has_incomplete_weight_update")
    assert sim.hit(TOKENS) == 64
    sim.core.collective_rpc("reload_weights")
    sim.forget()
    assert sim.hit(TOKENS) == hit


def test_an_engine_that_sleeps_and_wakes_goes_on_sharing(engine):
    sim = engine()
    sim.run(TOKENS)
    gate = Gate(sim, puts=True)
    sim.add(OTHER)
    sim.step_until(lambda: gate.held)
    sim.core.sleep(level=2)
    assert not sim.worker_sides[0]._jobs.running
    sim.update_weights(0.0)
    sim.core.wake_up()
    sim.update_weights(1.0)
    gate.open()
    assert [sim.hit(tokens) for tokens in (TOKENS, OTHER)] == [64, 0]


def test_reset_cache_succeeds_without_a_pool_and_deletes_nothing(engine):
    lonely, sim = engine(extra={"master": f"127.0.0.1:{free_port()}"}), engine()
    for each in (lonely, sim):
        each.run(TOKENS)
        assert each.core.reset_prefix_cache(reset_connector=True) is True
    assert sim.hit(TOKENS) == 64


def test_weights_are_not_read_while_the_engine_sleeps(engine):
    sim = engine()
    sim.core.sleep(level=1)
    with mock.patch.object(sim.workers[0], "get_model") as get_model:
        sim.add(TOKENS)
        sim.core.abort_requests([sim.add(OTHER).request_id])
        sim.step()
    get_model.assert_not_called()
    sim.core.wake_up()
    sim.drain()
    assert len(sim.reports["r0"]["dumped_blocks"]) == 4


def test_old_kv_that_was_loading_during_an_update_makes_the_local_cache_stale(engine):
    engine().run(TOKENS)
    careless, careful = engine(), engine()
    gate = Gate(careless, puts=False)
    careless.add(TOKENS)
    careless.step_until(lambda: gate.held)
    for sim in (careless, careful):
        update(sim, 2.0, "step 2", reset=False)
    gate.open()
    careless.drain()
    careless.add(TOKENS)
    careless.drain()
    assert careful.hit(TOKENS) == 0


def test_blocks_that_finish_while_the_weights_are_being_probed_count_as_failed(engine):
    sim = engine("kv_producer", max_num_batched_tokens=40)
    request = sim.add(TOKENS)
    sim.step_until(lambda: request.num_computed_tokens)
    sim.core.collective_rpc("get_model")
    sim.drain()
    assert (len(sim.reports["r0"]["dumped_blocks"]), sim.reports["r0"]["failed_blocks"]) == (2, 2)


def test_what_a_private_engine_saved_from_a_stale_cache_is_not_loaded_after_a_reset(engine):
    sim = engine()
    sim.run(TOKENS[:33])
    update(sim, 2.0, reset=False)
    sim.add(TOKENS)
    sim.drain()
    assert sim.workers[0].wrong  # vLLM reused its old blocks.
    sim.workers[0].wrong.clear()
    sim.forget()
    assert sim.hit(TOKENS) == 0


@pytest.mark.parametrize(
    ("finder", "missing"), [("find_engine", "engine core"), ("find_worker", "worker")]
)
def test_an_engine_whose_updates_cannot_be_watched_is_private_and_says_so(
    engine, log, finder, missing
):
    named = {"extra": {"weights_id": "run 7"}}
    watched = engine(**named)
    watched.run(TOKENS)
    with mock.patch.object(call_stack, finder, return_value=None):
        sim = engine(**named)
    assert f"did not find vLLM's {missing} and so cannot watch for weight updates" in log.text
    assert [sim.hit(TOKENS), sim.hit(OTHER), watched.hit(OTHER)] == [0, 0, 0]
    update(sim, 2.0, "step 2")
    assert sim.hit(TOKENS) == 0
