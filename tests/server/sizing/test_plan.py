"""`kvpool plan`: the sizes of models, what it predicts for small traces, and what it refuses."""

import json
import re
import sys
from pathlib import Path

import pytest
from support.sizing import DENSE, chat_prompts, write_model

from kvpool_server.cli import main
from kvpool_server.plan.families import FAMILIES, cache_of

DOCS = Path(__file__).parents[3] / "docs"
BLOCK_BYTES = 512 * 1024  # Of DENSE.
# Blocks of 256 tokens, 512 bytes a token, and a state of 129,392 bytes.
STATES = DENSE | {
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 488},
}
WINDOWS = DENSE | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 1024}


@pytest.fixture
def run(tmp_path, capsys):
    """Plans for a model's settings and some prompts, a second apart. Returns the JSON if it can."""

    def run(settings, prompts, *flags, memory="1GB", as_json=True, **fields):
        lines = (
            {"timestamp": 1000 * at, "input_length": 512 * len(ids), "hash_ids": ids} | fields
            for at, ids in enumerate(prompts)
        )
        (trace := tmp_path / "trace").write_text("".join(json.dumps(x) + "\n" for x in lines))
        is_settings = isinstance(settings, dict)
        model = write_model(tmp_path / "model", settings) if is_settings else settings
        arguments = ["plan", model, "--trace", trace, "--memory", memory, *flags]
        run.code = main([*map(str, arguments), *["--json"] * as_json])
        out, run.errors = capsys.readouterr()
        return json.loads(out) if as_json and not run.code else out

    return run


def test_each_size_of_memory_and_disk_gets_its_figures(run):
    prompts = [[1, 2], [3, 4], [1, 2], [3, 4], [3, 4]]
    document = run(DENSE, prompts, "2MB", "--disk", "0", "1GB", memory="1MB")
    assert (document["bytes_per_token"], document["seconds"]) == (1024, 4)
    names = ("read", "write", "disk_read", "disk_write")
    assert [
        (
            *(row["memory_bytes"] >> 20, row["disk_bytes"] >> 30),
            *(row["hit_rate"], row["saved_tokens"]),
            *(4 * row[f"{name}_bytes_per_s"] / BLOCK_BYTES for name in names),
        )
        for row in document["curve"]
    ] == [
        (1, 0, 0.2, 1024, 2, 8, 0, 0),
        (2, 0, 0.6, 3072, 6, 4, 0, 0),
        (1, 1, 0.6, 3072, 6, 4, 4, 4),
        (2, 1, 0.6, 3072, 6, 4, 0, 4),
    ]


def test_without_a_disk_a_dense_model_hits_as_in_a_replay(run, tmp_path, capsys):
    (row,) = run(DENSE, chat_prompts(500, 50), memory="100MB")["curve"]
    main(["replay", str(tmp_path / "trace"), "--capacity-blocks", "200", "--json"])
    replayed = json.loads(capsys.readouterr().out)
    assert (row["hit_rate"], row["evictions"]) == (replayed["hit_rate"], replayed["evictions"])
    assert row["evictions"] > 0


@pytest.mark.parametrize(("model", "checkpoints"), [(STATES, 4), (WINDOWS, 2.5)])
def test_a_hybrid_hits_only_at_a_checkpoint_so_a_system_prompt_from_its_third_use(
    run, model, checkpoints
):
    """Windows that overlap share their blocks."""
    document = run(model, [[1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 3, 6]])
    (row,) = document["curve"]
    assert row["saved_tokens"] == 3 * 512
    checkpoint_bytes = document["checkpoint_bytes"]
    assert 2 * row["read_bytes_per_s"] == 3 * 512 * 512 + checkpoint_bytes
    stored_checkpoints = (2 * row["write_bytes_per_s"] - 6 * 512 * 512) / checkpoint_bytes
    assert stored_checkpoints == checkpoints


def test_a_model_with_only_windows_hits_at_the_end_of_an_earlier_prompt(run):
    document = run(DENSE | {"sliding_window": 512}, [[1, 2, 3], [1, 2, 3, 4], [1, 2, 5]])
    assert (document["bytes_per_token"], document["curve"][0]["saved_tokens"]) == (0, 3 * 512)


def test_a_hit_is_a_multiple_of_the_models_blocks(run):
    large_states = STATES | {"linear_num_value_heads": 4}
    assert cache_of("m", large_states).block_tokens == 1024
    assert run(large_states, [[1, 2, 3], [1, 2, 3]])["curve"][0]["saved_tokens"] == 1024


def test_unchained_ids_are_noticed(run):
    assert run(DENSE, [[1, 2], [2, 1]])["curve"][0]["hit_rate"] == 0
    assert "not prefix-chained" in run.errors


