"""Parallel shapes, tensor layouts and kinds of layer."""

from itertools import permutations

import pytest
import torch
from support.vllm.sim import Gate, Traffic, prompt

from kvpool_client._engine.block_format import BlockFormat, Unsupported
from kvpool_client.vllm._worker.pages import Pages

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 100)  # Six whole blocks.
PAGE_BYTES = 16 * 64 * 2  # Of one head of one layer.


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"tp": 2}, {}),
        ({}, {"tp": 2}),
        ({"pp": 2}, {}),
        ({}, {"pp": 2, "tp": 2}),
        ({"tp": 8}, {"tp": 2, "pp": 4}),
        ({"dp_rank": 3, "tp": 2}, {"dp_rank": 1}),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["full", "mla"])
def test_engines_of_different_sizes_share_blocks(engine, first, second, kind):
    engine(layers=[kind] * 4, **first).run(TOKENS)
    assert engine(layers=[kind] * 4, **second).hit(TOKENS) == 96


@pytest.mark.parametrize(
    ("layout", "kernel_block"),
    [
        *((layout, None) for layout in ("LBHNC", "LBNHC", "BLHNC", "BLNHC", "BHLNC", "LHBNC")),
        ("LBHNC", 4),
        ("LBNHC", 8),
    ],
)
def test_every_layout_is_read_by_its_strides(engine, layout, kernel_block):
    shape = {"layout": layout, "kernel_block": kernel_block, "kv_heads": 4}
    engine(tp=2, **shape).run(TOKENS)
    assert [engine(tp=tp, **shape).hit(TOKENS) for tp in (1, 4)] == [96, 96]


