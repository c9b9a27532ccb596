"""The pool's blocks in the engine's KV event stream, read through vLLM's own publisher."""

import itertools
import random

import pytest
from PIL import Image
from support.pool import wait_until
from support.vllm.sim import Gate, prompt
from support.vllm.sim_encoder import content_hash, showing, with_encoder
from support.vllm.sim_worker import BLOCK
from support.vllm.subscriber import Subscriber, external, held, purge
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import KVEventBatch
from vllm.lora.request import LoRARequest
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing.inputs import ProcessorInputs

pytestmark = pytest.mark.slow

TOKENS = prompt(0, 10 * BLOCK + 1)


@pytest.fixture
def watched(engine, limits):
    """Makes an engine and its subscriber."""
    limits["event_interval_s"] = 0.02
    subscribers = []

    def watched(**options):
        subscribers.append(subscriber := Subscriber())

        def core_class(config, *arguments):
            config.kv_events_config = KVEventsConfig(**subscriber.config)
            return with_encoder()(config, *arguments)

        sim = engine(core_class=core_class, **options)
        publish = sim.scheduler.kv_event_publisher.publish
        wait_until(lambda: publish(KVEventBatch(0.0, [])) or subscriber.has_heard)
        return sim, subscriber

    yield watched
    for subscriber in subscribers:
        subscriber.close()


def store(sim, tokens, **fields):
    return [bytes.fromhex(h) for h in sim.run(tokens, **fields)["dumped_blocks"]]


def namespace_of(sim, group=0):
    return sim.side._tracker.namespaces[group].namespace.id


def test_blocks_that_fill_holes_name_their_own_parents(watched, pool):
    sim, subscriber = watched()
    subscriber.wait_for(hashes := store(sim, TOKENS))
    purge(pool, namespace_of(sim), [hashes[2], hashes[6]])
    subscriber.wait_for(set(hashes) - {hashes[2], hashes[6]})  # The engine takes no step.
    assert len(subscriber.path(TOKENS)) == 2
    store(sim, TOKENS)
    subscriber.wait_for(hashes)
    assert [(event.parent_block_hash, event.block_hashes) for event in subscriber.stored[1:]] == [
        (external(hashes[number - 1]), [external(hashes[number])]) for number in (2, 6)
    ]
    assert len(subscriber.path(TOKENS)) == 10


@pytest.mark.parametrize(
    "fields",
    [{"cache_salt": "s"}, {"lora_request": LoRARequest("a", 1, "/none")}, showing(("cat", 9, 30))],
    ids=["salt", "lora", "image"],
)
def test_an_event_differs_from_vllms_own_only_in_medium_and_mm_hashes(watched, fields):
    sim, subscriber = watched(max_num_batched_tokens=40)
    subscriber.wait_for(store(sim, TOKENS, max_tokens=20, **fields))
    assert len(subscriber.blocks) == 11
    assert {k: b._replace(mm_hashes=None) for k, b in subscriber.blocks.items()} == subscriber.local
    lora_name = "a" if "lora_request" in fields else None
    assert {(e.lora_name, e.kv_cache_spec_kind) for e in subscriber.stored} == {
        (lora_name, "full_attention")
    }


@pytest.mark.parametrize("seed", range(3))
def test_each_block_has_the_hashes_of_the_items_that_overlap_it(watched, seed):
    rng = random.Random(seed)
    sim, subscriber = watched(max_num_batched_tokens=rng.choice([24, 512]))
    for number in range(8):
        # Many begin or end at a block's edge, or one token from it.
        near_edges = {e + rng.choice([-1, 0, 0, 1, 7]) for e in [*range(16, 145, 16)] * 2}
        cuts = sorted(rng.sample(sorted(near_edges), 8))
        items = [
            (f"picture {rng.random()}", start, end - start)
            for start, end in itertools.pairwise(cuts)
            if rng.random() < 0.6
        ]
        tokens, cached = prompt(number, len(TOKENS)), rng.choice(cuts)
        store(sim, tokens[:cached], **showing(*(item for item in items if item[1] < cached)))
        report = sim.run(tokens, **showing(*items))
        assert report["mm_hashes"] == [content_hash(picture) for picture, *_ in items]
        wait_until(lambda: len(subscriber.path(tokens)) == 10)  # noqa: B023
        owners = {
            t: content_hash(p) for p, start, size in items for t in range(start, start + size)
        }
        assert [block.mm_hashes for block in subscriber.path(tokens)] == [
            list(dict.fromkeys(owners[t] for t in range(start, start + BLOCK) if t in owners))
            for start in range(0, 10 * BLOCK, BLOCK)
        ]


def test_blocks_loaded_from_the_pool_are_published_as_the_parents_of_new_ones(engine, watched):
    store(engine(core_class=with_encoder()), TOKENS[:50], **showing(("cat", 40, 10)))
    sim, subscriber = watched()
    report = sim.run(TOKENS, **showing(("cat", 40, 10), ("dog", 50, 15)))
    assert report["loaded_tokens"] == 48
    subscriber.wait_for(map(bytes.fromhex, report["dumped_blocks"]))
    cat, dog = report["mm_hashes"]
    assert [b.mm_hashes for b in subscriber.path(TOKENS)][1:6] == [[], [cat], [cat, dog], [dog], []]


