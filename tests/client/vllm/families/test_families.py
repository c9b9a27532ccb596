"""Today's model families, with the cache specs that vLLM's own model code gives them on a GPU.

They are one file because they share the blueprints, which take a while to build. Every `run` and
`hit` checks each byte that the model reads.
"""

import itertools
import random
import re
from pathlib import Path

import numpy as np
import pytest
from support.vllm import features
from support.vllm.families.blueprint import Blueprints
from support.vllm.families.catalog import CHUNK_TOKENS, LONG_PROMPT, MODELS, PUBLISHED
from support.vllm.families.engine import FamilySim
from support.vllm.families.sizes import sizes_of
from support.vllm.sim import Traffic, prompt
from vllm.v1.kv_cache_interface import MambaSpec

from kvpool_server.plan.families import cache_of

# Before 0.35, vLLM cannot construct the cache manager of sink attention, nor spread kernel blocks.
NEED_0_35 = ("Sink attention", "DeepSeek V4 in larger blocks")
NAMES = [name for name in MODELS if features.HAS_LAYER_CONFIGS or name not in NEED_0_35]
SUPPORT_PAGE = Path(__file__).parents[4] / "docs/support.md"


@pytest.fixture(scope="module")
def blueprints(request, tmp_path_factory):
    """Those of the models that the selected tests name."""
    tests = [test for test in request.session.items if test.path == request.path]
    names = sorted({test.callspec.params["name"] for test in tests})
    published = [name for name in names if name in PUBLISHED]
    whole = published if features.HAS_LAYER_CONFIGS else ()
    folder = tmp_path_factory.mktemp("blueprints")
    return Blueprints(folder, small=names, split=published, whole=whole)


@pytest.fixture
def start(name, blueprints, tmp_path, transfer):
    """Starts engines of the model `name`, which share a tenant."""
    engines, numbers = [], itertools.count()

    def start(role="kv_both", tp=1, takes_checkpoints=False, **cache_settings):
        folder = tmp_path / str(next(numbers))
        blueprint = blueprints.split(name) if tp == 2 else blueprints.small(name)
        if takes_checkpoints:
            blueprint.take_prefill_checkpoints(cache_settings["prefix_match_unit"])
        engines.append(FamilySim(folder, transfer(role), blueprint, **cache_settings))
        engines[-1].drain()
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture
def sizes(name, blueprints):
    return sizes_of(blueprints.small(name))


