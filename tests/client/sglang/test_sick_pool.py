"""A sick pool makes pages miss, and holds up none of HiCache's threads for good."""

import contextlib

import pytest
import torch
from support.node_link import NodeLink
from support.pool import free_port, wait_until
from support.sglang.contents import Contents
from support.sglang.ranks import prompt

# isort: split
from sglang.srt.managers.cache_controller import STORAGE_STOP_JOIN_S
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.protocol.reservation import Reservation
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client.sglang import _store

CONTENTS = Contents()
HASTY = {"timeout_s": 1, "lookup_timeout_s": 1}


def saves_and_loads(engine, seed):
    engine.save(prompt(engine, 3, seed), CONTENTS)
    return engine.load(prompt(engine, 3, seed), CONTENTS) == 3


def test_an_engine_starts_without_a_pool_and_joins_it_later(engine, cluster):
    address = f"127.0.0.1:{free_port()}"
    one = engine(master=address, **HASTY)
    assert not saves_and_loads(one, 0)
    cluster.serve(listen=address)
    wait_until(lambda: saves_and_loads(one, 0))


@pytest.mark.parametrize("fault", ["freeze", "kill"])
@pytest.mark.parametrize("victim", ["master", "node"])
def test_a_fault_between_a_lookup_and_its_load_ends_every_call(engine, cluster, victim, fault):
    master = cluster.master()
    daemon = {"master": master, "node": cluster.node(master)}[victim]
    one = engine(master=master.address, side="mamba", shared_memory=False, **HASTY)
    wait_until(lambda: saves_and_loads(one, 0))
    (rank,) = one.ranks
    operation = rank.look_up(prompt(one, 3))
    getattr(daemon, fault)()
    assert rank.load(operation, 3, CONTENTS) == 0
    assert rank.save(one.keys(prompt(one, 3, 1)), CONTENTS, 0) == 0
    daemon.thaw() if fault == "freeze" else daemon.start()
    wait_until(lambda: saves_and_loads(one, 2))


@pytest.mark.parametrize(
    ("limits", "is_whole"),
    [
        ({}, False),
        ({"SLOWEST_BYTES_PER_S": 1}, True),
        ({"SLOWEST_BYTES_PER_S": 1, "_MAX_SIZE_ALLOWANCE_S": 0.1}, False),
    ],
    ids=["too slow for its size", "the control, which never stalls", "too long at any size"],
)
def test_a_load_that_trickles_is_given_up(engine, cluster, monkeypatch, limits, is_whole):
    for name, value in limits.items():
        monkeypatch.setattr(_store, name, value)
    master = cluster.master()
    with contextlib.closing(NodeLink()) as link:
        link.bytes_per_s = 1e9  # With any limit, the link passes bytes on in small pieces.
        cluster.node(master, "64MB", *link.flags)
        one = engine("dsa", master=master.address, shared_memory=False, timeout_s=4)
        one.save(prompt(one, 128), CONTENTS)
        assert one.load(prompt(one, 128), CONTENTS) == 128
        link.bytes_per_s = 550e3  # The indexer's pages alone then take 6 s.
        assert (one.load(prompt(one, 128), CONTENTS) == 128) == is_whole


def test_a_transfer_ends_well_before_a_flush_gives_up_on_it_and_ends_the_engine():
    assert _store._MAX_SIZE_ALLOWANCE_S <= STORAGE_STOP_JOIN_S / 2


def test_a_damaged_block_misses_and_is_saved_again(engine, cluster):
    master = cluster.serve()
    one = engine(master=master.address)
    assert saves_and_loads(one, 0)
    master.corrupt()
    assert one.load(prompt(one, 3), CONTENTS) == 0
    assert saves_and_loads(one, 0)


def test_a_page_that_another_writer_holds_does_not_end_a_backup(engine, pool):
    one = engine()
    (rank,) = one.ranks
    keys = one.keys(prompt(one, 200))
    (shard,) = rank.backend._namespaces.current["kv"]
    other = MasterClient(Settings(pool.address))
    other.exchange([Reservation(shard.id, bytes.fromhex(keys[5]), b"\x40\0\0\0", 60).request])
    assert rank.save(keys, CONTENTS, 0) == 200
    assert (rank.backend.batch_exists(keys), rank.backend.batch_exists(keys[6:])) == (5, 194)
    other.close()


def test_a_full_pool_evicts_the_tails_of_prompts_that_were_saved_in_parts(engine, cluster):
    master = cluster.serve("1MB")
    one = engine(master=master.address)
    for seed in range(12):
        for first_page in range(0, 120, 20):
            one.save(prompt(one, first_page + 20, seed), CONTENTS, first_page)
    (row,) = master.status()["namespaces"]
    hits = [one.load(prompt(one, 120, seed), CONTENTS) for seed in range(12)]
    assert sum(hits) == row["blocks"] < 12 * 120  # No stored block follows a missing one.


def test_indices_that_are_not_whole_pages_are_refused(engine):
    one = engine()
    keys, extra_info = one.keys(prompt(one, 2)), HiCacheStorageExtraInfo()
    for indices in (torch.arange(1, 9), torch.arange(4), torch.arange(8).flip(0)):
        with pytest.raises(ValueError, match="are not 2 whole pages"):
            one.ranks[0].backend.batch_get_v1(keys, indices, extra_info)


def test_sglangs_own_metrics_get_each_load_and_save_once(engine):
    one = engine()
    assert saves_and_loads(one, 0)
    stats = one.ranks[0].backend.get_stats()
    assert (stats.backup_pgs, stats.prefetch_pgs) == ([3], [3])
    assert min(*stats.backup_bandwidth, *stats.prefetch_bandwidth) > 0
    assert one.ranks[0].backend.get_stats().backup_pgs == []
