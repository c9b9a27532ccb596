"""The connector as vLLM constructs, configures and polls it."""

import json
from unittest import mock

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from support.pool import read_samples
from support.vllm.features import HAS_V1_RUNNER
from support.vllm.sim import prompt
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvpool_client import ConfigError
from kvpool_client.vllm import KVPoolConnector
from kvpool_client.vllm._options import Options

TOKENS = prompt(0, 65)
HOOKS = [
    "bind_connector_metadata",
    "start_load_kv",
    "wait_for_save",
    "get_transfer_results",
    "get_block_ids_with_load_errors",
    "build_connector_worker_meta",
    "clear_connector_metadata",
]


def no_forward_by(runner, worker):
    if runner == "v2":
        return worker.glue.no_forward
    if runner == "cpu":
        from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector

        return ActiveKVConnector(worker.config, worker.caches).no_forward
    from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin

    return lambda output: KVConnectorModelRunnerMixin.kv_connector_no_forward(output, worker.config)


@pytest.mark.parametrize("runner", ["v1", "v2"] if HAS_V1_RUNNER else ["cpu", "v2"])
def test_an_empty_step_runs_each_hook_once_does_nothing_and_reports_finished_work(
    engine, runner, monkeypatch
):
    sim = engine(enable_prefix_caching=False)
    sim.run(TOKENS)
    worker, side = sim.workers[0], sim.worker_sides[0]
    monkeypatch.setattr(kv_transfer_state, "_KV_CONNECTOR_AGENT", worker.connector)
    no_forward = no_forward_by(runner, worker)
    sim.add(TOKENS)
    while not (output := sim.scheduler.schedule()).kv_connector_metadata.jobs:
        pass
    side.start_step(output.kv_connector_metadata)
    while not all(handle.done for job in side._jobs.running.values() for handle in job.handles):
        pass

    hooks = {name: mock.Mock(wraps=getattr(worker.connector, name)) for name in HOOKS}
    with (
        mock.patch.multiple(worker.connector, **hooks),
        mock.patch.object(sim.side._context.master, "send") as send,
        mock.patch.object(side, "_transfers") as transfers,
        mock.patch.object(side._jobs, "_transfers", transfers),
    ):
        result = no_forward(sim.scheduler.schedule())
    assert result.kv_connector_output.finished_recving == {"r1"}
    assert {name: hook.call_count for name, hook in hooks.items()} == dict.fromkeys(HOOKS, 1)
    assert not send.mock_calls and not transfers.mock_calls


def test_the_two_argument_constructor_works_on_both_sides(engine, monkeypatch):
    construct = KVPoolConnector.__init__
    monkeypatch.setattr(
        KVPoolConnector, "__init__", lambda self, config, role, _: construct(self, config, role)
    )
    assert [engine().hit(TOKENS) for _ in range(2)] == [0, 64]


def test_it_prefers_a_head_major_layout_but_yields_to_another_connector(engine):
    assert KVPoolConnector.get_required_kvcache_layout(engine().config) == "LBHNC"
    nested = engine(nested=True, layout="LBNHC")
    assert nested.scheduler.connector.get_required_kvcache_layout(nested.config) == "LBNHC"


def test_a_hit_has_vllms_label_for_a_remote_store(engine):
    sim = engine()
    sources = sim.connector.get_external_cache_hit_sources(sim.add(TOKENS), 64)
    assert sources == {"external_unspecified": 64}


