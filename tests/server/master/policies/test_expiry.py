"""Blocks expire on time, in both tiers, whatever restarts or was away."""

import numpy as np
import pytest
from support.core import BLOCK_BYTES, chain
from support.ledger_pool import LedgerPool, Segment

from kvpool_client._common.protocol.constants import RECORD
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.node.storage.ledger import Ledger

KEYS = chain("a", 4)


@pytest.fixture
def disk():
    return Segment("disk", 200, is_disk=True)


@pytest.fixture
def pool(disk):
    return LedgerPool(Segment("memory", 100), disk)


def records_of(segment):
    return np.frombuffer(b"".join(Ledger(segment.store).inventory()), RECORD)


def test_a_block_misses_from_its_expiry_on_and_leaves_no_trace(pool, disk):
    pool.supply(KEYS, ttl_s=10)
    pool.wait(9.8)
    assert pool.count(KEYS) == 4 == pool.status()["disk_blocks"]
    pool.wait(0.2)  # Nothing has removed them yet.
    assert pool.count(KEYS) == 0 and not pool.locate(KEYS).nodes
    pool.tick(0.25)
    status = pool.status()
    assert (status["used_bytes"], status["disk_used_bytes"], status["expired_blocks"]) == (0, 0, 4)
    assert not (pool.core.table.entries or pool.core.table.label_count or len(records_of(disk)))
    assert pool.core.table.diagnose(bytes(16), KEYS[0], b"", False)[0][0].name == "expired"


def test_the_latest_expiry_stands_and_a_read_does_not_extend_it(pool):
    pool.supply(KEYS, ttl_s=10)
    pool.supply(KEYS[:3], ttl_s=20)
    pool.supply(KEYS[:3], ttl_s=1)
    pool.supply(KEYS[:1])
    for seconds, count in ((7, 4), (0, 3), (8, 1), (100, 1)):
        pool.locate(KEYS)
        pool.tick(seconds)
        pool.restart()  # It takes 2 s.
        assert pool.count(KEYS) == count


def test_a_new_request_does_not_revive_the_old_bytes(pool):
    pool.supply(KEYS, ttl_s=1)
    pool.wait(1)
    assert [*pool.supply(KEYS, ttl_s=5).outcomes] == [pb.GRANTED] * 4
    pool.tick(3)
    assert pool.count(KEYS) == 4


def test_a_disk_that_was_away_brings_back_only_what_has_not_expired(pool, disk):
    pool.supply(KEYS, ttl_s=10)
    pool.supply(KEYS[:1], ttl_s=100)
    pool.stop(disk)
    pool.tick(11)
    pool.restart(without=pool.all_segments[:1])
    assert pool.present(KEYS) == [True, False, False, False]


def test_a_tenants_default_comes_before_the_masters_and_a_requests_before_both():
    pool = LedgerPool(Segment("memory", 100), default_ttl_s=10)
    pool.set_quota("a", ttl_ms=20_000)
    pool.restart()
    pool.describe(1, "a")
    pool.put(KEYS)
    pool.put(KEYS, namespace=1)
    pool.supply(KEYS[:1], namespace=1, ttl_s=30)
    for expected in ((0, 4), (0, 1), (0, 0)):
        pool.tick(10)
        assert (pool.count(KEYS), pool.count(KEYS, namespace=1)) == expected


def test_a_new_default_applies_to_the_blocks_that_are_there(pool):
    pool.describe(1, "a")
    pool.put(KEYS, namespace=1)
    pool.put(KEYS)
    pool.set_quota("a", ttl_ms=5000)
    pool.tick(5)
    assert (pool.count(KEYS), pool.count(KEYS, namespace=1)) == (4, 0)

    restarted = LedgerPool(*pool.all_segments, default_ttl_s=5)
    assert restarted.count(KEYS) == 4
    restarted.tick(3)
    assert restarted.count(KEYS) == 0


def test_a_block_whose_label_is_cut_off_is_dropped_and_not_taken_for_a_plain_one(pool, disk):
    pool.supply(KEYS[:1], ttl_s=100, tags=["x" * 100])
    records = records_of(disk)
    assert len(records) == 3
    for kept in ([0], [0, 1], [0, 2], [1, 2]):
        disk.store[:] = [pb.Orders(records=records[kept].tobytes())]
        pool.restart(without=pool.all_segments[:1])
        assert pool.count(KEYS) == 0 == len(records_of(disk))


def test_a_node_that_asks_for_it_wipes_an_expired_place_before_it_is_used_again():
    wiping, other = Segment("wiping", 16, wipes_expired=True), Segment("other", 16)
    pool = LedgerPool(wiping, other)
    pool.supply(chain("a", 32), ttl_s=1)
    wiping.wipes, wiping.holds_wipes = [], True
    pool.tick(1)
    (order,) = wiping.wipes
    assert np.frombuffer(order.target_ranges, np.uint64)[1::2].sum() == 16 * BLOCK_BYTES
    assert not other.wipes and pool.put(chain("b", 17))[-1] == pb.NO_SPACE
    wiping.state.end_copy(order.number, True)
    pool.settle()
    assert set(pool.put(chain("c", 32))) == {pb.STORED}


def test_a_node_that_asks_for_it_wipes_what_an_eviction_has_left_free():
    memory = Segment("memory", 8, wipes_expired=True)
    pool = LedgerPool(memory)
    pool.supply(chain("old", 1), ttl_s=5)
    pool.supply(chain("plain", 7))
    pool.tick(3)
    memory.wipes.clear()
    pool.put(chain("small", 1), size=64)
    pool.tick(62)
    assert sum(np.frombuffer(memory.wipes[0].target_ranges, np.uint64)[1::2]) > 0


def test_a_wall_clock_that_is_set_back_does_not_delay_expiry(pool):
    pool.supply(chain("a", 2), ttl_s=5)
    pool.core._wall_clock_s = lambda: pool.now - 900
    pool.tick(5)
    assert not pool.count(chain("a", 2))