def test_a_block_that_failed_is_left_out_and_parents_come_first(watched):
    sim, subscriber = watched(max_num_batched_tokens=5 * BLOCK)
    gate, request = Gate(sim, puts=True), sim.add(TOKENS)
    sim.step_until(lambda: len(gate.held) == 2)
    gate.held[1].fail(2)
    gate.held[1].release()
    sim.step_until(lambda: sim.side._saves.pending_blocks == 5)
    gate.open()
    sim.drain()
    hashes = request.block_hashes
    subscriber.wait_for(hashes[:7] + hashes[8:])
    parents = [event.parent_block_hash for event in subscriber.stored]
    assert parents == [None, external(hashes[4]), external(hashes[7])]


@pytest.mark.parametrize("kind", ["window", "mamba"])
def test_each_group_of_a_hybrid_model_has_its_own_blocks(watched, pool, kind):
    sim, subscriber = watched(layers=("full", kind), max_num_batched_tokens=64)
    request = sim.add(TOKENS, 3)
    sim.drain()
    for group in (0, 1):
        hashes = held(pool, namespace_of(sim, group), request.block_hashes)
        assert hashes
        subscriber.wait_for(hashes, group)
    assert len({(e.group_idx, e.kv_cache_spec_kind) for e in subscriber.stored}) == 2


def test_blocks_are_published_again_after_vllm_clears_its_cache(watched):
    sim, subscriber = watched()
    subscriber.wait_for(hashes := store(sim, TOKENS))
    sim.forget()
    subscriber.wait_for(store(sim, TOKENS[:33]))
    store(sim, TOKENS)
    subscriber.wait_for(hashes)


def test_blocks_of_old_weights_are_published_as_removed(watched):
    sim, subscriber = watched(enable_prefix_caching=False)
    subscriber.wait_for(store(sim, TOKENS))
    sim.update_weights(2.0)
    subscriber.wait_for(store(sim, prompt(1, 40)))


def test_past_the_limit_the_oldest_tails_are_published_as_removed(watched, limits):
    limits["max_published_blocks"] = 12
    sim, subscriber = watched()
    subscriber.wait_for(store(sim, TOKENS)[:8] + store(sim, prompt(1, 65)))


def test_an_engine_without_kv_events_does_none_of_this(engine):
    assert engine().side._events is None


@pytest.mark.parametrize("seed", range(2))
def test_the_stream_follows_the_pool_through_eviction_by_two_engines(
    engine, watched, cluster, seed
):
    rng, pool = random.Random(seed), cluster.serve("1MB")
    extra = {"master": pool.address}
    (sim, subscriber), other = (
        watched(extra=extra, async_scheduling=bool(seed)),
        engine(extra=extra),
    )
    saved = set()
    for _ in range(4):
        requests = []
        for _ in range(15):
            tokens = prompt(rng.randrange(3), 48) + prompt(rng.randrange(8), rng.randrange(150))
            requests.append(sim.add(tokens, rng.randrange(1, 20)))
            other.add(prompt(100 + rng.randrange(50), 40))
            for _ in range(rng.randrange(20)):
                rng.choice([sim, other]).step()
        other.drain()
        sim.drain()
        saved.update(h for request in requests for h in request.block_hashes)
        kept = held(pool, namespace_of(sim), list(saved))
        assert kept
        subscriber.wait_for(kept)
    assert pool.status()["evictions"] > 100
    purge(pool, namespace_of(sim))
    subscriber.wait_for([])


def test_after_a_masters_restart_only_the_blocks_that_were_lost_are_removed(watched, cluster):
    master = cluster.master()
    doomed = cluster.node(master, "8MB")
    sim, subscriber = watched(extra={"master": master.address})
    lost = store(sim, prompt(1, 65))
    doomed.freeze()
    cluster.node(master, "8MB")
    wait_until(lambda: not held(master, namespace_of(sim), lost))
    subscriber.wait_for(lost + (kept := store(sim, TOKENS)))
    wait_until(lambda: sim.side._events._cursor)
    purge(master, bytes(16))  # The live node has its commits once it has recorded this.
    master.kill()
    doomed.kill()
    assert store(sim, prompt(2, 65)) == []
    master.start()
    wait_until(lambda: held(master, namespace_of(sim), kept) == kept)
    subscriber.wait_for(kept)


@pytest.mark.parametrize("is_trusted", [False, True])
def test_dynamos_name_for_an_image_reaches_the_stream_but_is_no_content_hash(watched, is_trusted):
    marker = "0123456789abcdef" + "0" * 48
    items = MultiModalDataParser().parse_mm_data({"image": [Image.new("RGB", (4, 4))]})
    inputs = ProcessorInputs([], items, {"image": [marker]})
    (name,) = inputs.get_mm_hashes("m", "blake3")["image"]
    (vllms_own,) = ProcessorInputs.get_mm_hashes.__wrapped__(inputs, "m", "blake3")["image"]
    assert name == vllms_own

    sim, subscriber = watched(extra={"trust_mm_uuids": is_trusted})
    subscriber.wait_for(store(sim, TOKENS, **showing(("cat", 40, 5, name))))
    names = [block.mm_hashes for block in subscriber.path(TOKENS)]
    assert names == ([[], [], [name], *[[]] * 7] if is_trusted else [[], []])
