"""`kvpool plan` against vLLM's own cache specs, and against a pool that its engine core uses."""

import random

import pytest

pytest.importorskip("vllm")

from support.sizing import capturing, plan, write_model
from support.vllm.families.blueprint import Blueprints
from support.vllm.families.catalog import PUBLISHED
from support.vllm.families.engine import FamilySim
from support.vllm.families.sized import SIZED
from support.vllm.families.sizes import sizes_of
from support.vllm.sim import prompt

from kvpool_client._engine.limits import ConnectorLimits
from kvpool_client.vllm._options import LIMITS_KEY
from kvpool_server.plan.families import cache_of

pytestmark = pytest.mark.slow

# The tokens that a turn adds at most, and the pool's memory and disk.
LIVE = {
    "DeepSeek V3.2": (300, "4MB", "12MB"),
    "gpt-oss 120B": (300, "4MB", "14MB"),
    "Qwen3.5 35B-A3B": (1200, "16MB", "64MB"),
}


@pytest.fixture(scope="module")
def blueprints(tmp_path_factory):
    return Blueprints(tmp_path_factory.mktemp("blueprints"), small=LIVE, whole=SIZED)


@pytest.mark.parametrize("name", SIZED)
def test_a_familys_sizes_are_those_of_vllms_cache_specs(name, blueprints):
    model, real = SIZED[name], sizes_of(blueprints.whole(name))
    cache = cache_of(name, model.settings, model.arguments.get("kv_cache_dtype", "auto"))
    assert (cache.token_bytes, cache.checkpoint_bytes) == (real.token_bytes, real.checkpoint_bytes)
    assert abs(cache.block_tokens - real.hit_alignment) < 64  # It varies with vLLM's version.


@pytest.mark.parametrize("name", LIVE)
def test_a_plan_predicts_what_an_engine_loads_from_two_tiers(name, blueprints, cluster, tmp_path):
    turn_tokens, memory, disk = LIVE[name]
    pool = cluster.serve(memory, "--disk", tmp_path / "disk", "--disk-size", disk)
    settings = {"master": pool.address, "lookup_timeout_s": 5, "timeout_s": 10}
    settings[LIMITS_KEY] = ConnectorLimits(save_grace_s=20, quick_load_s=1)
    transfer = {"kv_connector": "KVPoolConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = settings
    engine = FamilySim(tmp_path / "engine", transfer, blueprints.small(name))
    engine.drain()
    rng, system = random.Random(0), prompt(0, turn_tokens)
    chats = [system] * 12
    prompt_tokens = loaded_tokens = 0
    with capturing(pool, trace := tmp_path / "trace.jsonl"):
        for number in range(1, 81):
            at = rng.randrange(len(chats))
            tokens = chats[at] + prompt(number, rng.randint(20, turn_tokens))
            loaded_tokens += engine.hit(tokens, max_tokens=4, request_id=str(number))
            prompt_tokens += len(tokens)
            is_long = len(tokens) > 4 * turn_tokens
            chats[at] = system if is_long else tokens + engine.outputs[str(number)]
            if number % 10:  # Now and then the engine's own cache has a part of the prompt.
                engine.forget()
    engine.close()

    model = write_model(tmp_path / "model", PUBLISHED[name].settings | PUBLISHED[name].small)
    document = plan(model, trace, "--memory", memory, "--disk", "0", disk)
    alone, both = document["curve"]
    status = pool.status()
    assert document["requests"] == 80 and status["disk_evictions"] > 0
    assert both["prefill_saved"] == pytest.approx(loaded_tokens / prompt_tokens, abs=0.02)
    assert both["hit_rate"] > alone["hit_rate"] + 0.1
    assert status["estimated_hit_rate"]["1"] == pytest.approx(both["hit_rate"], abs=0.02)
