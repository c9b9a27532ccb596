"""Windows and Mamba states are saved only at checkpoints, and hits end at those."""

import pytest
from support.vllm.sim import Traffic, prompt, read_no_cache

from kvpool_client._engine.block_format import Unsupported
from kvpool_client.vllm._cache_groups import read_groups

PAGE_BYTES = 2 * 16 * 64 * 2  # Of one layer.
WINDOW_BLOCKS = 3
BLOCKS_IN_CHECKPOINT = {"window": WINDOW_BLOCKS, "mamba": 1}

kinds = pytest.mark.parametrize("kind", ["window", "mamba"])


def blocks_stored(sim, tokens, max_tokens=1):
    traffic = Traffic(sim)
    sim.run(tokens, max_tokens)
    return traffic["moved_bytes"] // PAGE_BYTES


@kinds
@pytest.mark.parametrize("chunk", [32, 512])
def test_a_prompt_stores_one_checkpoint(engine, kind, chunk):
    shape, tokens = {"layers": ["full", kind], "max_num_batched_tokens": chunk}, prompt(0, 200)
    assert blocks_stored(engine(**shape), tokens) == 12 + BLOCKS_IN_CHECKPOINT[kind]
    reader = engine("kv_consumer", **shape)
    assert reader.hit(tokens[:150]) == 0
    reader.forget()
    assert reader.hit(tokens) == 192


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("window", {}),
        ("window", {"async_scheduling": True}),
        ("window", {"speculative": True}),
        ("mamba", {}),
        ("mamba", {"async_scheduling": True}),
    ],
    ids=str,
)
def test_the_next_turn_loads_the_answer_and_the_rest_of_it_stores_no_checkpoint(engine, kind, mode):
    first = engine(layers=["full", kind], **mode)
    reader = engine("kv_consumer", layers=["full", kind], **mode)
    # Each answer ends at another distance from a block's end.
    for seed, answer_tokens in enumerate([110, 122, 123, 124, 125, 131]):
        tokens = prompt(seed, 69)
        whole_blocks = (69 + answer_tokens - 1) // 16
        stored = blocks_stored(first, tokens, answer_tokens)
        assert stored == whole_blocks + 2 * BLOCKS_IN_CHECKPOINT[kind]
        assert reader.hit(tokens + first.outputs[f"r{seed}"] + [1] * 20) == whole_blocks * 16


@kinds
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_an_answer_that_a_stop_string_ends_keeps_its_checkpoint(engine, kind, async_scheduling):
    """vLLM's front end finds a stop string, and aborts the request while a step is in flight."""
    first = engine(layers=["full", kind], async_scheduling=async_scheduling)
    reader = engine("kv_consumer", layers=["full", kind])
    for seed, answer_tokens in enumerate(range(57, 63)):
        tokens = prompt(seed, 69)
        request_id = first.add(tokens, 200).request_id
        first.step_until(lambda: len(first.outputs[request_id]) >= answer_tokens)  # noqa: B023
        first.core.abort_requests([request_id])
        first.drain()
        seen = tokens + first.outputs[request_id]
        assert len(seen) - 18 <= reader.hit(seen + [1] * 20) <= len(seen)


@kinds
def test_the_pool_sees_a_junction_that_no_engine_does(engine, kind):
    system, sims = prompt(0, 100), [engine(layers=["full", kind]) for _ in range(3)]
    hits = [sim.hit(system + prompt(1 + number, 90)) for number, sim in enumerate(sims)]
    assert hits == [0, 0, 96]


@kinds
def test_an_engines_own_junction_is_saved_too(engine, kind):
    system, first = prompt(0, 100), engine(layers=["full", kind])
    first.run(system + prompt(1, 90))
    first.run(system + prompt(2, 90))
    assert engine(layers=["full", kind]).hit(system + prompt(3, 90)) == 96


@kinds
def test_the_retention_interval_adds_checkpoints(engine, kind):
    shape = {"layers": ["full", kind], "prefix_cache_retention_interval": 96}
    first, tokens = engine(max_num_batched_tokens=48, **shape), prompt(0, 150)
    # At 96, 192 and 288 tokens, and at the ends of the prompt and the answer.
    assert blocks_stored(first, tokens, 200) == 21 + 5 * BLOCKS_IN_CHECKPOINT[kind]
    whole, reader = tokens + first.outputs["r0"], engine("kv_consumer", **shape)
    for length, hit in ((110, 96), (280, 192), (300, 288)):
        reader.forget()
        assert reader.hit(whole[:length]) == hit


@kinds
def test_pinned_checkpoints_give_way_to_requests(engine, kind):
    sim = engine(layers=["full", kind], blocks=30, max_model_len=200)
    requests = [sim.add(prompt(seed, 40), 150) for seed in range(4)]
    sim.drain()  # It checks that no block stays pinned.
    assert any(request.num_preemptions for request in requests)
    for request in requests:
        sim.check(request.request_id, 150)


@kinds
def test_pinned_checkpoints_do_not_block_a_reset_of_the_cache(engine, kind):
    sim = engine(layers=["full", kind])
    sim.add(prompt(0, 40), 150)
    sim.step_until(lambda: len(sim.outputs["r0"]) > 60)
    assert sim.side._answers._pinned
    assert sim.core.reset_prefix_cache(reset_running_requests=True)
    sim.drain()
    sim.check("r0", 150)


def test_a_state_that_comes_before_the_first_probe_is_answered_is_not_saved(engine):
    sim = engine(layers=["full", "mamba"])
    sim.side._tracker.namespaces = []
    sim.side._tracker.weights.invalidate()
    read_no_cache(sim.add(prompt(0, 100), 2))
    sim.drain()
    sim.check("r0", 2)
    assert sim.reports["r0"]["dumped_blocks"] == []


def test_a_request_that_resumes_right_after_a_reset_saves_nothing_after_a_weight_update(engine):
    sim = engine()
    request = read_no_cache(sim.add(prompt(0, 40), 100))
    sim.step_until(lambda: len(sim.outputs["r0"]) > 2)
    assert sim.core.reset_prefix_cache(reset_running_requests=True)
    sim.step_until(lambda: len(sim.outputs["r0"]) > 10)
    sim.update_weights(2.0)
    sim.drain()
    assert request.block_hashes[-1].hex() not in sim.reports["r0"]["dumped_blocks"]


def test_tails_are_refused_where_an_untested_vllm_can_cache_a_wrong_state(engine, monkeypatch):
    sim = engine(layers=["full", "mamba"])
    cache_manager = sim.scheduler.kv_cache_manager
    cache_manager.coordinator.enable_partial_hash_hits = True
    assert len(read_groups(sim.config, cache_manager)) == 2
    managers = cache_manager.coordinator.single_type_managers
    managers[-1].has_prefill_checkpoint_blocks = True
    assert len(read_groups(sim.config, cache_manager)) == 2
    monkeypatch.setattr("vllm.__version__", "0.31.0")
    if hasattr(managers[-1], "_refine_block_mask"):  # vLLM's own fix.
        assert len(read_groups(sim.config, cache_manager)) == 2
    else:
        with pytest.raises(Unsupported, match="Leave out --prefix-match-unit"):
            read_groups(sim.config, cache_manager)
