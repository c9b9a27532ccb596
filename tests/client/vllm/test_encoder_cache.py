"""The encoder cache, under vLLM's real scheduler."""

import itertools
import random
from concurrent.futures import wait

import pytest
from support.pool import free_port, read_samples
from support.vllm.sim import prompt
from support.vllm.sim_encoder import content_hash, showing, with_encoder

from kvpool_client import ConfigError
from kvpool_client._common.protocol.encoder_keys import encoder_keys
from kvpool_server.cli import main

pytestmark = pytest.mark.slow

CAT, DOG = ("cat", 5, 30), ("dog", 40, 20)
_seeds = itertools.count()


@pytest.fixture
def viewer(engine, transfer):
    def viewer(ec_role="ec_both", cache_rows=200, settings=None, **options):
        settings = transfer(**(settings or {}))["kv_connector_extra_config"]
        return engine(core_class=with_encoder(settings, ec_role, cache_rows), **options)

    return viewer


def encoded(sim, *items):
    """The pictures that the engine encodes for a new prompt. Their saves have ended by then."""
    sim.encoded.clear()
    sim.run(prompt(next(_seeds), 100), **showing(*items))
    wait_for_saves(sim)
    return sim.encoded


def wait_for_saves(sim):
    if side := sim.core.model_executor.glues[0].ec_connector._saves:
        wait([future for future, _ in side._backlog])


def side_of(sim):
    return sim.scheduler.ec_connector._scheduler


@pytest.mark.parametrize(
    "options",
    [{}, {"tp": 2}, {"async_scheduling": True}, {"max_num_batched_tokens": 16}],
    ids=str,
)
def test_an_image_is_encoded_once_and_another_never_hits(viewer, options):
    assert encoded(viewer(), CAT) == ["cat"]
    assert encoded(viewer(**options), CAT, DOG, ("cat", 65, 30)) == ["dog"]
    assert encoded(viewer(settings={"shared_memory": False}), CAT, DOG) == []


def test_a_consumer_saves_nothing_and_a_producer_loads_nothing(viewer):
    assert encoded(viewer("ec_consumer"), CAT) == ["cat"]
    assert encoded(viewer("ec_producer"), DOG) == ["dog"]
    assert encoded(viewer("ec_producer"), DOG) == ["dog"]
    assert encoded(viewer("ec_consumer"), CAT, DOG) == ["cat"]


@pytest.mark.parametrize(
    "options", [{"weights": 2.0}, {"dtype": "bfloat16"}, {"settings": {"cache_prefix": "b"}}]
)
def test_another_encoder_or_tenant_shares_nothing(viewer, options):
    encoded(viewer(), CAT)
    assert encoded(viewer(**options), CAT) == ["cat"]


def test_kv_settings_do_not_matter_and_a_kv_namespace_leads_to_the_encoders(viewer):
    encoded(first := viewer(), CAT)
    other = viewer(block_size=32, layout="LBNHC", cache_dtype="fp8")
    assert encoded(other, CAT) == []
    derived = encoder_keys(other.side._tracker.namespaces[0].namespace.fields, ["a"])
    assert derived == encoder_keys(side_of(first)._namespace.fields, ["a"])


def test_an_untrusted_name_is_neither_saved_nor_loaded(viewer):
    trusting = {"trust_mm_uuids": True}
    assert encoded(viewer(), ("dog", 5, 30, "mine")) == ["dog"]
    assert encoded(viewer(settings=trusting), (*CAT, "mine")) == ["cat"]
    assert encoded(viewer(settings=trusting), (*CAT, "mine")) == []
    assert encoded(viewer(), ("dog", 5, 30, "mine")) == ["dog"]
    assert encoded(viewer(settings=trusting), ("cat", 5, 31, "mine")) == ["cat"]  # Another size.


def test_changed_weights_share_only_under_a_version(viewer):
    a, b = viewer(), viewer()
    encoded(a, CAT)
    for sim in (a, b):
        sim.update_weights(2.0)
        sim.core.reset_encoder_cache()
        assert encoded(sim, CAT) == ["cat"]
        sim.core.set_weight_version("step 2")
    assert [encoded(sim, DOG) for sim in (a, b)] == [["dog"], []]
    assert encoded(viewer(), CAT, DOG) == ["dog"]


def test_kv_that_may_come_from_old_encoder_outputs_is_not_shared(engine):
    careless, careful = (engine(core_class=with_encoder()) for _ in range(2))
    for sim in (careless, careful):
        sim.run(prompt(next(_seeds), 100), **showing(CAT))
        sim.update_weights(2.0)
        sim.core.set_weight_version("step 2")
        sim.forget()
    careful.core.reset_encoder_cache()

    def shares():
        careless.run(tokens := prompt(next(_seeds), 100), **showing(CAT))
        return careful.hit(tokens, **showing(CAT)) == 96

    assert not shares()
    careless.core.reset_encoder_cache()
    assert not shares()  # Its prefix cache has that KV now.
    careless.forget()
    assert shares()


