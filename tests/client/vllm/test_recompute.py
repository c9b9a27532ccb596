"""RecomputeScheduler under vLLM's engine core, with too few blocks for two requests."""

import dataclasses
import pickle
import random

import pytest
from support.pool import wait_until
from support.vllm.sim import Gate, prompt
from vllm.config import ECTransferConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput

from kvpool_client import Agent
from kvpool_client.vllm import RecomputeReqInfo, RecomputeSchedulerOutput

pytestmark = pytest.mark.slow

OPT_IN = {"kvpool_recompute": True}
GIVEN_BACK = ("stop", "recomputed")
FIRST, SECOND, ANSWER = prompt("first", 40), prompt("second", 40), 100
STARVED = {
    "scheduler_cls": "kvpool_client.vllm.RecomputeScheduler",
    "layers": ["full"],
    "blocks": 13,
    "max_model_len": 160,
}


def compete(sim, params=OPT_IN, **fields):
    """The second request is the victim."""
    sim.add(FIRST, ANSWER, "survivor", params=params)
    victim = sim.add(SECOND, ANSWER, "victim", params=params, **fields)
    sim.await_master()  # So that both start in one step.
    return victim


def record(sim, method):
    results, inner = [], getattr(sim.scheduler, method)

    def recorded(*arguments, **keywords):
        results.append(inner(*arguments, **keywords))
        return results[-1]

    setattr(sim.scheduler, method, recorded)
    return results


def resume(sim, on):
    """Checks the whole answer, and returns how many tokens had to be computed again."""
    assert sim.endings == {"survivor": ("length", None), "victim": GIVEN_BACK}
    sim.check("survivor", ANSWER)
    so_far = sim.outputs["victim"]
    loaded = on.run(SECOND + so_far, ANSWER - len(so_far), request_id="rest")["loaded_tokens"]
    assert so_far + on.outputs["rest"] == sim.scripts["victim"].answer(ANSWER)
    assert len(so_far) > 32
    return len(SECOND + so_far) - loaded


@pytest.mark.parametrize(
    ("role", "options"),
    [
        ("kv_both", {}),
        ("kv_consumer", {}),
        ("kv_both", {"async_scheduling": True}),
        ("kv_producer", {"async_scheduling": True}),  # Only here is a victim's token in flight.
        ("kv_both", {"speculative": True, "nested": True, "tp": 2}),
        ("kv_both", {"policy": "priority"}),
        ("kv_consumer", {"layers": ["full", "window"], "blocks": 20, "max_num_batched_tokens": 48}),
        (
            "kv_consumer",
            {"layers": ["full", "mamba"], "blocks": 16, "prefix_cache_retention_interval": 16},
        ),
    ],
    ids=str,
)
def test_a_victim_is_given_back_and_another_engine_goes_on_from_its_blocks(engine, role, options):
    sim = engine(role, **STARVED | options)
    assert isinstance(sim.scheduler, AsyncScheduler) == ("async_scheduling" in options)
    compete(sim)
    sim.drain()
    assert resume(sim, on=engine(layers=sim.shape.layers)) <= 16
    assert not sim.scheduler.requests


def test_the_v2_runner_is_told_to_forget_a_request_that_was_given_back(engine):
    sim = engine(**STARVED, async_scheduling=True)
    sim.scheduler.use_v2_model_runner = True  # 0.32 wants Triton for it, and 0.35 has no other.
    steps = record(sim, "schedule")
    compete(sim)
    sim.drain()
    (step,) = (step for step in steps if step.recomputed_reqs)
    assert "victim" in step.finished_req_ids and "victim" not in step.num_scheduled_tokens
    assert resume(sim, on=engine(layers=["full"])) <= 16


def test_each_step_lists_what_it_gave_back_and_the_response_has_a_report(engine, pool):
    sim = engine(**STARVED)
    steps = record(sim, "schedule")
    compete(sim, client_index=3)
    sim.drain()
    assert all(type(step) is RecomputeSchedulerOutput for step in steps)
    listed = [info for step in steps for info in pickle.loads(pickle.dumps(step)).recomputed_reqs]
    assert listed == [RecomputeReqInfo("victim", sim.outputs["victim"], 3)]
    assert len(sim.reports["victim"]["dumped_blocks"]) == 6
    with Agent(pool.address) as proxy:
        assert proxy.dump_report("victim", wait_s=10)["pending_blocks"] == 0

    plain = SchedulerOutput.make_empty()
    fields = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}
    assert RecomputeSchedulerOutput(**fields).recomputed_reqs == []


@pytest.mark.parametrize(
    ("params", "parser"), [(None, ""), ({"kvpool_recompute": "no"}, ""), (OPT_IN, "qwen3")], ids=str
)
def test_a_victim_that_cannot_be_resumed_is_preempted_and_reloads(engine, params, parser):
    sim = engine("kv_consumer", **STARVED, enable_prefix_caching=False, reasoning_parser=parser)
    victim = compete(sim, params)
    sim.drain()
    sim.check("victim", ANSWER)
    assert victim.num_preemptions == 1 and sim.endings["victim"] == ("length", None)
    assert sim.reports["victim"]["loaded_tokens"] == 96
    assert sim.computed["victim"] == len(SECOND) + ANSWER - 1  # No token twice.


