"""Tests the encoder cache and KV events on real CPU engines, with a small multimodal model."""

import random
from types import SimpleNamespace

import pytest
from support.pool import Cluster, wait_until
from support.vllm.engine import BLOCK, Engine, together, tokens, transfer_config
from support.vllm.tiny_blip import IMAGE_TOKENS, picture, write_blip

from kvpool_client import Agent

pytest.importorskip("vllm")
pytestmark = [pytest.mark.slow, pytest.mark.alone]

from support.vllm.subscriber import (
    Subscriber,
    external,
    held,
    purge,
)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Two engines that share encoder outputs. Only `a` has a KV connector, on a tiny pool."""
    folder, subscriber = tmp_path_factory.mktemp("multimodal"), Subscriber()
    cluster = Cluster(folder / "sockets")
    try:
        pool, kv_pool = cluster.serve("16MB"), cluster.serve("2MB")
        settings = {"master": pool.address, "lookup_timeout_s": 20, "timeout_s": 20}
        common = {
            "model": write_blip(folder / "model"),
            "max_model_len": 512,
            "kv_cache_memory_bytes": 16 << 20,
            "ec_transfer_config": {
                "ec_connector": "KVPoolECConnector",
                "ec_role": "ec_both",
                "ec_connector_extra_config": settings,
            },
        }
        kv = {"kv_transfer_config": transfer_config(kv_pool), "kv_events_config": subscriber.config}
        with together(Engine(**common, **kv), Engine(**common, in_process=False)) as (a, b):
            yield SimpleNamespace(a=a, b=b, pool=pool, kv_pool=kv_pool, subscriber=subscriber)
    finally:
        cluster.close()
        subscriber.close()


def ask(seed, **more):
    """Returns a prompt with the image that is generated from `seed`."""
    return {"prompt": "w5 w6 w7 w8", "multi_modal_data": {"image": picture(seed)}, **more}


def spy_on_the_encoder(worker):
    """Counts the images that are encoded, and lets spoil_the_encoder negate the outputs."""
    model = worker.get_model()
    encode, worker.images, worker.sign = model.embed_multimodal, 0, 1

    def counted(**inputs):
        outputs = encode(**inputs)
        worker.images += len(outputs)
        return [worker.sign * output for output in outputs]

    model.embed_multimodal = counted


def take_count(worker):
    count, worker.images = worker.images, 0
    return count


def spoil_the_encoder(worker):
    worker.sign = -1


def on_worker(llm, function):
    return llm.collective_rpc(function)[0]


def answer(engine, prompt):
    """Returns the answer's tokens, and how many images were encoded for it."""
    return tokens(engine.generate([prompt]))[0], engine.run(on_worker, take_count)


def test_a_second_engine_skips_the_encoder_for_an_image_that_the_first_saw(deployment):
    a, b, pool = deployment.a, deployment.b, deployment.pool
    before = pool.status()["blocks"]
    for engine in (a, b):
        engine.run(on_worker, spy_on_the_encoder)
    cat, count = answer(a, ask("cat"))
    assert count == 1
    wait_until(lambda: pool.status()["blocks"] == before + 1)
    assert answer(b, ask("cat")) == (cat, 0)
    dog, count = answer(b, ask("dog"))
    assert count == 1 and dog != cat
    wait_until(lambda: pool.status()["blocks"] == before + 2)
    assert answer(a, ask("dog")) == (dog, 0)

    # A client's UUID is not trusted, even if it looks like a hash.
    uuid = {"multi_modal_uuids": {"image": ["a" * 64]}}
    assert answer(a, ask("cat", **uuid)) == (cat, 1)
    assert answer(b, ask("dog", **uuid)) == (dog, 1)

    # The control: a wrong encoding that comes through the pool does change the answer.
    cow, _ = answer(b, ask("cow", multi_modal_uuids={"image": ["private"]}))
    a.run(on_worker, spoil_the_encoder)
    wrong, _ = answer(a, ask("cow"))
    wait_until(lambda: pool.status()["blocks"] == before + 3)
    assert answer(b, ask("cow")) == (wrong, 0) and wrong != cow


def text(seed, length):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(3, 200)}" for _ in range(length))


def namespace_id(llm):
    side = llm.llm_engine.engine_core.engine_core.scheduler.connector._scheduler
    return side._tracker.namespaces[0].namespace.id


def test_a_subscriber_mirrors_the_pool_through_purges_and_eviction(deployment):
    engine, pool, subscriber = deployment.a, deployment.kv_pool, deployment.subscriber
    saved_hashes = []

    def store(prompt):
        (result,) = engine.generate([prompt], max_tokens=1)
        hashes = dumped(result["id"])
        saved_hashes.extend(hashes)
        return result, hashes

    def dumped(request_id):
        with Agent(pool.address) as agent:
            return [bytes.fromhex(h) for h in agent.dump_report(request_id, 20)["dumped_blocks"]]

    store(text("any", BLOCK + 1))
    namespace = engine.run(namespace_id)
    purge(pool, namespace)
    subscriber.wait_for([])
    prompt = ask("owl") | {"prompt": text("b5", 10 * BLOCK + 1 - IMAGE_TOKENS)}
    result, hashes = store(prompt)
    subscriber.wait_for(hashes)
    (image,) = result["mm_hashes"]  # The model puts it first, across two blocks.
    assert [b.mm_hashes for b in subscriber.path(result["prompt"])] == [[image]] * 2 + [[]] * 8

    purge(pool, namespace, [hashes[2], hashes[6]])
    subscriber.wait_for(set(hashes) - {hashes[2], hashes[6]})
    assert len(subscriber.path(result["prompt"])) == 2
    store(prompt)
    subscriber.wait_for(hashes)
    assert [(event.parent_block_hash, event.block_hashes) for event in subscriber.stored[-2:]] == [
        (external(hashes[number - 1]), [external(hashes[number])]) for number in (2, 6)
    ]
    assert len(subscriber.path(result["prompt"])) == 10

    for seed in range(8):
        store(text("shared", 2 * BLOCK) + " " + text(seed, 5 * BLOCK + 1))
        subscriber.wait_for(held(pool, namespace, saved_hashes))
        assert len(subscriber.blocks) == pool.status()["blocks"]
    assert pool.status()["evictions"] >= 20
