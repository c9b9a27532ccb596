"""A real engine core that claims an unknown version, or that lacks one of the names kvpool uses."""

import importlib
import inspect
import json
import sys

import pytest
import vllm
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from support.pool import read_samples
from support.vllm.sim import prompt
from support.vllm.sim_encoder import showing, with_encoder
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.multimodal.processing.inputs import ProcessorInputs
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

import kvpool_client.vllm
from kvpool_client.vllm import KVPoolConnector, KVPoolECConnector, RecomputeScheduler
from kvpool_client.vllm._fallback import choice, classes
from kvpool_client.vllm._namespace.media import warn_if_none_is_trusted

TOKENS = prompt(0, 65)
RECOMPUTE = {"scheduler_cls": "kvpool_client.vllm.RecomputeScheduler"}
OPTED_IN = {"try_untested_vllm": True}


@pytest.fixture(autouse=True)
def fresh_imports():
    choice.import_real.cache_clear()
    yield
    choice.import_real.cache_clear()


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")


def computed(sim, **fields):
    """The number of tokens that the engine computes for the prompt, whose answer is checked."""
    request_id = sim.add(TOKENS, 3, **fields).request_id
    sim.drain()
    sim.check(request_id, 3)
    return sim.computed[request_id] - 2


def warnings(log, words):
    return {r for r in log.records if r.levelname == "WARNING" and words in r.message}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by_path": True, "role": "kv_producer", "tp": 2},
        {"nested": True, "layout": "LBNHC", "layers": ("full", "window")},
    ],
    ids=["by name", "by module path", "hybrid in MultiConnector"],
)
def test_the_engine_serves_without_the_pool_and_says_how_to_opt_in(
    engine, untested, pool, namespace, log, options
):
    assert computed(engine(**options)) == len(TOKENS)
    (warning,) = warnings(log, "serves without kvpool's KVPoolConnector")
    assert "not tested with vLLM 0.99.0" in warning.message
    assert "vLLM 0.32 to 0.35" in warning.message and "try_untested_vllm" in warning.message
    assert namespace not in json.dumps(pool.status())