def round_up(tokens, multiple):
    return -(-tokens // multiple) * multiple


def computed_tokens(engine, tokens):
    """How many tokens the engine computes to answer this prompt."""
    before = engine.computed.total()
    engine.run(tokens)
    return engine.computed.total() - before


def margin_of(engine, sizes):
    """Where hashes do not cover the token that a draft reads next, a hit leaves out a block."""
    config = engine.config
    drops_block = config.speculative_config and not getattr(config, "num_hash_lookahead_tokens", 0)
    return sizes.hit_alignment if drops_block else 0


@pytest.mark.parametrize("name", NAMES)
def test_a_long_prompt_hits_and_little_more_is_stored_than_the_hit_reads(start, sizes):
    writer, reader = start(), start("kv_consumer")
    stored, read = Traffic(writer), Traffic(reader)
    tokens = prompt(1, LONG_PROMPT)
    assert writer.hit(tokens) == 0
    loaded = reader.hit(tokens)

    assert loaded >= LONG_PROMPT - sizes.hit_alignment - margin_of(reader, sizes)
    assert 0 < stored["moved_bytes"] <= 1.5 * read["moved_bytes"]
    expected = loaded * sizes.token_bytes + sizes.checkpoint_bytes
    assert read["moved_bytes"] == pytest.approx(expected, rel=0.01)
    # The pool saves as much work as the engine's own cache does.
    assert reader.computed.total() <= computed_tokens(writer, tokens)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_retention_interval_lets_a_prompt_that_branches_midway_hit(start, sizes):
    # A Mamba state exists only where a chunk of the prefill ends.
    interval = CHUNK_TOKENS // sizes.hit_alignment * sizes.hit_alignment
    shared = 2 * interval + interval // 2
    tokens = prompt(1, 4 * interval)
    # vLLM refuses an interval for a model that needs no checkpoints.
    start(prefix_cache_retention_interval=interval if sizes.checkpoint_bytes else 0).run(tokens)
    reader = start()
    loaded = reader.hit(tokens[:shared] + prompt(2, 100))

    if sizes.checkpoint_bytes:
        assert loaded == 2 * interval
    else:
        assert shared - sizes.hit_alignment - margin_of(reader, sizes) <= loaded <= shared


@pytest.mark.parametrize("name", [name for name in NAMES if name != "R-SWA"])
def test_a_second_turn_loads_the_first_and_its_answer(start, sizes):
    first, second = start(), start()
    boundary = round_up(1100, sizes.hit_alignment)
    tokens = prompt(1, boundary - 9)
    answer_tokens = 20 + margin_of(first, sizes)
    request = first.add(tokens, answer_tokens)
    first.drain()
    first.check(request.request_id, answer_tokens)
    next_turn = tokens + first.outputs[request.request_id] + prompt(2, 30)

    assert second.hit(next_turn, max_tokens=8) >= boundary


@pytest.mark.parametrize("name", PUBLISHED)
def test_engines_of_two_ranks_share_and_only_mamba_states_keep_one_of_one_rank_apart(
    start, blueprints, name
):
    writer, reader, narrow = start(tp=2), start("kv_consumer", tp=2), start("kv_consumer")
    sizes = sizes_of(blueprints.split(name))
    boundary = round_up(1100, sizes.hit_alignment)
    tokens = prompt(1, boundary + margin_of(reader, sizes) + 9)
    writer.run(tokens)

    assert len(reader.workers) == 2 and reader.hit(tokens, max_tokens=4) == boundary
    has_states = any(isinstance(spec, MambaSpec) for spec in reader.worker.blueprint.specs.values())
    assert narrow.hit(tokens, max_tokens=4) == (0 if has_states else boundary)


@pytest.mark.parametrize("name", ["Qwen3.5 35B-A3B", "Qwen3.5 35B-A3B with MTP"])
@pytest.mark.parametrize("answer_tokens", [1, 40])
@pytest.mark.parametrize("takes_checkpoints", [False, True], ids=["between steps", "within a step"])
def test_a_hit_can_end_inside_a_block(start, sizes, answer_tokens, takes_checkpoints):
    """The engines without a draft schedule asynchronously."""
    settings = {"prefix_match_unit": 16, "takes_checkpoints": takes_checkpoints}
    writer, reader = start(**settings), start(**settings)
    has_draft = bool(writer.config.speculative_config)
    assert writer.config.scheduler_config.async_scheduling != has_draft
    tail_end = 2 * sizes.hit_alignment + 96
    tokens = prompt(1, tail_end + 5)
    writer.run(tokens, answer_tokens)

    expected = tail_end - (16 if margin_of(reader, sizes) else 0)
    assert reader.hit(tokens + prompt(2, 50), max_tokens=40) == expected
    # The reader went on writing to the block that it loaded, and has saved a longer tail.
    writer.forget()
    assert writer.hit(tokens + prompt(2, 50), max_tokens=40) == expected + 48


@pytest.mark.parametrize("name", ["Qwen3.5 35B-A3B", "Qwen3.5 35B-A3B with MTP"])
@pytest.mark.parametrize("is_local", [True, False], ids=["own cache", "pool"])
def test_the_state_of_a_partial_tail_is_not_kept_as_that_of_its_block(start, sizes, is_local):
    """A step that takes a checkpoint runs past the tail's block, and leaves that as it was."""
    settings = {"prefix_match_unit": 16, "prefix_cache_retention_interval": None}
    first, block = start(takes_checkpoints=True, **settings), sizes.hit_alignment
    second = first if is_local else start(takes_checkpoints=True, **settings)
    tokens = prompt(1, 4 * block + 200)
    first.run(tokens[: block + 101])
    assert computed_tokens(second, tokens) <= len(tokens) - block - 80

    branch = tokens[: 2 * block + 40]
    assert block <= start(takes_checkpoints=True, **settings).hit(branch + prompt(2, 50))
    assert computed_tokens(second, branch + prompt(3, 50)) <= block + 90


@pytest.mark.parametrize("name", ["Qwen3.5 35B-A3B with MTP"])
def test_a_local_partial_tail_is_copied_up_to_its_last_token(start, sizes):
    """That token lies past the bytes of the Mamba state, whose tensor overlays attention's."""
    writer, reader = start(prefix_match_unit=4), start(prefix_match_unit=4)
    block = sizes.hit_alignment
    tail_end = 2 * block - 4
    tokens = prompt(1, tail_end + (5 if margin_of(writer, sizes) else 1))
    writer.run(tokens)
    longer = tokens + prompt(2, 2 * block)

    assert computed_tokens(writer, longer) == len(longer) - tail_end
    assert reader.hit(longer) > 2 * block


@pytest.mark.parametrize("name", ["Qwen3.5 35B-A3B", "Qwen3.5 35B-A3B with MTP"])
@pytest.mark.parametrize("interval", [0, None])
def test_prompts_that_branch_anywhere_read_right_partial_tails(start, sizes, interval):
    settings = {"prefix_match_unit": 16, "prefix_cache_retention_interval": interval}
    engines = [start(takes_checkpoints=True, **settings) for _ in range(2)]
    rng, block = random.Random(1), sizes.hit_alignment
    earlier, hits = [prompt(0, block + 100)], []
    for seed in range(1, 40):
        base, engine = rng.choice(earlier), rng.choice(engines)
        shared = min(4 * block, rng.choice([len(base), rng.randrange(len(base))]))
        earlier.append(base[:shared] + prompt(seed, rng.randrange(1, 3 * block)))
        hits.append(engine.hit(earlier[-1], max_tokens=rng.choice([1, 5])))

    assert any(hit % block for hit in hits)


@pytest.mark.parametrize("name", ["Qwen3.5 35B-A3B with MTP"])
def test_a_request_that_is_aborted_exactly_at_its_partial_tail_saves_it(start, sizes):
    writer, reader = start(prefix_match_unit=16), start(prefix_match_unit=16)
    whole_blocks = 2 * sizes.hit_alignment
    tokens = prompt(1, whole_blocks + 96 + 5)
    request = writer.add(tokens)
    writer.step_until(lambda: request.num_computed_tokens > whole_blocks, paced=True)
    tail_end = request.num_computed_tokens
    assert tail_end < len(tokens)
    writer.core.abort_requests([request.request_id])
    writer.drain()
    hit = reader.hit(tokens + prompt(2, 50), max_tokens=40)
    # With a margin, a hit needs the attention block of the next tokens too.
    assert hit == tail_end or (margin_of(reader, sizes) and hit <= whole_blocks)


@pytest.mark.parametrize("name", ["DFlash"])
def test_a_preempted_request_loads_all_of_the_drafts_window_that_vllm_caches(start):
    tokens, first = prompt(1, 1100), start()
    first.run(tokens)
    missed = computed_tokens(first, tokens)  # Some versions leave the last block to the draft.
    assert missed in (12, 28)
    engine = start("kv_consumer")
    request = engine.add(tokens, max_tokens=200)
    engine.step_until(lambda: request.num_output_tokens > 150)
    assert engine.core.reset_prefix_cache(reset_running_requests=True)
    for cache in engine.worker.caches.values():
        cache.zero_()
    engine.drain()
    engine.check(request.request_id, 200)
    assert engine.reports[request.request_id]["loaded_tokens"] == 2 * (1100 - missed)

    # This hit is in the engine's own cache, and reads the window before the prompt's end.
    assert computed_tokens(engine, tokens) == missed


@pytest.mark.parametrize("name", ["R-SWA"])
def test_an_answer_that_attended_to_a_window_is_not_loaded_as_a_prompt(start):
    first, second = start(), start()
    tokens = prompt(1, 192)
    request = first.add(tokens, max_tokens=100)
    first.drain()
    first.check(request.request_id, 100)

    assert second.hit(tokens + first.outputs[request.request_id]) == len(tokens)


@pytest.mark.parametrize("name", NAMES)
def test_the_simulated_rank_notices_one_wrong_bit_in_any_layer(start):
    engine = start("kv_consumer")
    request = engine.add(prompt(1, 257), max_tokens=2)
    engine.step_until(lambda: request.num_computed_tokens == 257)
    assert not engine.worker.wrong
    tables = engine.scheduler.kv_cache_manager.get_block_ids(request.request_id)
    for name, layer in engine.worker.layers.items():
        layer.damage(np.array(tables[engine.worker.groups[name]]), layer.newest_state(257))
    engine.drain()

    assert {name for _, name in engine.worker.wrong} == set(engine.worker.blueprint.layers)


@pytest.mark.parametrize("name", [name for name in PUBLISHED if "MTP" not in name])
def test_a_plan_has_the_sizes_of_the_cache_specs(name, blueprints):
    model = PUBLISHED[name]
    cases = [(model.settings | model.small, blueprints.small(name))]
    if features.HAS_LAYER_CONFIGS:
        cases.append((model.settings, blueprints.whole(name)))
    for settings, blueprint in cases:
        cache, real = cache_of(name, settings), sizes_of(blueprint)
        assert cache.token_bytes == real.token_bytes
        assert cache.checkpoint_bytes == real.checkpoint_bytes


@pytest.mark.skipif(not features.HAS_LAYER_CONFIGS, reason="the table is for vLLM 0.35")
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_support_matrix_has_the_sizes_of_the_whole_model(name, blueprints):
    sizes = sizes_of(blueprints.whole(name))
    row = re.search(rf"^\| {re.escape(name)} \|(.*)\|$", SUPPORT_PAGE.read_text(), re.MULTILINE)
    checkpoint = f"{sizes.checkpoint_bytes / (1 << 20):.1f} MiB"
    assert [cell.strip() for cell in row[1].split("|")][-3:] == [
        f"{round(sizes.token_bytes):,}",
        checkpoint if sizes.checkpoint_bytes else "None",
        f"{sizes.hit_alignment:,}",
    ]