@pytest.mark.parametrize(
    ("shape", "pages", "pages_by_rank"),
    [
        ({"tp": 2, "layers": ["mla", "mla", "mamba", "mamba"]}, [2, 4], [6 * 1 + 2] * 2),
        ({"tp": 8, "layers": ["full"] * 4}, [8], [6 * 1] * 8),
    ],
    ids=["mla and state", "gqa"],
)
def test_each_distinct_head_is_stored_once_and_its_ranks_split_the_work(
    engine, shape, pages, pages_by_rank
):
    first = engine(**shape)
    written = [[] for _ in first.workers]
    for side, sizes in zip(first.worker_sides, written, strict=True):
        side._transfers.traffic.add = lambda *_, sizes=sizes, **row: sizes.append(
            row["moved_bytes"]
        )
    first.run(TOKENS)
    formats = first.worker_sides[0]._formats.values()
    assert sorted(f.payload_bytes // PAGE_BYTES for f in formats) == pages
    assert [sum(sizes) // PAGE_BYTES for sizes in written] == pages_by_rank
    assert engine(**shape).hit(TOKENS) == 96


def test_heads_are_not_assumed_equal_if_the_model_has_several_head_counts(engine):
    sim = engine(tp=8)
    sim.config.model_config.hf_text_config.num_global_key_value_heads = 8
    worker = sim.workers[5]
    share = Pages(worker.config, worker.cache_config, worker.caches).layers[0][0]
    assert (share.layer.shard_count, share.shards) == (8, range(5, 6))


@pytest.mark.parametrize("rank", range(8))
def test_a_block_counts_only_if_every_rank_wrote_its_part(engine, rank):
    shape = {"tp": 4, "dcp": 4, "pp": 2, "kv_heads": 1}
    first, tokens = engine(**shape), prompt(0, 6 * 64 + 1)
    gate = Gate(first, puts=True, ranks=[rank])
    request = first.add(tokens)
    first.step_until(lambda: gate.held)
    gate.held[0].fail(3)
    gate.open()
    first.drain()

    hashes = [h.hex() for h in request.block_hashes]
    assert first.reports["r0"]["dumped_blocks"] == hashes[:3] + hashes[4:]
    assert first.reports["r0"]["failed_blocks"] == 1
    first.forget()
    assert first.hit(tokens) == 3 * 64


@pytest.mark.parametrize("kind", ["window", "chunked"])
@pytest.mark.parametrize("chunk", [40, 512])
def test_a_hybrid_loads_what_its_window_needs_at_any_length(engine, kind, chunk):
    shape = {"layers": ["full", kind, kind, "full"], "max_num_batched_tokens": chunk}
    shape["prefix_cache_retention_interval"] = None  # A checkpoint after every block.
    tokens = prompt(0, 200)
    engine(tp=2, **shape).run(tokens)
    second = engine(**shape)
    assert second.hit(tokens[:40]) == 32
    assert second.hit(tokens) == 192 - 32
    assert engine(**shape).hit(tokens[:130]) == 128


def test_a_state_is_stored_only_where_it_exists(engine):
    shape, tokens = {"layers": ["full", "mamba"]}, prompt(0, 65)
    first = engine(**shape)
    gate = Gate(first, puts=True)
    first.add(tokens)
    first.step_until(lambda: len(gate.held) == 2)
    assert sorted(len(handle.reply.outcomes) for handle in gate.held) == [1, 4]
    gate.open()
    first.drain()

    assert engine("kv_consumer", **shape).hit(tokens[:32] + prompt(1, 40)) == 0
    assert engine(**shape).hit(tokens[:64] + prompt(1, 40)) == 64


def test_states_of_another_tp_size_are_not_shared(engine):
    engine(layers=["full", "mamba"], tp=2).run(TOKENS)
    assert engine(layers=["full", "mamba"]).hit(TOKENS) == 0


def test_a_model_that_cannot_be_cached_is_skipped_with_the_reason(engine, log):
    sim = engine(layers=["full", "mamba"], enable_prefix_caching=False)
    assert "only with --enable-prefix-caching" in log.text
    sim.workers[0].kinds.popitem()  # The made-up model has no such Mamba layer.
    assert sim.run(TOKENS)["dumped_blocks"] == []


def test_fp8_kv_is_shared(engine):
    engine(cache_dtype="fp8").run(TOKENS)
    assert engine(cache_dtype="fp8").hit(TOKENS) == 96


@pytest.mark.parametrize("stacked", [False, True], ids=["tuple", "stacked"])
@pytest.mark.parametrize("split", [1, 2])
def test_the_cache_shapes_of_vllm_ascend_come_back_exactly(engine, stacked, split):
    def ascend_engine():
        sim = engine()
        shape = (2, 200 * split, 16 // split, 2, 32)  # K and V, blocks, tokens, heads, channels.
        caches = {name: torch.rand(shape).half() for name in sim.workers[0].caches}
        side = sim.worker_sides[0]
        side._pages = None
        side.register({name: kv if stacked else tuple(kv) for name, kv in caches.items()})
        sim.workers[0].kinds.clear()
        sim.side._tracker.namespaces = []
        sim.side._tracker.weights.invalidate()
        return sim

    first, second = ascend_engine(), ascend_engine()
    first.run(TOKENS)
    assert second.hit(TOKENS) == 96
    sources, targets = (sim.worker_sides[0]._pages._views for sim in (first, second))
    for part, views in sources.items():
        assert len(views) == 2
        for source, target in zip(views, targets[part], strict=True):
            assert torch.equal(source.owner[1:7], target.owner[1:7])
            assert not torch.equal(source.owner[7], target.owner[7])


def test_a_tensor_that_does_not_match_its_spec_is_refused(engine):
    worker = engine().workers[0]
    halves = {name: cache[:, :1] for name, cache in worker.caches.items()}
    with pytest.raises(Unsupported, match="page size"):
        Pages(worker.config, worker.cache_config, halves)


def test_ranks_that_leave_a_shard_out_are_refused(engine):
    shares = engine(tp=2).worker_sides[0]._rank_info.layers[0]
    with pytest.raises(Unsupported, match="no rank holds shard 1"):
        BlockFormat.merge({0: shares})


# What all the engines have in common, and then each one's own parallel shape.
CROSSINGS = {
    "head-major": ({}, [{}] * 3),
    "token-major": ({"layout": "LBNHC"}, [{"tp": 2}, {}, {}]),
    "block-outermost": ({"layout": "BLHNC", "layers": ["full", "window"] * 2}, [{}] * 3),
    "head-outermost": ({"layout": "LHBNC"}, [{}, {"tp": 2}, {}]),
    "heads before layers": ({"layout": "BHLNC"}, [{}] * 3),
    "split kernel blocks": ({"layout": "LBNHC", "kernel_block": 8}, [{}, {"tp": 4}, {}]),
    "mamba": ({"layers": ["full", "mamba"] * 2}, [{"tp": 2}] * 3),
    "mla": ({"layers": ["mla", "indexer"] * 2}, [{"tp": 2}, {}, {"pp": 2}]),
    "tp and pp": ({}, [{"tp": 2, "pp": 2}, {"pp": 2}, {"tp": 2}]),
}


@pytest.mark.parametrize(
    ("name", "shared_memory"),
    [*((name, True) for name in CROSSINGS), ("split kernel blocks", False), ("mamba", False)],
)
def test_the_native_portable_and_host_paths_load_each_others_blocks(
    engine, gpu, name, shared_memory
):
    common, sizes = CROSSINGS[name]
    sims = {
        path: engine(path=path, extra={"shared_memory": shared_memory}, **common, **size)
        for path, size in zip(("native", "portable", "host"), sizes, strict=True)
    }
    prompts = {path: prompt(path, 97) for path in sims}

    def run_on(path, tokens):
        traffic, launches = Traffic(sims[path]), gpu.count("cuLaunchKernel")
        loaded_tokens = sims[path].hit(tokens)
        assert traffic["moved_bytes"] and not traffic["failed_blocks"]
        assert traffic["portable_bytes"] == (traffic["moved_bytes"] if path == "portable" else 0)
        assert (gpu.count("cuLaunchKernel") > launches) == (path == "native")
        return loaded_tokens

    assert [run_on(path, prompts[path]) for path in sims] == [0] * 3
    loads = [run_on(reader, prompts[writer]) for reader, writer in permutations(sims, 2)]
    assert loads == [96] * 6
