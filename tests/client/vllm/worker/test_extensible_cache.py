"""vLLM's ExtensibleKVCache, which every simulated rank allocates from 0.34 on."""

import pytest
from support.vllm.features import HAS_EXTENSIBLE_CACHE
from support.vllm.sim import prompt
from support.vllm.sim_worker import SPARE_BLOCKS

pytestmark = pytest.mark.skipif(not HAS_EXTENSIBLE_CACHE, reason="this vLLM has no such cache")

TOKENS = prompt(0, 65)


def is_readable(address: int, size: int = 1) -> bool:
    """Whether the kernel lets this process read every byte of a range."""
    end = address + size
    with open("/proc/self/maps") as mappings:
        for line in mappings:  # In order of address.
            bounds, permissions = line.split()[:2]
            first, last = (int(bound, 16) for bound in bounds.split("-"))
            if first <= address < last and permissions.startswith("r"):
                address = last
    return address >= end


def test_each_layer_has_a_storage_of_its_own_with_nothing_mapped_up_to_the_next(engine):
    worker = engine().workers[0]
    real = worker.extensible.real
    assert type(real).__module__ == "vllm.v1.worker.extensible_kv_cache"
    assert (real.num_committed_blocks, real.capacity_blocks) == (200, 200 + SPARE_BLOCKS)

    storages = [cache.untyped_storage() for cache in worker.caches.values()]
    assert len({storage.data_ptr() for storage in storages}) == len(worker.kinds) == 4
    for cache, storage in zip(worker.caches.values(), storages, strict=True):
        assert (len(cache), storage.nbytes()) == (200, cache.nbytes)
        assert is_readable(storage.data_ptr(), storage.nbytes())
        assert not is_readable(storage.data_ptr() + real.buffer.granularity)


@pytest.mark.parametrize("layout", ["LHBNC", "BHLNC"])
def test_of_a_storage_that_reserves_more_only_mapped_memory_is_registered_with_a_nic(
    engine, layout
):
    sim = engine(layout=layout)
    for cache in sim.workers[0].caches.values():
        storage = cache.untyped_storage()
        assert len(cache) == 200 + SPARE_BLOCKS
        assert not is_readable(storage.data_ptr(), storage.nbytes())

    pages = sim.worker_sides[0]._pages
    spans = [range(span.address, span.address + span.size) for span in pages.spans]
    assert all(is_readable(span.start, len(span)) for span in spans)
    for (view,) in pages._views.values():
        first, size = view.span()[:2]
        assert any(first in span and first + size - 1 in span for span in spans)


@pytest.mark.parametrize("path", ["host", "native", "portable"])
def test_sleep_frees_the_memory_and_blocks_load_into_the_new_memory(engine, gpu, path):
    sim = engine(path=path)
    sim.run(TOKENS)
    caches = sim.workers[0].caches.values()
    sim.core.sleep(level=1)
    readable = [is_readable(cache.data_ptr()) for cache in caches]
    sim.core.wake_up()
    assert readable == [False] * 4
    assert not any(cache.any() for cache in caches)
    assert sim.hit(TOKENS) == 64


def test_mamba_states_are_shared_with_an_engine_that_has_the_cache_turned_off(engine):
    sims = [engine(layers=["full", "mamba"], extensible=each) for each in (True, False)]
    assert len({sim.workers[0].caches["model.layers.1.attn"].dtype for sim in sims}) == 2
    for seed, (writer, reader) in enumerate([sims, sims[::-1]]):
        writer.run(prompt(seed, 65))
        assert reader.hit(prompt(seed, 65)) == 64


def test_an_engine_with_the_cache_turned_off_shares_blocks_with_one_that_has_it(engine):
    plain = engine(extensible=False)
    assert len({c.untyped_storage().data_ptr() for c in plain.workers[0].caches.values()}) == 1
    plain.run(TOKENS[:33])
    assert engine().hit(TOKENS) == 32
    assert engine(extensible=False).hit(TOKENS) == 64
