"""A field, class or setting that kvpool does not know keeps engines apart."""

import dataclasses
import enum
import functools
from unittest import mock

import pytest
import torch
from support.vllm import features
from support.vllm.sim import SteppedCore, prompt
from support.vllm.sim_worker import Worker
from vllm import envs
from vllm.config import CacheConfig
from vllm.platforms import current_platform
from vllm.v1.core import single_type_kv_cache_manager as managers

from kvpool_client._engine.namespace.text import fields_of, listed
from kvpool_client.vllm._namespace import model, specs
from kvpool_client.vllm._worker import pages

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 65)


def extended(value, name=None, **fields):
    """A copy of a frozen dataclass, as a class with more fields. By default it keeps its name."""
    cls, declared = type(value), [(field, object, None) for field in fields]
    new = dataclasses.make_dataclass(
        name or cls.__name__, declared, bases=(cls,), frozen=True, kw_only=True
    )
    new.__module__ = cls.__module__
    return new(**fields_of(value), **fields)


@pytest.fixture
def engine_with(engine):
    """Makes engines in which each rank's connector gets its specs through a function."""
    layer_specs = pages.versions.layer_specs
    connect = Worker._connect

    def engine_with(change, **options):
        def changed_connect(worker, *arguments):
            def changed_specs(group):
                return {name: change(spec, worker) for name, spec in layer_specs(group).items()}

            with mock.patch.object(pages.versions, "layer_specs", changed_specs):
                connect(worker, *arguments)

        with mock.patch.object(Worker, "_connect", changed_connect):
            return engine(**options)

    return engine_with


def block_format(sim):
    return sim.side._tracker.namespaces[-1].namespace.fields["block_format"]


def test_a_new_field_of_a_spec_separates_engines_and_tp_and_pp_still_share(engine, engine_with):
    def rotated(angle):
        return lambda spec, _: extended(spec, rotation=angle)

    engine().run(TOKENS)
    sims = [engine_with(rotated(1)), engine_with(rotated(2)), engine_with(rotated(1), tp=4, pp=2)]
    assert [sim.hit(TOKENS) for sim in sims] == [0, 0, 64]
    assert block_format(sims[0]).endswith("(rotation=1)")


def test_a_new_field_of_a_mamba_spec_separates_engines(engine_with):
    def ordered(order):
        return lambda spec, _: extended(spec, order=order) if hasattr(spec, "shapes") else spec

    sims = [engine_with(ordered(order), layers=["full", "mamba"]) for order in ("kv", "vk", "kv")]
    assert [sim.hit(TOKENS) for sim in sims] == [0, 0, 64]


def test_a_new_class_of_spec_separates_engines_and_a_harmless_field_does_not(engine, engine_with):
    engine().run(TOKENS)
    renamed = engine_with(lambda spec, _: extended(spec, "RotatedSpec"))
    aligned = engine_with(lambda spec, _: dataclasses.replace(spec, block_stride_alignment=64))
    assert [renamed.hit(TOKENS), aligned.hit(TOKENS)] == [0, 64]
    assert "RotatedSpec" in block_format(renamed)


def test_an_engine_whose_ranks_differ_in_a_new_field_does_not_use_the_pool(engine_with, log):
    sim = engine_with(lambda spec, worker: extended(spec, first_head=worker.rank), tp=2)
    assert sim.run(TOKENS)["dumped_blocks"] == []
    assert "neither load nor save" in log.text


def test_a_new_class_of_manager_separates_engines(engine):
    engine().run(TOKENS)
    with mock.patch.object(managers.FullAttentionManager, "__module__", "plugin"):
        sims = [engine(), engine()]
    assert [sim.hit(TOKENS) for sim in sims] == [0, 64]
    assert block_format(sims[0]).endswith("plugin.FullAttentionManager")


@pytest.mark.skipif(not features.HAS_LAYER_CONFIGS, reason="managers have no parameters yet")
def test_a_new_parameter_of_a_manager_counts(engine):
    manager = engine(layers=["window"]).side._tracker.groups[0].manager
    assert specs.describe_manager(manager) == ""
    params = extended(manager.manager_config.params, stride=2)
    manager.manager_config = dataclasses.replace(manager.manager_config, params=params)
    assert specs.describe_manager(manager) == "stride=2"


def test_an_engine_that_replays_a_window_shares_no_group_with_one_that_does_not(engine):
    plain = engine()
    plain.run(TOKENS)
    group = plain.scheduler.kv_cache_manager.kv_cache_config.kv_cache_groups[0]
    owner = type(getattr(group, "kv_cache_spec", group))
    describe_replay = specs.describe_replay

    def replaying(config):
        with mock.patch.object(owner, "prefix_replay_tokens", 128):
            return describe_replay(config)

    with mock.patch("kvpool_client.vllm._namespace.tracker.describe_replay", replaying):
        sim = engine()
    assert sim.hit(TOKENS) == 0
    assert block_format(sim).endswith("replays 128 tokens")


def test_a_new_platform_separates_engines_of_one_device_type(engine):
    engine(device="cuda").run(TOKENS)
    other = type("OtherPlatform", (type(current_platform),), {})()
    with mock.patch.object(model, "current_platform", other):
        assert engine(device="cuda").hit(TOKENS) == 0


def test_a_new_cache_setting_counts_unless_it_is_at_its_default(engine, monkeypatch, log):
    def engine_with_scale(value):
        def core_class(config, *arguments):
            config.cache_config.scale = value
            return SteppedCore(config, *arguments)

        return engine(core_class=core_class)

    engine().run(TOKENS)
    (field,) = dataclasses.fields(dataclasses.make_dataclass("Added", [("scale", int, 1)]))
    monkeypatch.setitem(CacheConfig.__dataclass_fields__, "scale", field)
    monkeypatch.setattr(CacheConfig, "scale", 1, raising=False)
    assert [engine_with_scale(value).hit(TOKENS) for value in (1, 2)] == [64, 0]
    assert "settings is 'cache_config.scale=2' here and None there" in log.text


def test_a_variable_that_changes_the_kv_separates_engines(engine, monkeypatch):
    engine().run(TOKENS)
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
    envs.disable_envs_cache()
    try:
        assert [engine().hit(TOKENS) for _ in range(2)] == [0, 64]
    finally:
        envs.disable_envs_cache()


def test_values_are_written_in_one_order_and_in_full():
    @dataclasses.dataclass
    class Packing:
        order: object

        @functools.cached_property
        def size(self):
            return 1

    packing = Packing({"b": {2, 1}, "a": enum.Enum("Mode", "TILED").TILED})
    before = listed({"packing": packing})
    assert packing.size == 1
    assert listed({"packing": packing}) == before
    assert before == "packing=Packing(order={['a', 'TILED'], ['b', '{1, 2}']})"

    scales = torch.zeros(5000)
    texts = [listed({"scales": x}) for x in (scales, scales.index_fill(0, torch.tensor(2500), 1))]
    assert texts[0] != texts[1] and len(texts[0]) < 500