def test_a_capture_sets_the_dtype_and_one_from_another_model_is_resized(run):
    live = {"is_engine": True, "block_tokens": 512, "block_bytes": 3 * BLOCK_BYTES}
    live |= {"held_tokens": 0, "found_blocks": 0, "stored_blocks": 1, "output_ids": []}
    (row,) = run(DENSE, [[1], [1]], kvpool=live)["curve"]
    assert row["read_bytes_per_s"] == BLOCK_BYTES and "3,072 bytes a token" in run.errors
    in_fp8 = live | {"block_bytes": BLOCK_BYTES // 2 + 32}
    assert run(DENSE, [[1]], kvpool=in_fp8)["bytes_per_token"] == 512 and "in fp8" in run.errors
    assert (
        run(DENSE, [[1]], "--kv-cache-dtype", "float16", kvpool=in_fp8)["bytes_per_token"] == 1024
    )
    run(DENSE, [[1]], kvpool=live | {"block_tokens": 0})
    assert run.code == 2 and "line 1: kvpool.block_tokens" in run.errors


@pytest.mark.slow
def test_the_table_and_the_plot_work_with_and_without_timestamps(run, tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "plan.png"
    out = run(STATES, [[1], [1]], "--disk", "0", "2GB", "--plot", plot, as_json=False)
    assert "50.0% *" in out and "Disk writes" in out and "a checkpoint" in out
    assert plot.read_bytes().startswith(b"\x89PNG")
    out = run(DENSE, [[1], [1]], "--plot", tmp_path / "plan.svg", as_json=False, timestamp="noon")
    assert "needs a timestamp" in out and "Hit rate" in (tmp_path / "plan.svg").read_text()


@pytest.mark.parametrize(
    ("settings", "token_bytes"),
    [
        ({"model_type": "llava", "text_config": DENSE}, 1024),
        (DENSE | {"torch_dtype": "float32", "head_dim": None}, 1024),
        (DENSE | {"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": False}, 1024),
        (DENSE | {"sliding_window": 8192, "max_position_embeddings": 4096}, 1024),
        (DENSE | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, 512),
        (DENSE | {"quantization_config": {"quantization": {"kv_cache_quant_algo": "FP8"}}}, 512),
        (DENSE | {"quantization_config": {"quant_method": "fp8", "kv_cache_scheme": None}}, 1024),
        ({"model_type": "gpt2", "n_layer": 6, "n_head": 12, "n_embd": 768}, 18432),
    ],
)
def test_configs_are_read_as_vllm_reads_them(settings, token_bytes):
    assert cache_of("m", settings).token_bytes == token_bytes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_can_be_given_in_any_unicode_encoding(run, tmp_path, encoding):
    (path := tmp_path / "saved.json").write_text(json.dumps(DENSE), encoding)
    assert run(path, [[1]], "--kv-cache-dtype", "fp8")["bytes_per_token"] == 512


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "brand_new"}, "'brand_new' is not a known one"),
        ({"model_type": None}, "lacks model_type"),
        ({"architectures": ["PanguEmbeddedForCausalLM"]}, "PanguEmbedded"),
        ({"layer_types": ["full_attention", "ring"]}, "'ring'"),
        ({"layer_types": ["full_attention"]}, "every layer"),
        ({"num_hidden_layers": None}, "lacks num_hidden_layers"),
        ({"num_key_value_heads": "2"}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"quantization_config": {"kv_cache_quant_algo": "NVFP4"}}, "NVFP4"),
    ],
)
def test_an_unknown_kind_of_model_is_refused(run, change, cause):
    assert run(DENSE | change, [[1]]) == ""
    assert run.code == 2 and cause in run.errors


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["64"], "Did you mean 64GB"),
        (["0"], "cannot hold one block"),
        (["--disk", "8192"], "cannot hold one block"),
        (["--disk", "lots"], "not a size"),
        (["--kv-cache-dtype", "int3"], "must be one of"),
        (["--plot", "plan.doc"], "must end in"),
    ],
)
def test_a_bad_flag_is_refused(run, flags, cause):
    run(DENSE, [[1]], *flags)
    assert run.code == 2 and cause in run.errors


def test_a_model_that_cannot_be_read_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "cut.json").write_text("{")
    for model, cause in (
        (tmp_path, "config.json: No such file"),
        (tmp_path / "absent", "No such file"),
        (tmp_path / "cut.json", "is not JSON"),
        ("org/model", "'.[plan]'"),
    ):
        run(model, [[1]])
        assert run.code == 2 and cause in run.errors


def test_the_manual_lists_every_family():
    rows = (DOCS / "sizing.md").read_text().partition("| `model_type` |")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", rows)) == set(FAMILIES)
