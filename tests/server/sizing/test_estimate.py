"""The master's estimate of the hit rate in a pool with two tiers, against real tables."""

import functools

import pytest
from support.core import BLOCK_BYTES, Master, chain
from support.sizing import chat_prompts

from kvpool_client._proto import kvpool_pb2 as pb


def pool_of(memory_blocks, disk_blocks, eviction="lru", **fields):
    master = Master(memory_blocks * BLOCK_BYTES, eviction=eviction)
    if disk_blocks:
        master.add_node(disk_blocks * BLOCK_BYTES, is_disk=True)
    if fields:
        master.core.namespaces.describe(pb.Namespace(id=bytes(16), fields=fields))
    return master


def keys_of(prompt):
    return [number.to_bytes(32, "little") for number in prompt]


def hit_rate(master, prompts, size=BLOCK_BYTES):
    hits = blocks = 0
    for keys in map(keys_of, prompts):
        master.wait(3)
        hits += master.locate(keys).outcomes.count(pb.PRESENT)
        blocks += len(keys)
        master.put(keys, size)
        master.copy_all()
    return hits / blocks


@functools.cache
def real_hit_rate(memory_blocks, disk_blocks, eviction):
    return hit_rate(pool_of(memory_blocks, disk_blocks, eviction), chat_prompts(2000, 150))


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize(("memory", "disk"), [(100, 800), (600, 400)])
@pytest.mark.slow
def test_each_estimate_is_near_a_pool_of_that_size(memory, disk, eviction):
    master = pool_of(memory, disk, eviction)
    actual = hit_rate(master, chat_prompts(2000, 150))
    status = master.status()
    by_memory, by_disk = status["estimated_hit_rate"], status["estimated_hit_rate_by_disk"]
    assert by_memory["1"] == by_disk["1"] == pytest.approx(actual, abs=0.02)
    assert by_memory["2"] == pytest.approx(real_hit_rate(2 * memory, disk, eviction), abs=0.02)
    assert by_disk["2"] == pytest.approx(real_hit_rate(memory, 2 * disk, eviction), abs=0.02)


def test_hits_from_disk_count_and_call_for_no_more_memory():
    master = pool_of(20, 1000)
    assert hit_rate(master, [[n] for n in range(500)] * 5) == 0.8
    assert master.status()["estimated_hit_rate"] == dict.fromkeys(["0.5", "1", "2", "4", "8"], 0.8)


def test_a_block_takes_whole_pages_of_a_disk():
    master = pool_of(20, 800)
    assert hit_rate(master, [[n] for n in range(500)] * 5, size=BLOCK_BYTES + 8) == 0
    by_disk = master.status()["estimated_hit_rate_by_disk"]
    assert (by_disk["1"], by_disk["2"]) == (0, 0.8)


def test_there_is_an_estimate_by_disk_only_with_a_disk_and_it_counts_the_time_before():
    master = pool_of(20, 0)
    hit_rate(master, [[n] for n in range(100)])
    assert master.status()["estimated_hit_rate_by_disk"] == {}
    master.add_node(1000 * BLOCK_BYTES, is_disk=True)
    hit_rate(master, [[n] for n in range(100, 200)] * 3)
    assert master.status()["estimated_hit_rate_by_disk"]["1"] == 0.5


def test_an_agent_that_reads_the_same_blocks_again_and_again_hits_each_time():
    master, keys = pool_of(100, 0, name="agent"), chain("hot", 4)
    for _ in range(3):  # It waits for another to put them.
        master.locate(keys)
    master.put(keys)
    for _ in range(9):
        master.locate(keys)
    assert master.status()["estimated_hit_rate"]["1"] == 0.9


def test_an_agents_put_of_blocks_that_were_evicted_since_its_get_is_a_miss():
    master, keys = pool_of(4, 0, name="agent"), chain("first", 4)
    master.put(keys)
    master.locate(keys)
    master.put(chain("second", 4))
    master.put(keys)
    estimate = master.status()["estimated_hit_rate"]
    assert (estimate["1"], estimate["2"]) == (0.25, 0.5)


def test_a_hybrid_models_states_take_room_but_those_never_stored_are_no_misses():
    master = pool_of(100, 0)
    states = pb.Namespace(id=b"\1" * 16, fields={"cache_group": "1 state"}, model="m")
    master.core.namespaces.describe(states)
    for name in "ab" * 5:
        keys = chain(name, 10)
        for namespace in (0, 1):
            master.locate(keys, namespace=namespace)
        master.put(keys)
        master.put(keys[-1:], 30 * BLOCK_BYTES, namespace=1)
    estimate = master.status()["estimated_hit_rate"]
    assert estimate["1"] == 0.8 and estimate["0.5"] < 0.7