def test_an_output_fetched_before_an_update_is_not_used_after_it(viewer):
    encoded(viewer(), CAT)
    sim = viewer()
    request = sim.add(prompt(0, 50), **showing(CAT))
    while not side_of(sim).prepare(request, 0):
        pass
    sim.update_weights(2.0)
    sim.drain()
    assert sim.encoded == ["cat"]


def test_a_damaged_output_is_encoded_again_and_replaced(viewer, cluster):
    pool = cluster.serve("8MB")
    settings = {"master": pool.address}
    encoded(viewer(settings=settings), CAT)
    pool.corrupt()
    assert [encoded(viewer(settings=settings), CAT) for _ in range(2)] == [["cat"], []]


def test_a_models_name_covers_its_encoder_outputs(viewer, cluster):
    pool = cluster.serve("8MB")
    first, sim = (viewer(r, settings={"master": pool.address}) for r in ("ec_producer", "ec_both"))
    model = f"model={first.config.model_config.served_model_name}"

    def encoded_after(*command):
        assert main([*command, "--master", pool.address]) == 0
        sim.core.reset_encoder_cache()
        return encoded(sim, CAT)

    assert encoded(first, CAT) == ["cat"]
    assert encoded_after("pause", "loads", model) == ["cat"]
    assert encoded_after("pause", "loads", "--undo") == []
    assert encoded_after("purge", model) == ["cat"]
    assert read_samples(pool.metrics_text())["kvpool_misses_total", "paused"] == 1
    assert encoded_after("explain", "cache_group=encoder", "--key", content_hash("cat")) == []


def test_the_master_counts_outputs_among_its_hits_and_misses(viewer, cluster):
    pool = cluster.serve("8MB")
    sim = viewer(settings={"master": pool.address})  # Its KV is in another pool.
    assert encoded(sim, CAT, DOG) == ["cat", "dog"]
    sim.core.reset_encoder_cache()
    assert encoded(sim, CAT) == []
    status = pool.status()
    assert (status["lookups"], status["hits"], status["misses"]["never_stored"]) == (3, 1, 2)
    assert [(n["fields"]["cache_group"], n["blocks"]) for n in status["namespaces"]] == [
        ("encoder", 2)
    ]


def test_without_a_pool_images_are_encoded(viewer, log):
    sim = viewer(settings={"master": f"127.0.0.1:{free_port()}"})
    assert encoded(sim, CAT, DOG) == ["cat", "dog"]
    assert len({record for record in log.records if "no encoder output" in record.msg}) == 1


def test_a_frozen_pool_delays_one_request_and_is_used_again_later(viewer, cluster):
    pool = cluster.serve("8MB")
    settings = {"master": pool.address}
    encoded(viewer(settings=settings), CAT, DOG, ("cow", 70, 9))
    sim = viewer("ec_consumer", settings=settings)
    fetches, now = side_of(sim)._fetches, [0.0]
    fetches.clock = lambda: now[0]
    pool.freeze()
    waiting, text = sim.add(prompt(0, 50), **showing(CAT)), sim.add(prompt(1, 50), 5)
    sim.step_until(text.is_finished)
    assert not waiting.is_finished()
    now[0] += 6
    sim.drain()
    assert sim.encoded == ["cat"]
    assert encoded(sim, DOG) == ["dog"]  # The clock stands still, so a wait would never end.
    pool.thaw()
    now[0] += 6
    assert encoded(sim, ("cow", 70, 9)) == []


def test_saves_past_the_backlog_are_dropped(viewer, limits):
    limits["encoder_backlog_bytes"] = 0
    encoded(viewer(), CAT)
    del limits["encoder_backlog_bytes"]
    assert encoded(viewer(), CAT) == ["cat"]


def test_a_setting_of_the_kv_connector_is_refused(viewer):
    with pytest.raises(ConfigError, match="Move it to kv_connector_extra_config"):
        viewer(settings={"global_segment_size": "1GB"})


@pytest.mark.parametrize("seed", range(2))
def test_random_traffic_with_aborts_and_preemption_uses_only_right_outputs(viewer, seed):
    rng = random.Random(seed)
    lengths = {f"picture {number}": rng.randrange(1, 30) for number in range(12)}
    first = viewer()
    for picture in list(lengths)[:8]:
        encoded(first, (picture, 0, lengths[picture]))
    sim = viewer(
        cache_rows=60, blocks=30, max_num_batched_tokens=48, async_scheduling=bool(seed % 2)
    )
    answered = []
    for _ in range(25):
        pictures = rng.choices(list(lengths), k=rng.randrange(4))
        items = [(p, 1 + 30 * place, lengths[p]) for place, p in enumerate(pictures)]
        request = sim.add(prompt(next(_seeds), 95), 8, **showing(*items))
        for _ in range(rng.randrange(3)):
            sim.step()
        if rng.random() < 0.2:
            sim.core.abort_requests([request.request_id])
        else:
            answered.append((request.request_id, pictures))
    sim.drain()
    for request_id, _ in answered:
        sim.check(request_id, 8)
    only_loaded = {p for _, pictures in answered for p in pictures}.difference(sim.encoded)
    assert len(only_loaded) >= 3
    assert not side_of(sim)._fetches._by_request