@pytest.mark.parametrize("version", ["0.31.2", "0.36.0", "0.350.0", "dev"])
def test_only_the_listed_versions_get_the_real_connector(monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", "0.33.7+cu130")
    assert kvpool_client.vllm.KVPoolConnector is KVPoolConnector
    monkeypatch.setattr(vllm, "__version__", version)
    assert kvpool_client.vllm.KVPoolConnector is not KVPoolConnector


@pytest.mark.parametrize("source", ["extra config", "variable", "file"])
def test_an_engine_that_opts_in_shares_with_engines_of_its_version(
    engine, untested, log, monkeypatch, tmp_path, source
):
    (file := tmp_path / "kvpool.json").write_text(json.dumps(OPTED_IN))
    extra = {"extra config": OPTED_IN, "file": {"config": str(file)}}.get(source)
    if source == "variable":
        monkeypatch.setenv("KVPOOL_TRY_UNTESTED_VLLM", "1")
    assert [computed(engine(extra=extra, by_path=by_path)) for by_path in (False, True)] == [65, 1]
    assert len(warnings(log, "tries KVPoolConnector because try_untested_vllm is set")) == 2
    monkeypatch.undo()
    assert computed(engine()) == 65


def test_an_opt_in_that_cannot_be_read_is_named(engine, untested, log):
    assert computed(engine(extra={"try_untested_vllm": "maybe"})) == 65
    assert warnings(log, "try_untested_vllm='maybe'")


def break_vllm(monkeypatch, fault):
    if fault == "KVConnectorTransferResults":
        monkeypatch.delattr(sys.modules[KVConnectorBase_V1.__module__], fault)
        monkeypatch.delitem(sys.modules, KVPoolConnector.__module__)
    elif fault == "has_pending_block_frees":
        monkeypatch.delattr(KVConnectorBase_V1, fault)
    elif fault == "a_new_hook":
        monkeypatch.setattr(KVPoolConnector, "__abstractmethods__", frozenset([fault]))
    else:
        monkeypatch.delattr(ProcessorInputs, fault)


@pytest.mark.parametrize("version", [vllm.__version__, "0.99.0"], ids=["listed", "opted in"])
@pytest.mark.parametrize(
    "fault",
    ["KVConnectorTransferResults", "has_pending_block_frees", "a_new_hook", "get_mm_hashes"],
)
def test_if_a_name_has_moved_the_engine_serves_without_the_pool_and_names_it(
    engine, log, monkeypatch, version, fault
):
    monkeypatch.setattr(vllm, "__version__", version)
    with monkeypatch.context() as broken:  # The rest of this vLLM still uses the old names.
        break_vllm(broken, fault)
        assert not choice.import_real("KVPoolConnector").real
    sim = engine(extra=OPTED_IN)
    assert computed(sim) == 65 and not isinstance(sim.connector, KVPoolConnector)
    (warning,) = warnings(log, "serves without kvpool's KVPoolConnector")
    assert fault in warning.message


def test_a_hook_that_a_later_vllm_requires_does_nothing():
    base = type(KVConnectorBase_V1)("Later", (), {})
    base.__abstractmethods__ = frozenset(["a_new_hook", "known"])
    hooks = type("Hooks", (), {"known": lambda self: 1})
    connector = classes.connector_class("Name", hooks, (base,))()
    assert (connector.a_new_hook(KVConnectorRole.WORKER), connector.known()) == (None, 1)


@pytest.mark.parametrize("real", [KVPoolConnector, KVPoolECConnector])
def test_the_fallback_answers_every_class_method_that_the_real_connector_does(untested, real):
    _, hooks, *_ = getattr(kvpool_client.vllm, real.__name__).__mro__
    own = {name for name, member in vars(real).items() if isinstance(member, classmethod)}
    assert {name for name in own if not inspect.ismethod(getattr(hooks, name, None))} == set()


@pytest.mark.parametrize(("extra", "layout"), [({}, None), (OPTED_IN, "LBHNC")])
def test_only_an_engine_that_opts_in_is_asked_for_a_layout(engine, untested, extra, layout):
    config = engine(extra=extra).config
    assert kvpool_client.vllm.KVPoolConnector.get_required_kvcache_layout(config) == layout


def test_an_engine_that_opts_in_has_its_metrics_in_multi_connector(engine, untested):
    registry, sim = CollectorRegistry(), engine(extra=OPTED_IN, nested=True)
    kinds = {
        kind: lambda *args, kind=kind, **kwargs: kind(*args, **kwargs, registry=registry)
        for kind in (Counter, Gauge, Histogram)
    }
    multi = type(sim.scheduler.connector)
    metrics = multi.build_prom_metrics(sim.config, kinds, ["engine"], {0: ["0"]})
    metrics.observe({"KVPoolConnector": {"dumped_blocks": 2}})
    samples = read_samples(generate_latest(registry).decode())
    assert samples["vllm:kvpool_dumped_blocks_total", "0"] == 2
    stats = multi.build_kv_connector_stats({"KVPoolConnector": {"dumped_blocks": 2}})
    assert stats.reduce() == {"KVPoolConnector": {"dumped_blocks": 2}}


@pytest.mark.parametrize(("is_async", "own"), [(False, Scheduler), (True, AsyncScheduler)])
def test_vllms_own_scheduler_replaces_recompute_scheduler(engine, untested, log, is_async, own):
    sim = engine(**RECOMPUTE, async_scheduling=is_async)
    assert type(sim.scheduler) is own and computed(sim) == 65
    assert warnings(log, "serves without kvpool's RecomputeScheduler")


@pytest.mark.parametrize("nested", [False, True])
def test_recompute_scheduler_follows_the_connectors_opt_in(engine, untested, nested):
    sim = engine(**RECOMPUTE, extra=OPTED_IN, nested=nested)
    assert isinstance(sim.scheduler, RecomputeScheduler) and sim.scheduler._side is sim.side


@pytest.mark.parametrize("is_opted_in", [False, True])
def test_only_a_variable_or_its_file_opts_the_encoder_cache_in(
    engine, transfer, untested, log, monkeypatch, is_opted_in
):
    monkeypatch.setenv("KVPOOL_TRY_UNTESTED_VLLM", str(is_opted_in))
    settings = transfer(**OPTED_IN)["kv_connector_extra_config"]
    sim = engine(core_class=with_encoder(settings))
    assert computed(sim, **showing(("cat", 5, 30))) == 65 and sim.encoded == ["cat"]
    assert isinstance(sim.scheduler.ec_connector, KVPoolECConnector) == is_opted_in
    assert bool(warnings(log, "set KVPOOL_TRY_UNTESTED_VLLM=true. An extra")) != is_opted_in


def test_no_image_is_shared_if_the_front_end_may_not_mark_uuids(engine, transfer, log, monkeypatch):
    engine()  # It loads the plugin.
    vllms_own = KVTransferConfig.has_connector.__wrapped__
    monkeypatch.setattr(KVTransferConfig, "has_connector", vllms_own)
    sim = engine(core_class=with_encoder(transfer()["kv_connector_extra_config"]))
    assert len(sim.run(TOKENS, **showing(("cat", 40, 10)))["dumped_blocks"]) == 2
    assert warnings(log, "neither load nor save encoder outputs: it cannot tell a client's UUID")


def test_an_engine_that_left_out_the_plugin_shares_no_image_and_says_why(engine, log, monkeypatch):
    """Only the engine core then imports the connector, by its module's path."""
    config = engine().config  # It loads the plugin, which the next line undoes.
    monkeypatch.setattr(
        KVTransferConfig, "has_connector", KVTransferConfig.has_connector.__wrapped__
    )
    importlib.reload(kvpool_client.vllm)
    sim = engine(by_path=True, core_class=with_encoder())
    assert len(sim.run(TOKENS, **showing(("cat", 40, 10)))["dumped_blocks"]) == 2

    assert not warnings(log, "add kvpool to it")
    monkeypatch.setattr(type(config.model_config), "is_multimodal_model", True)
    warn_if_none_is_trusted(config, trust_uuids=True)
    warn_if_none_is_trusted(config, trust_uuids=False)
    assert len(warnings(log, "If VLLM_PLUGINS is set, add kvpool to it")) == 1
