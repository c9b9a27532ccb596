"""Each answer of versions.py, against what the vLLM under test does itself."""

import pytest
from support.vllm import features
from support.vllm.sim import prompt
from vllm import SamplingParams
from vllm.v1.request import Request

from kvpool_client._vllm_compat import versions

TOKENS = prompt(0, 65)


def request_for(sim, **sampling):
    hasher = sim.core.request_block_hasher
    return Request("r", TOKENS, SamplingParams(**sampling), None, block_hasher=hasher)


def hit_in_own_cache(sim, request):
    return sim.scheduler.kv_cache_manager.get_computed_blocks(request)[1]


@pytest.mark.parametrize("nested", [False, True], ids=["alone", "beside another connector"])
def test_with_a_draft_model_the_pool_hits_as_far_as_vllms_own_cache(engine, nested):
    """Only where the hashes cover the next token may a hit include its last block."""
    writer, reader = (engine(speculative={}, nested=nested) for _ in range(2))
    writer.run(TOKENS)
    own_hit = hit_in_own_cache(writer, request_for(writer))

    # In 0.34, the other connector turns such hashes off by not asking for them.
    has_lookahead = features.HAS_LAYER_CONFIGS if nested else features.HAS_LOOKAHEAD_FOR_CONNECTORS
    assert versions.hash_lookahead_tokens(reader.config) == int(has_lookahead)
    assert reader.hit(TOKENS) == own_hit == (64 if has_lookahead else 48)


@pytest.mark.parametrize("caching", [False, True])
def test_a_mamba_group_keeps_states_only_with_prefix_caching(engine, caching):
    sim = engine(layers=("full", "mamba"), enable_prefix_caching=caching)
    managers = sim.scheduler.kv_cache_manager.coordinator.single_type_managers
    (mamba,) = (manager for manager in managers if type(manager).__name__ == "MambaManager")
    assert versions.keeps_states(mamba) == caching


@pytest.mark.parametrize("skips", [False, True])
def test_a_request_may_load_what_vllm_would_take_from_its_own_cache(engine, skips):
    sim = engine()
    sim.run(TOKENS)
    request = request_for(sim, skip_reading_prefix_cache=skips)
    assert versions.loadable_tokens(request) == hit_in_own_cache(sim, request)
    assert versions.loadable_tokens(request) == (0 if skips else 64)
