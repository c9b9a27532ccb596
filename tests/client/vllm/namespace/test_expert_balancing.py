"""Expert load balancing moves weights between ranks, which is not a change of the weights."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from support.vllm.sim import prompt
from support.vllm.sim_worker import Worker
from vllm.distributed import parallel_state
from vllm.distributed.eplb.eplb_state import EplbModelState
from vllm.model_executor.models.interfaces import MixtureOfExperts

from kvpool_client.vllm._namespace import live_weights

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 65)
SLOTS = 2  # For experts, on each rank.


def place(worker, placement):
    """Gives each of the rank's slots the weights of the expert that `placement` puts there."""
    worker.balancing.physical_to_logical_map = torch.tensor([placement])
    for slot, expert in enumerate(placement[worker.rank * SLOTS :][:SLOTS]):
        worker.model.experts.data[slot] = torch.arange(600.0).view(2, 300) + expert
        worker.model.scales.data[slot] = expert


def update_expert(worker, expert):
    for slot, held in enumerate(worker.balancing.physical_to_logical_map[0].tolist()):
        if held == expert and slot // SLOTS == worker.rank:
            worker.model.experts.data[slot % SLOTS, 0, 7] += 1


@pytest.fixture
def balanced(engine, monkeypatch):
    """Makes engines of two ranks. Slots after the first four are on other data-parallel engines."""
    construct, read = Worker.__init__, live_weights._read

    def read_on_rank(worker, config):
        group = SimpleNamespace(rank_in_group=worker.rank)
        monkeypatch.setattr(parallel_state, "_EP", group)
        return read(worker, config)

    def balanced(placement):
        def construct_with_experts(worker, *arguments):
            construct(worker, *arguments)
            worker.config.parallel_config.enable_eplb = True
            model = worker.model
            model.experts = torch.nn.Parameter(torch.zeros(SLOTS, 2, 300))
            model.scales = torch.nn.Parameter(torch.zeros(SLOTS, 3))
            layer = SimpleNamespace(
                get_expert_weights=lambda: [
                    x.view(SLOTS, -1) for x in (model.experts, model.scales)
                ],
                set_eplb_state=lambda **_: None,
            )
            mixture = SimpleNamespace(moe_layers=[layer])
            MixtureOfExperts.set_eplb_state(mixture, None, None, None)
            unused = dict.fromkeys(field.name for field in dataclasses.fields(EplbModelState))
            worker.balancing = EplbModelState(**unused | {"model": mixture})
            worker.model_runner = SimpleNamespace(
                eplb_state=SimpleNamespace(model_states={"model": worker.balancing})
            )
            place(worker, placement)

        monkeypatch.setattr(Worker, "__init__", construct_with_experts)
        return engine(tp=2)

    monkeypatch.setattr(live_weights, "_read", read_on_rank)
    for name in ("update_weights", "own_method"):
        monkeypatch.setattr(Worker, name, update_expert, raising=False)
    return balanced


def rearrange(sim, placement):
    for worker in sim.workers:
        place(worker, placement)


def hit_after_reset(sim):
    sim.forget()
    return sim.hit(TOKENS)


@pytest.mark.parametrize(
    ("before", "after"),
    [([0, 1, 2, 0], [2, 2, 1, 0]), ([0, 1, 2, 3, 4, 5], [5, 1, -1, 4, 2, 3])],
    ids=["within the engine", "between engines"],
)
def test_a_reset_or_a_wake_up_after_experts_moved_keeps_the_namespace(balanced, before, after):
    sim = balanced(before)
    sim.run(TOKENS)
    rearrange(sim, after)
    assert hit_after_reset(sim) == 64
    rearrange(sim, before[::-1])
    sim.core.sleep(level=1)
    sim.core.wake_up()
    sim.core.collective_rpc("get_model")
    assert sim.hit(TOKENS) == 64


@pytest.mark.parametrize(
    ("method", "expert"),
    [("update_weights", 1), ("own_method", 1), ("update_weights", 5)],
    ids=["named as an update", "by any method", "of an expert from another engine"],
)
def test_an_update_of_one_expert_that_moved_is_noticed(balanced, method, expert):
    sim = balanced([0, 1, 2, 3, 4, 5])
    sim.run(TOKENS)
    rearrange(sim, [5, 3, 1, 0, 2, 4])
    sim.core.collective_rpc(method, args=(expert,))
    assert hit_after_reset(sim) == 0


def test_updated_engines_share_by_version_while_their_experts_move(balanced):
    first, second = balanced([0, 1, 2, 3]), balanced([0, 1, 2, 3])
    first.run(TOKENS)
    for sim in (first, second):
        sim.update_weights(2.0)
        sim.core.set_weight_version("step 2")
    assert hit_after_reset(first) == 0
    assert hit_after_reset(second) == 64
    rearrange(second, [3, 2, 0, 1])
    assert hit_after_reset(second) == 64


def test_experts_that_get_their_first_weights_back_share_again(balanced):
    sim = balanced([0, 1, 2, 3])
    sim.run(TOKENS)
    sim.core.collective_rpc("update_weights", args=(1,))
    assert hit_after_reset(sim) == 0
    rearrange(sim, [1, 0, 3, 2])
    sim.core.collective_rpc("reload_weights")
    assert hit_after_reset(sim) == 64
