"""What must keep two engines, or two requests, from sharing KV."""

import hashlib

import pytest
import torch
from safetensors.torch import save_file
from support.pool import run_kvpool
from support.vllm.features import HAS_POSITION_SHIFTS
from support.vllm.sim import prompt, read_no_cache, write_model
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing.inputs import ProcessorInputs

from kvpool_client._engine.fingerprint import fingerprint_files
from kvpool_client.vllm._namespace.media import first_untrusted_token

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 100)


@pytest.mark.parametrize(
    ("other", "field"),
    [
        ({"dtype": "bfloat16"}, "dtype"),
        ({"cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"block_size": 32}, "block_size"),
        ({"layout": "LBNHC"}, "layout"),
        ({"kernel_block": 8}, "block_format"),
        ({"weights": 2.0}, "weights"),
        ({"extra": {"cache_prefix": "b"}}, "cache_prefix"),
        ({"extra": {"tenant_id": "b"}}, "tenant_id"),
    ],
)
def test_engines_that_differ_in_one_field_share_nothing(engine, pool, other, field):
    first, second = engine(), engine(**other)
    first.run(TOKENS)
    assert second.hit(TOKENS) == 0
    ours, theirs = (sim.side._tracker.namespaces[0].namespace.fields for sim in (first, second))
    assert ours[field] != theirs[field]


def test_the_cli_and_the_log_show_which_field_differs(engine, cluster, log):
    extra = {"master": cluster.serve().address}
    for dtype in ("float16", "bfloat16"):
        engine(extra=extra, dtype=dtype).run(TOKENS)
    rows = run_kvpool("status", "--master", extra["master"]).stdout.splitlines()[-2:]
    assert [row.count("dtype=") for row in rows] == [1, 1]
    assert "dtype=float16" in rows[0] and "dtype=bfloat16" in rows[1]
    assert "layout" not in rows[0]
    assert "dtype is 'bfloat16' here and 'float16' there" in log.text


def test_another_hash_root_gets_a_warning_that_names_the_setting(engine, monkeypatch, log):
    def hit_with_seed(seed):
        monkeypatch.delenv("PYTHONHASHSEED", raising=False)
        if seed:
            monkeypatch.setenv("PYTHONHASHSEED", seed)

        return engine().hit(TOKENS)

    assert [hit_with_seed(None), hit_with_seed(None)] == [0, 96]
    assert "PYTHONHASHSEED" not in log.text
    assert [hit_with_seed(seed) for seed in ("0", "1", "0")] == [0, 0, 96]
    assert "the same PYTHONHASHSEED" in log.text


def test_short_hashes_work_and_another_algorithm_is_named(engine, monkeypatch, log):
    pytest.importorskip("xxhash")
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    engine().run(TOKENS)
    reports = [engine(prefix_caching_hash_algo="xxhash").run(TOKENS) for _ in range(2)]
    assert [report["loaded_tokens"] for report in reports] == [0, 96]
    assert {len(name) for name in reports[0]["dumped_blocks"]} == {32}
    assert "hash_algorithm is 'xxhash' here and 'sha256' there" in log.text


def test_weights_that_cannot_be_read_are_private_unless_they_are_named(engine, log):
    engine(load_format="dummy").run(TOKENS)
    assert "Set weights_id" in log.text
    assert engine(load_format="dummy").hit(TOKENS) == 0

    named = {"load_format": "dummy", "extra": {"weights_id": "run 7"}}
    assert [engine(**named).hit(TOKENS) for _ in range(2)] == [0, 96]


def test_a_fingerprint_follows_the_tensors_and_not_the_files(tmp_path):
    tensors = {name: torch.rand(100, 100) for name in "abc"}

    def fingerprint(*shards):
        (folder := tmp_path / str(len([*tmp_path.iterdir()]))).mkdir()
        for number, names in enumerate(shards):
            save_file({name: tensors[name] for name in names}, folder / f"{number}.safetensors")
        return fingerprint_files(folder)

    seen = {fingerprint("abc"), fingerprint("c", "ba")}
    assert len(seen) == 1
    for row in (0, 50, 99):
        tensors["b"][row, 0] += 1
        seen.add(fingerprint("abc"))
    assert len(seen) == 4
    (tmp_path / "0" / "damaged.safetensors").write_bytes(b"\x08" + bytes(20))
    assert fingerprint_files(tmp_path / "0") is None


def adapter(folder, name, number, weights, **options):
    write_model(folder, weights=weights)
    request = LoRARequest(name, number, str(folder), **options)
    return {"lora_request": request, "meaning": {0: f"adapter {weights}"}}


def test_adapters_and_salts_are_all_distinct(engine, tmp_path):
    variants = [
        {},
        adapter(tmp_path / "a", "x", 1, weights=1.0),
        adapter(tmp_path / "b", "y", 2, weights=2.0),
        *({"cache_salt": salt, "meaning": {0: salt}} for salt in "xy"),
    ]
    for expected in (0, 96):
        sim = engine()
        assert [sim.hit(TOKENS, **variant) for variant in variants] == [expected] * 5


@pytest.mark.parametrize("reload", [{"number": 2}, {"number": 1, "load_inplace": True}], ids=str)
def test_new_weights_under_an_old_adapter_name_share_nothing(engine, tmp_path, reload):
    sim = engine()
    sim.run(TOKENS, **adapter(tmp_path / "a", "x", 1, weights=1.0))
    new = adapter(tmp_path / "a", "x", weights=2.0, **reload)
    assert sim.run(prompt(1, 100), **new)["dumped_blocks"] == []  # Its own cache mixes the two.
    sim.forget()
    assert sim.hit(TOKENS, **new) == 0
    assert engine().hit(TOKENS, **new) == 96


def image(name, offset=40):
    place = PlaceholderRange(offset=offset, length=30)
    feature = MultiModalFeatureSpec(None, "image", name, place, mm_hash=name)
    return {"mm_features": [feature], "meaning": {offset: name}}


def seeing(sim):
    """The made-up model has no encoder for vLLM to schedule."""
    sim.scheduler._try_schedule_encoder_inputs = lambda request, computed, new, budget, **_: (
        ([], new, budget, [], [])
    )
    return sim


def test_images_whose_names_end_alike_share_only_what_comes_before_them(engine):
    cat, dog = (hashlib.sha256(name).hexdigest()[:60] + "beef" for name in (b"cat", b"dog"))
    seeing(engine()).run(TOKENS, **image(cat))
    assert [seeing(engine()).hit(TOKENS, **image(name)) for name in (dog, cat)] == [32, 96]


@pytest.mark.parametrize("name", ["uuid:my-picture", "my-picture", "renderer0-mm-7-image-0"])
def test_nothing_is_stored_or_loaded_from_an_untrusted_image_on(engine, name):
    trusting = {"extra": {"trust_mm_uuids": "true"}}
    assert len(seeing(engine()).run(TOKENS, **image(name))["dumped_blocks"]) == 2
    assert seeing(engine(**trusting)).hit(TOKENS, **image(name)) == 32
    assert seeing(engine(**trusting)).hit(TOKENS, **image(name)) == 96
    assert seeing(engine()).hit(TOKENS, **image(name)) == 32


def test_numbered_images_are_never_trusted(engine):
    from vllm.config import MultiModalConfig

    sim = engine(enable_prefix_caching=False)
    sim.config.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_gb=0)
    request = sim.add(TOKENS, **image("f" * 64))
    assert first_untrusted_token(request, sim.config, trust_uuids=True) == 40


@pytest.mark.parametrize("options", [{}, {"size": 224}], ids=["plain", "with processor options"])
def test_a_uuid_never_passes_for_a_content_hash(engine, options):
    from PIL import Image

    items = MultiModalDataParser().parse_mm_data({"image": [Image.new("RGB", (4, 4))] * 2})
    inputs = ProcessorInputs([], items, {"image": [None, "f" * 64]}, options)
    sim = engine()
    requests = [
        sim.add(TOKENS, **image(name)) for name in inputs.get_mm_hashes("m", "blake3")["image"]
    ]
    assert [first_untrusted_token(r, sim.config, False) for r in requests] == [None, 40]


@pytest.mark.parametrize("how", ["in place", "removed and added"])
def test_an_adapter_that_the_engine_reloads_gets_new_keys(engine, tmp_path, how):
    sim, old = engine(), adapter(tmp_path / "a", "x", 1, weights=1.0)
    sim.run(TOKENS, **old)
    sim.forget()
    queued = sim.add(prompt(1, 100), **old)
    new = adapter(tmp_path / "a", "x", 1, weights=2.0)
    if how != "in place":
        sim.core.remove_lora(1)
    sim.core.add_lora(LoRARequest("x", 1, str(tmp_path / "a"), load_inplace=how == "in place"))
    sim.drain()
    assert sim.reports[queued.request_id]["dumped_blocks"] == []
    assert [sim.hit(TOKENS, **new), engine().hit(TOKENS, **new)] == [0, 96]


def test_a_request_that_starts_without_waiting_for_the_pool_has_its_adapter_checked(
    engine, tmp_path
):
    sim = engine()
    sim.side._tracker.weights.invalidate()  # So the connector answers "ask again".
    read_no_cache(sim.add(TOKENS, **adapter(tmp_path / "a", "x", 1, weights=1.0)))
    sim.drain()
    sim.check("r0", 1)
    new = adapter(tmp_path / "a", "x", 2, weights=2.0)
    sim.add(TOKENS + prompt(1, 50), **new)
    sim.drain()
    assert sim.workers[0].wrong  # vLLM's own cache gave it the old adapter's KV.
    assert sim.reports["r1"]["dumped_blocks"] == []
    assert engine().hit(TOKENS + prompt(1, 50), **new) == 0


def test_an_adapter_that_cannot_be_read_is_private(engine):
    sim, unreadable = engine(), {"lora_request": LoRARequest("x", 1, "someone/adapter")}
    sim.run(TOKENS, **unreadable)
    sim.forget()
    assert [each.hit(TOKENS, **unreadable) for each in (sim, engine())] == [96, 0]


@pytest.mark.skipif(not HAS_POSITION_SHIFTS, reason="this vLLM ignores the field")
def test_kv_at_positions_that_a_client_shifted_is_never_shared(engine, monkeypatch):
    sim = engine()
    monkeypatch.setattr(type(sim.config.model_config), "uses_mrope", True)
    shifted = {"meaning": {0: "shifted"}}
    assert sim.run(TOKENS, params={"mrope_position_delta": 5}, **shifted)["dumped_blocks"] == []
    sim.run(TOKENS, **shifted)  # vLLM's own cache gives it those blocks.
    monkeypatch.undo()
    assert engine().hit(TOKENS) == 0
