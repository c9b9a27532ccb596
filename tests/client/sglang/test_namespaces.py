"""Engines share only if their KV is the same, and one that kvpool cannot follow is refused."""

import json
from types import SimpleNamespace

import pytest
from support.pool import run_kvpool, wait_until
from support.sglang.contents import Contents
from support.sglang.ranks import EXTRA_CONFIG, prompt, write_model

# isort: split
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

from kvpool_client import ConfigError


def shares(writer, reader):
    writer.save(prompt(writer, 3), Contents())
    assert writer.load(prompt(writer, 3), Contents()) == 3
    return reader.load(prompt(writer, 3), Contents()) > 0


@pytest.mark.parametrize(
    "options",
    [
        {"tenant_id": "other"},
        {"cache_prefix": "other"},
        {"extra_backend_tag": "other"},
        {"weights_id": "other"},
        {"flags": {"kv_cache_dtype": "fp8_e4m3"}},
        {"flags": {"enable_deterministic_inference": True}},
        {"flags": {"mamba_ssm_dtype": "bfloat16"}},
        {"flags": {"mm_process_config": {"image": {"max_pixels": 1000}}}},
        {"flags": {"load_format": "dummy"}},
        {"flags": {"weight_cache_mode": "client"}},
        {"flags": {"forward_hooks": [{"target_modules": ["*.mlp"], "hook_factory": "my:steer"}]}},
    ],
    ids=str,
)
def test_an_engine_that_differs_shares_nothing(engine, options):
    assert not shares(engine(), engine(**options))


@pytest.mark.parametrize("name", ["fp8_e4m3", "a_plugins_fp8"])
def test_two_kinds_of_fp8_share_nothing_although_both_are_stored_as_bytes(engine, name):
    """The plugin's format has the same torch dtype as fp8_e5m2."""
    one, other = (engine(flags={"kv_cache_dtype": dtype}) for dtype in (name, "fp8_e5m2"))
    assert not shares(one, other)


def test_flags_that_change_no_kv_and_the_models_path_do_not_matter(engine, model, tmp_path):
    writer = engine()
    flags = {"hicache_write_policy": "write_back", "max_running_requests": 3, "port": 1234}
    assert shares(writer, engine(model=model.rename(tmp_path / "moved"), flags=flags))


@pytest.mark.parametrize(
    "name", ["SGLANG_USE_AITER", "SGLANG_AITER_FP8_PREFILL_ATTN"], ids=["declared", "undeclared"]
)
def test_a_variable_counts_unless_it_is_known_to_be_harmless(engine, monkeypatch, name):
    writer = engine()
    monkeypatch.setenv("SGLANG_LOG_GC", "1")
    monkeypatch.setenv("SGLANG_RUN_ID", "differs in each engine")
    assert shares(writer, engine())
    monkeypatch.setenv(name, "1")
    assert not shares(writer, engine())


@pytest.mark.parametrize("change", [{"seed": 2}, {"seed": 1, "rope_theta": 5.0}], ids=str)
def test_other_weights_or_another_config_at_the_same_path_share_nothing(engine, model, change):
    writer = engine(model=write_model(model, seed=1), cache_prefix=str(model))
    assert not shares(writer, engine(model=write_model(model, **change), cache_prefix=str(model)))


@pytest.mark.parametrize("flag", ["lora_paths", "speculative_draft_model_path", "kt_weight_path"])
def test_another_adapter_draft_or_expert_at_the_same_path_shares_nothing(engine, tmp_path, flag):
    def start(seed):
        path = str(write_model(tmp_path / "second", seed=seed))
        adapter = LoRARef(
            lora_id=LoRARef.deterministic_id("a", path), lora_name="a", lora_path=path
        )
        return engine(flags={flag: [adapter] if flag == "lora_paths" else path})

    writer = start(1)
    assert shares(writer, start(1))
    assert not shares(writer, start(2))


def test_unreadable_weights_are_private_until_they_are_named(engine, model, caplog):
    (model / "model.safetensors").unlink()
    assert not shares(engine("mla", tp=2), engine("mla", tp=2))
    assert "Set weights_id to share it" in caplog.text
    assert shares(engine(weights_id=str(model)), engine(weights_id=str(model)))


def test_weights_that_modelopt_restores_are_private_until_they_are_named(engine, model):
    flags = {"modelopt_checkpoint_restore_path": str(model / "quantized.pth")}
    assert not shares(engine(flags=flags), engine(flags=flags))
    assert shares(*(engine(flags=flags, weights_id=str(model)) for _ in range(2)))


def test_a_tenants_blocks_count_towards_its_quota(engine, cluster):
    master = cluster.serve()
    one = engine(master=master.address, tenant_id="team-a")
    one.save(prompt(one, 5), Contents())
    (row,) = master.status()["namespaces"]
    assert (row["fields"]["tenant_id"], row["blocks"]) == ("team-a", 5)
    assert (
        run_kvpool(
            "quota",
            "set",
            "tenant_id=team-a",
            3 * row["used_bytes"] // 5,
            "--master",
            master.address,
        ).returncode
        == 0
    )
    wait_until(lambda: one.load(prompt(one, 5), Contents()) == 3)


def test_a_mooncake_json_names_the_master_and_lends_memory(engine, cluster, tmp_path, monkeypatch):
    master = cluster.master()
    settings = {
        "local_hostname": "localhost",
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": master.address,
        "protocol": "tcp",
        "global_segment_size": "16mb",
    }
    (tmp_path / "mooncake.json").write_text(json.dumps(settings))
    monkeypatch.setenv("SGLANG_HICACHE_MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
    one = engine(master=None, tp=2, socket_dir=str(tmp_path))
    assert shares(one, one)
    assert len(master.status()["nodes"]) == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"hicache_storage_pass_prefix_keys": None},
            'Add "hicache_storage_pass_prefix_keys": true',
        ),
        ({"tp_lcm_size": 3}, "tp_lcm_size=3 does not divide the 4 KV heads"),
        ({"kind": "dsa", "flags": {"hicache_mem_layout": "layer_first"}}, "Try another --hicache"),
        ({"timeout_s": "soon"}, "timeout_s"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(engine, options, reason):
    with pytest.raises((ConfigError, ValueError), match=reason):
        engine(**options)


def test_an_unknown_pool_or_layout_is_refused(engine):
    (rank,) = engine().ranks
    with pytest.raises(ConfigError, match="is a LogicalHostPool, whose pages kvpool does not know"):
        rank.backend.register_mem_host_pool_v2(LogicalHostPool(64, 4), "other")
    pool = rank.group.get_pool("kv")
    pool.layout = "page_first_kv_split"
    with pytest.raises(ConfigError, match=r"page_first_kv_split\. Set --hicache-mem-layout"):
        rank.backend.register_mem_host_pool_v2(pool, "other")


def test_context_parallelism_is_refused(engine):
    backend = engine().ranks[0].backend
    with pytest.raises(ConfigError, match="context parallelism"):
        type(backend)(SimpleNamespace(attn_cp_size=2, dcp_size=1))


def test_attaching_to_a_running_engine_is_refused(engine):
    (rank,) = engine().ranks
    rank.controller.detach_storage_backend()
    with pytest.raises(ConfigError, match="could miss a weight update"):
        rank.attach(dict(EXTRA_CONFIG))
