"""Namespaces keep their ids across releases of kvpool and, if asked to, across versions of vLLM."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.vllm.sim import SteppedCore, prompt

from kvpool_client import ConfigError
from kvpool_client._common.protocol.encoder_keys import encoder_keys
from kvpool_client._vllm_compat import versions
from kvpool_client.vllm._namespace import model
from kvpool_client.vllm._options import Options

# Pools hold blocks under these ids, which earlier releases made. Do not update them to match the
# code. Each list has an engine's cache groups, and then its encoder cache.
STORED_IDS = json.loads((Path(__file__).parent / "stored_ids.json").read_text())
ENGINES = {
    "attention": {},
    "TP, PP and n-gram drafts": {"tp": 4, "pp": 2, "speculative": True},
    "fp8": {"cache_dtype": "fp8", "backend": "FlashInferBackend"},
    "MLA": {"layers": ["mla", "mla"]},
    "window and chunks": {"layers": ["full", "window", "chunked"]},
    "Mamba": {"layers": ["full", "mamba"]},
}


def with_fixed_model_config(config, *arguments):
    """Each release of transformers adds its own defaults to a model's config."""
    config.model_config.hf_config.to_dict = lambda: {"num_key_value_heads": 2, "use_cache": True}
    return SteppedCore(config, *arguments)


def ids_of(sim):
    namespaces = [each.namespace for each in sim.side._tracker.namespaces]
    return [each.id.hex() for each in (*namespaces, encoder_keys(namespaces[0].fields, [])[0])]


@pytest.fixture
def fixed_engine(engine, monkeypatch):
    """Makes engines whose namespaces are the same on every host."""
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)

    def fixed_engine(extra=None, **options):
        extra = {"tenant_id": "stored ids", **(extra or {})}
        return engine(extra=extra, device="cuda", core_class=with_fixed_model_config, **options)

    return fixed_engine


@pytest.mark.slow
@pytest.mark.parametrize("name", ENGINES)
def test_every_version_of_vllm_can_use_the_stored_namespaces_of_0_32(fixed_engine, name):
    sim = fixed_engine({"namespace_vllm": "0.32"}, **ENGINES[name])
    assert ids_of(sim) == STORED_IDS["0.32"][name]


@pytest.mark.slow
def test_by_default_each_version_has_its_own_namespaces(fixed_engine):
    own = ids_of(fixed_engine())
    assert [own == ids["attention"] for ids in STORED_IDS.values()] == [
        version == versions.minor_version() for version in STORED_IDS
    ]


@pytest.mark.slow
def test_every_version_of_vllm_makes_the_same_keys(fixed_engine):
    report = fixed_engine().run(prompt(0, 33))
    stored = "1629eb3f2ec773152df015e8196d59d46805d98e15d8ca6d9d29da860f40ff09"
    assert report["dumped_blocks"][-1] == stored


@pytest.mark.slow
def test_an_upgraded_engine_loads_the_old_blocks_only_if_it_is_told_to(engine, monkeypatch):
    tokens, old = prompt(0, 65), versions.minor_version()
    engine().run(tokens)
    monkeypatch.setattr(model, "versions", SimpleNamespace(minor_version=lambda: "0.99"))
    assert engine().hit(prompt(0, 33)) == 0
    assert engine(extra={"namespace_vllm": old}).hit(tokens) == 64


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ("0.32", "0.32"),
        (0.32, "0.32"),
        (0.30, "0.30"),
        (" 0.30 ", "0.30"),
        ("1.0", "1.0"),
        ("", ""),
    ],
)
def test_namespace_vllm_takes_a_minor_version(given, read):
    assert Options.read({"namespace_vllm": given}, "kv_both").namespace_vllm == read


@pytest.mark.parametrize(
    "given", ["0.32.1", "v0.32", "0.3", "latest", 32, 1.1, 0.321, 0.05, True, float("nan"), [0.32]]
)
def test_namespace_vllm_refuses_anything_else(given):
    with pytest.raises(ConfigError, match="must be a minor version in quotes"):
        Options.read({"namespace_vllm": given}, "kv_both")