def test_kernels_keep_their_fast_paths_unless_another_connector_loads_too(engine):
    from vllm.distributed.kv_transfer.kv_connector import utils

    if not (is_foreign := getattr(utils, "kv_connector_may_load_foreign_kv", None)):
        pytest.skip("this vLLM does not ask")
    assert [is_foreign(engine(nested=nested).config) for nested in (False, True)] == [False, True]


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"master": "pool"}, "HOST:PORT"),
        ({"lookup_timeout_s": "soon"}, "lookup_timeout_s='soon'"),
        ({"shared_memory": "maybe"}, "true or false"),
        ({"tenant_id": "x" * 2000}, "at most 1024"),
        ({"device_name_per_gpu": "mlx5_0"}, "list of NIC names"),
        ({"global_segment_size": "4 gigs"}, "global_segment_size='4 gigs'"),
        ({"protocol": "ascend"}, "te-npu"),
    ],
)
def test_a_bad_setting_stops_start_up_and_names_itself(engine, extra, words):
    with pytest.raises(ConfigError, match=words):
        engine(extra=extra)


def test_a_misspelt_setting_gets_a_suggestion(engine, log):
    engine(extra={"tennant_id": "a"})
    assert "Did you mean 'tenant_id'?" in log.text


@pytest.mark.slow
def test_a_mooncake_json_is_all_that_an_engine_needs(engine, cluster, tmp_path, monkeypatch, log):
    master = cluster.master()
    content = {"master_server_address": master.address, "metadata_server": "P2PHANDSHAKE"}
    content |= {"protocol": "tcp", "global_segment_size": "2MB", "tenant_id": "a"}
    (tmp_path / "mooncake.json").write_text(json.dumps(content), "utf-16")
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
    monkeypatch.setenv("KVPOOL_SOCKET_DIR", str(cluster.socket_dir))
    sim = engine(extra={"master": None, "tenant_id": None, "socket_dir": None, "cache_prefix": "p"})
    assert len(sim.run(TOKENS)["dumped_blocks"]) == 4
    fields = master.status()["namespaces"][0]["fields"]
    assert (fields["tenant_id"], fields["cache_prefix"]) == ("a", "p")
    # A set, since the fixture can be handed one record twice.
    assert len({record for record in log.records if "'metadata_server'" in record.message}) == 1


def test_each_gpu_gets_its_own_nic():
    options = Options.read({"device_name_per_gpu": ["mlx5_0", "mlx5_3"]}, "kv_both")
    assert options.settings_for_gpu(1).device_name == "mlx5_3"
    with pytest.raises(ConfigError, match="no NIC for GPU 2"):
        options.settings_for_gpu(2)


@pytest.mark.slow
def test_each_rank_lends_the_size_in_the_connectors_config(engine, cluster):
    master = cluster.master()
    extra = {"master": master.address, "socket_dir": str(cluster.socket_dir)}
    sim = engine(tp=2, extra=extra | {"global_segment_size": "1.5 mb"})
    assert [node["capacity_bytes"] for node in master.status()["nodes"]] == [1572864] * 2
    assert len(sim.run(TOKENS)["dumped_blocks"]) == 4


def test_a_scheduler_side_that_was_never_bound_shuts_down(engine):
    sim = engine()
    connector = KVPoolConnector(sim.config, KVConnectorRole.SCHEDULER)
    assert connector.shutdown() is None


def test_counters_grow_by_deltas_and_the_pending_gauge_is_a_level(engine):
    registry, sim = CollectorRegistry(), engine()

    def in_registry(kind):
        return lambda *args, **kwargs: kind(*args, **kwargs, registry=registry)

    kinds = {kind: in_registry(kind) for kind in (Counter, Gauge, Histogram)}
    metrics = KVPoolConnector.build_prom_metrics(sim.config, kinds, ["engine"], {0: ["0"]})
    rows = [{"dumped_blocks": 2, "pending_blocks": 5}, {"dumped_blocks": 3, "pending_blocks": 1}]
    for row in rows:
        metrics.observe(row)
    samples = read_samples(generate_latest(registry).decode())
    assert samples["vllm:kvpool_dumped_blocks_total", "0"] == 5
    assert samples["vllm:kvpool_pending_blocks", "0"] == 1
    first, second = map(KVPoolConnector.build_kv_connector_stats, rows)
    assert first.aggregate(second).reduce() == {"dumped_blocks": 5, "pending_blocks": 1}