def test_a_victim_with_no_token_yet_is_not_given_back(engine):
    sim = engine(**STARVED, max_num_batched_tokens=16, max_num_seqs=2)
    sim.add(prompt(1, 63), 20, "survivor")
    sim.step_until(lambda: sim.outputs["survivor"])
    victim = sim.add(prompt(2, 128), 5, "victim", params=OPT_IN)
    sim.step_until(lambda: victim.num_computed_tokens > 16)
    pool = sim.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(pool.get_num_free_blocks())
    sim.step_until(lambda: victim.num_preemptions)
    pool.free_blocks(taken)
    sim.drain()
    sim.check("victim", 5)


def test_a_reset_of_the_cache_gives_nothing_back(engine):
    sim = engine(**STARVED)
    request = sim.add(FIRST, 20, params=OPT_IN)
    sim.step_until(lambda: request.num_output_tokens > 3)
    assert sim.core.reset_prefix_cache(reset_running_requests=True)
    sim.drain()
    sim.check(request.request_id, 20)
    assert request.num_preemptions == 1


def test_every_running_request_has_its_dumped_blocks(engine):
    sim = engine(**STARVED)
    gate = Gate(sim, puts=True)
    requests = [sim.add(tokens, 50) for tokens in (FIRST, SECOND)]
    sim.step_until(lambda: len(gate.held) == 2, paced=True)
    assert [request.succeed_dumped_blocks for request in requests] == [[], []]
    gate.open()
    wait_until(lambda: all(handle.done for handle in gate.held))
    sim.step_until(lambda: all(request.succeed_dumped_blocks for request in requests), paced=True)
    for request in requests:
        assert request.succeed_dumped_blocks == [h.hex() for h in request.block_hashes[:2]]


def test_an_encoder_cache_connector_is_told_of_the_end_and_the_image_is_released(engine):
    transfer = ECTransferConfig(
        ec_connector="EncoderBystander",
        ec_connector_module_path="support.vllm.encoder_bystander",
        ec_role="ec_consumer",
    )
    sim = engine(**STARVED, ec_transfer_config=transfer)
    images = sim.scheduler.encoder_cache_manager = EncoderCacheManager(100)
    sim.scheduler.max_num_encoder_input_tokens = 100  # The made-up model has no encoder.
    steps, results = record(sim, "schedule"), record(sim, "update_from_output")
    name, place = "ab" * 32, PlaceholderRange(offset=4, length=30)
    compete(sim, mm_features=[MultiModalFeatureSpec(None, "image", name, place, mm_hash=name)])
    sim.drain()
    assert sim.endings["victim"] == GIVEN_BACK
    outputs = [
        output for result in results for batch in result.values() for output in batch.outputs
    ]
    last = [output for output in outputs if output.request_id == "victim"][-1]
    assert last.ec_transfer_params == {"finished": "victim"}
    assert all(step.ec_connector_metadata is not None for step in steps)
    assert name in images.freeable


@pytest.mark.parametrize("layers", [["full"], ["full", "window"]], ids=str)
def test_a_resumed_request_recovers_from_invalid_blocks(engine, cluster, layers):
    pool = cluster.serve("4MB")
    options = STARVED | {"layers": layers, "blocks": 6 + 7 * len(layers)}
    options["max_num_batched_tokens"] = 48
    sim, other = (engine(extra={"master": pool.address}, **options) for _ in range(2))
    compete(sim)
    sim.drain()
    pool.corrupt()
    assert resume(sim, on=other) > 64
    assert other.stats["failed_loads"] == 1


@pytest.mark.usefixtures("shipped_limits")
def test_a_stuck_or_absent_pool_does_not_stall_the_survivor(engine):
    stuck = engine(**STARVED)
    gate = Gate(stuck, puts=True)
    for sim in (stuck, engine(extra={"master": "127.0.0.1:1"}, **STARVED)):
        compete(sim)
        sim.step_until(lambda sim=sim: len(sim.endings) == 2)
        gate.open()
        sim.drain()
        assert sim.endings["victim"] == GIVEN_BACK and sim.reports["victim"]["failed_blocks"]
        sim.check("survivor", ANSWER)


@pytest.mark.usefixtures("shipped_limits")
@pytest.mark.parametrize("seed", range(3))
def test_two_starved_engines_pass_requests_back_and_forth(engine, seed):
    rng, layers = random.Random(seed), [["full"], ["full", "window"], ["full", "mamba"]][seed]
    options = STARVED | {"layers": layers, "blocks": 24, "async_scheduling": seed != 1}
    sims = [engine("kv_consumer", **options) for _ in range(2)]
    left, resumed = {}, 0  # By engine and request: its prompt, and how many tokens it is owed.

    def send(side, tokens, length):
        request = sims[side].add(tokens, length, params=rng.choice([OPT_IN, OPT_IN, None]))
        left[side, request.request_id] = tokens, length

    for number in range(12):
        send(number % 2, prompt(number, rng.randint(10, 40)), rng.randint(40, 70))
    for _ in range(20_000):
        sims[side := rng.randrange(2)].step()
        for request_id in [id_ for at, id_ in left if at == side and id_ in sims[side].endings]:
            (tokens, length), so_far = left.pop((side, request_id)), sims[side].outputs[request_id]
            is_whole = sims[side].endings[request_id] != GIVEN_BACK
            sims[side].check(request_id, length if is_whole else len(so_far))
            if not is_whole:
                resumed += 1
                send(1 - side, tokens + so_far, length - len(so_far))
        if not left:
            break
    assert resumed and not left
    for sim in sims:
        sim.drain()
