"""A draft model counts by its weights and its settings, wherever its files are."""

import copy
import json
from unittest import mock

import pytest
import torch
from support.vllm import sim as simulation
from support.vllm.sim import prompt, write_model
from support.vllm.sim_worker import HIDDEN, Worker
from vllm import envs
from vllm.config import ParallelConfig, SpeculativeConfig

from kvpool_client.vllm._namespace import weight_files

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 70)


@pytest.fixture
def drafting(engine, monkeypatch):
    """Makes engines with an EAGLE draft from a folder. The last stage has the draft's weights."""

    def get_draft_model(worker):
        if worker.rank // worker.shape.tp == worker.shape.pp - 1:
            return vars(worker).setdefault("draft", torch.nn.LayerNorm(HIDDEN))
        return None

    def set_draft_weights(worker, value):
        if draft := get_draft_model(worker):
            draft.weight.data.fill_(value)

    monkeypatch.setattr(Worker, "get_draft_model", get_draft_model, raising=False)
    monkeypatch.setattr(Worker, "set_draft_weights", set_draft_weights, raising=False)

    def drafting(folder, draft=None, **options):
        def speculative_config(_, model):
            return SpeculativeConfig(
                method="eagle",
                model=str(folder or model.model),
                num_speculative_tokens=3,
                target_model_config=model,
                target_parallel_config=ParallelConfig(),
                **(draft or {}),
            )

        with mock.patch.object(simulation, "_speculative_config", speculative_config):
            return engine(**options)

    return drafting


def hits(*sims):
    return [sim.hit(TOKENS) > 0 for sim in sims]


def test_the_same_draft_at_another_path_shares_and_another_at_the_same_path_does_not(
    drafting, tmp_path
):
    first = drafting(write_model(tmp_path / "a", weights=5.0))
    moved = drafting(write_model(tmp_path / "b", weights=5.0), pp=2)
    replaced = drafting(write_model(tmp_path / "a", weights=6.0))
    assert hits(first, moved, replaced) == [False, True, False]


def test_a_draft_in_the_targets_checkpoint_shares_across_paths_and_is_read_once(drafting):
    read = mock.Mock(wraps=weight_files.fingerprint_files)
    with mock.patch.object(weight_files, "fingerprint_files", read):
        sims = [drafting(None), drafting(None), drafting(None, weights=2.0)]
    assert hits(*sims) == [False, True, False]
    assert read.call_count == len(sims)


def test_a_drafts_own_settings_separate_engines(drafting, tmp_path):
    folder = write_model(tmp_path / "a")
    sims = [drafting(folder), drafting(folder, {"kv_cache_dtype": "fp8_e5m2"})]
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
    assert hits(*sims, drafting(folder)) == [False, False, False]


def test_a_draft_that_cannot_be_read_is_private_unless_the_weights_are_named(
    drafting, tmp_path, log
):
    folder = write_model(tmp_path / "a")
    (folder / "model.safetensors").unlink()
    assert hits(drafting(folder), drafting(folder)) == [False, False]
    assert "its draft model's weights did not come from safetensors files" in log.text
    named = {"extra": {"weights_id": "run 7"}}
    assert hits(drafting(folder, **named), drafting(folder, **named)) == [False, True]


def test_an_update_of_the_draft_alone_is_noticed(drafting):
    old, first, second = drafting(None), drafting(None, pp=2), drafting(None)
    old.run(TOKENS)
    for sim in (first, second):
        sim.core.collective_rpc("set_draft_weights", args=(2.0,))
        sim.core.set_weight_version("draft 2")
        sim.forget()
    assert hits(first, second) == [False, True]


class ContextDraft(torch.nn.Module):
    """Like DFlash, it needs only one of its norms to store the KV of a prompt."""

    def __init__(self, only_prefills):
        super().__init__()
        self.hidden_norm, self.final_norm = torch.nn.LayerNorm(HIDDEN), torch.nn.LayerNorm(HIDDEN)
        if only_prefills:
            self.final_norm.weight.data = torch.empty(0)

    def context_kv_modules(self):
        return [self.hidden_norm]


def test_after_an_update_an_engine_that_freed_some_draft_weights_still_shares(drafting):
    prefill, decode, other = sims = [drafting(None) for _ in range(3)]
    for sim in sims:
        sim.workers[0].draft = ContextDraft(only_prefills=sim is prefill)
    other.workers[0].draft.hidden_norm.weight.data.fill_(3.0)
    for sim in sims:
        sim.update_weights(2.0)
        sim.core.set_weight_version("step 2")
        sim.forget()
    assert hits(prefill, decode, other) == [False, True, False]


def test_such_an_engine_also_shares_after_an_update_that_changes_nothing(drafting):
    prefill, decode = sims = [drafting(None) for _ in range(2)]
    for sim in sims:
        sim.workers[0].draft = ContextDraft(only_prefills=sim is prefill)
        sim.update_weights(2.0)
        sim.core.set_weight_version("step 2")
        sim.run(prompt(7, 20))
        sim.core.collective_rpc("reload_weights")
        sim.forget()
    assert hits(prefill, decode) == [False, True]


def test_any_update_counts_as_a_change_if_the_worker_hides_its_draft(drafting, monkeypatch):
    monkeypatch.delattr(Worker, "get_draft_model")
    sim = drafting(None)
    sim.run(TOKENS)
    sim.forget()
    assert hits(sim) == [True]
    sim.core.collective_rpc("reload_weights")
    sim.forget()
    assert hits(sim) == [False]


def test_a_model_from_modelscope_is_not_named_by_hugging_faces_copy(engine, monkeypatch):
    config = engine().config
    cached = f"{config.model_config.model}/model.safetensors"
    finder = "kvpool_client._engine.namespace.model.try_to_load_from_cache"
    monkeypatch.setattr(finder, lambda *_: cached)
    config.model_config.model = "someone/model"
    assert weight_files.target_fingerprint(config)
    with mock.patch.dict(vars(envs), VLLM_USE_MODELSCOPE=True):
        assert weight_files.target_fingerprint(config) is None


def test_a_draft_that_replaces_the_workers_model_config_does_not_hide_the_target(
    drafting, tmp_path, monkeypatch
):
    connect = Worker._connect

    def connect_with_the_drafts_config(worker, *arguments):
        target = worker.config.model_config
        worker.config.model_config = worker.config.speculative_config.draft_model_config
        connect(worker, *arguments)
        worker.config = copy.copy(worker.config)
        worker.config.model_config = target

    draft = write_model(tmp_path / "draft", weights=5.0)
    usual = drafting(draft)
    monkeypatch.setattr(Worker, "_connect", connect_with_the_drafts_config)
    assert hits(usual, drafting(draft), drafting(draft, weights=2.0)) == [False, True, False]
