"""Every kind of host pool, layout and parallelism gives back exactly the bytes that were saved."""

import random

import pytest
from support.sglang.contents import Contents
from support.sglang.ranks import HEAD_DIM, LAYERS, WINDOW_PAGES, prompt, write_model

LAYOUTS = ["layer_first", "page_first", "page_first_direct", "page_head"]
CONTENTS = Contents()


def stored(master):
    """The number of blocks in each cache group."""
    return {x["fields"]["cache_group"]: x["blocks"] for x in master.status()["namespaces"]}


@pytest.mark.parametrize("shared_memory", [True, False], ids=["shm", "tcp"])
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *(("mha", layout) for layout in LAYOUTS),
        *(("mla", layout) for layout in LAYOUTS[:3]),
        *((kind, layout) for kind in ("asymmetric", "dsa") for layout in LAYOUTS[1:3]),
    ],
)
def test_two_ranks_load_what_two_others_saved(engine, kind, layout, shared_memory):
    options = {"tp": 2, "flags": {"hicache_mem_layout": layout}, "shared_memory": shared_memory}
    writer, reader = engine(kind, **options), engine(kind, **options)
    assert reader.load(prompt(reader, 9), CONTENTS) == 0
    writer.save(prompt(writer, 7), CONTENTS)
    assert reader.load(prompt(reader, 9), CONTENTS) == 7


def test_the_check_notices_other_bytes(engine):
    one = engine()
    one.save(prompt(one, 3), Contents(seed=1))
    with pytest.raises(AssertionError, match="kv"):
        one.load(prompt(one, 3), CONTENTS)


def test_a_prompt_of_more_than_one_batch_is_loaded_whole(engine):
    one = engine()
    one.save(prompt(one, 100), CONTENTS)
    one.save(prompt(one, 300), CONTENTS, first_page=100)
    assert one.load(prompt(one, 310), CONTENTS) == 300


@pytest.mark.parametrize(
    ("kind", "layout", "lcm"),
    [
        *(("mha", layout, 8) for layout in LAYOUTS[:3]),
        ("asymmetric", "page_first", 8),
        ("mha", "page_head", None),
        ("mla", "page_first", None),
        ("dsa", "page_first", None),
    ],
)
def test_engines_of_different_tp_sizes_share(engine, kind, layout, lcm):
    """The model has 4 KV heads, so at TP 8 two ranks hold each."""
    flags = {"hicache_mem_layout": layout}
    engines = [engine(kind, tp=tp, flags=flags, tp_lcm_size=lcm) for tp in (1, 2, 8)]
    for seed, writer in enumerate(engines):
        tokens = prompt(writer, 3, seed)
        writer.save(tokens, CONTENTS)
        assert [reader.load(tokens, CONTENTS) for reader in engines] == [3, 3, 3]


def test_without_a_split_another_tp_size_misses_and_the_log_says_why(engine, caplog):
    writer, reader = engine(tp=1), engine(tp=2)
    writer.save(prompt(writer, 3), CONTENTS)
    assert reader.load(prompt(reader, 3), CONTENTS) == 0
    assert "shards is '2' here and '1' there" in caplog.text


@pytest.mark.parametrize(
    ("kind", "tp", "page_bytes"),
    [
        ("mha", 2, 2 * LAYERS * 4 * 4 * HEAD_DIM * 2),
        ("mha", 8, 2 * LAYERS * 4 * 4 * HEAD_DIM * 2),
        ("mla", 4, LAYERS * 4 * 24 * 2),
    ],
)
def test_each_head_is_stored_once(engine, cluster, kind, tp, page_bytes):
    master = cluster.serve()
    one = engine(kind, tp=tp, master=master.address)
    one.save(prompt(one, 5), CONTENTS)
    rows = master.status()["namespaces"]
    assert {row["blocks"] for row in rows} == {5}
    assert sum(int(row["fields"]["block_format"].split()[0]) for row in rows) == page_bytes


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_a_layout_never_reads_anothers_bytes(engine, layout):
    writer = engine(flags={"hicache_mem_layout": "layer_first"}, tp_lcm_size=4)
    reader = engine(flags={"hicache_mem_layout": layout}, tp_lcm_size=4)
    writer.save(prompt(writer, 3), CONTENTS)
    assert reader.load(prompt(reader, 3), CONTENTS) == 0


def test_pipeline_stages_keep_their_own_layers(engine):
    writer, reader, unstaged = engine(tp=2, pp=2), engine(tp=2, pp=2), engine(tp=2)
    writer.save(prompt(writer, 3), CONTENTS)
    assert reader.load(prompt(reader, 3), CONTENTS) == 3
    assert unstaged.load(prompt(reader, 3), CONTENTS) == 0


@pytest.mark.parametrize("layout", ["page_first", "page_first_direct"])
@pytest.mark.parametrize(("kind", "side"), [("mha", "mamba"), ("mla", "mamba"), ("mha", "swa")])
def test_a_hit_ends_at_the_last_checkpoint(engine, kind, side, layout):
    options = {"tp": 2, "side": side, "flags": {"hicache_mem_layout": layout}}
    writer, reader = engine(kind, **options), engine(kind, **options)
    writer.save(prompt(writer, 4), CONTENTS)
    writer.save(prompt(writer, 9), CONTENTS, first_page=4)
    hits = [reader.load(prompt(reader, pages), CONTENTS) for pages in (3, 4, 8, 9, 12)]
    assert hits == [0, 4, 4, 9, 9]


def test_beside_mla_each_rank_saves_its_own_state_and_draft_heads(engine, cluster):
    for side, suffix, blocks in (("mamba", "state", 1), ("draft", "full", 5)):
        master = cluster.serve()
        one = engine("mla", tp=2, side=side, master=master.address)
        one.save(prompt(one, 5), CONTENTS)
        assert one.load(prompt(one, 5), CONTENTS) == 5
        own = {f"{side}.{rank} {suffix}": blocks for rank in range(2)}
        assert stored(master) == {"kv.0 full": 5, **own}


def test_a_mamba_state_is_not_shared_between_tp_sizes(engine):
    writer, reader = engine("mla", tp=2, side="mamba"), engine("mla", tp=1, side="mamba")
    writer.save(prompt(writer, 3), CONTENTS)
    assert reader.load(prompt(reader, 3), CONTENTS) == 0


@pytest.mark.parametrize("seed", range(6))
def test_random_engines_and_prompts_load_exactly_what_was_saved(engine, tmp_path, seed):
    rng = random.Random(seed)
    heads, side = rng.choice([1, 2, 4, 8]), rng.choice([None, "swa"])
    model = write_model(tmp_path / "random", heads, seed)
    options = {"model": model, "side": side, "tp_lcm_size": 8}
    flags = {"hicache_mem_layout": rng.choice(LAYOUTS)}
    engines = [engine(tp=tp, flags=flags, **options) for tp in rng.sample([1, 2, 4], 2)]
    saved = {story: [0] for story in range(2)}  # The ends of the saves of each prompt, in pages.
    hit_count = 0
    for _ in range(20):
        one, story, pages = rng.choice(engines), rng.randrange(2), rng.randrange(1, 40)
        tokens, ends = prompt(one, pages, story), saved[story]
        if pages > ends[-1] + WINDOW_PAGES:
            one.save(tokens, CONTENTS, first_page=ends[-1])
            ends.append(pages)
        expected = max(end for end in ends if end <= pages) if side else min(pages, ends[-1])
        assert one.load(tokens, CONTENTS) == expected
        hit_count += bool(expected)
    assert hit_count
