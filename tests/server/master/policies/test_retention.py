"""Retained blocks outlast all others, within their share. Prefetches bring blocks near."""

import pytest
from support.core import BLOCK_BYTES, chain, tickets_of
from support.ledger_pool import LedgerPool, Segment

from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._common.protocol.messages import purpose_request
from kvpool_client._proto import kvpool_pb2 as pb

SYSTEM = chain("system", 20)


def flood(pool, blocks, **options):
    for number in range(blocks // 10):
        pool.wait(3)
        assert set(pool.put(chain((pool.now, number), 10), **options)) == {pb.STORED}
        pool.settle()


def retain(pool, keys, seconds):
    policy = pb.Policy(retain_ms=1000 * seconds)
    return pool.send(purpose_request(pb.RETAIN, bytes(16), b"".join(keys), policy))[0].retained_keys


def retained_blocks(pool):
    return pool.status()["retained_bytes"] // BLOCK_BYTES


@pytest.mark.parametrize("eviction", EVICTIONS)
def test_a_retained_prefix_survives_a_flood_and_a_restart_until_its_time_is_up(eviction):
    segments = Segment("a", 50), Segment("b", 50), Segment("disk", 150, is_disk=True)
    pool = LedgerPool(*segments, eviction=eviction)
    assert pool.supply(SYSTEM, retain_s=1000).retained_keys == 20
    flood(pool, 1000)
    pool.restart()
    flood(pool, 1000)
    assert retained_blocks(pool) == 20
    assert {
        pool.core.segments.by_slot[s].is_disk for s in tickets_of(pool.locate(SYSTEM))["node"]
    } == {False}
    pool.restart(without=segments[:2])
    assert pool.count(SYSTEM) == 20

    pool.restart()
    pool.wait(420)
    pool.tick(0.25)
    flood(pool, 1000)
    assert (pool.count(SYSTEM), retained_blocks(pool)) == (0, 0)


@pytest.mark.parametrize("eviction", EVICTIONS)
def test_a_request_for_more_than_the_share_gets_what_is_left_and_evicts_nobodys(eviction):
    pool, greedy = LedgerPool(Segment("a", 100), eviction=eviction), chain("greedy", 200)
    pool.supply(SYSTEM, retain_s=1000)
    reply = pool.supply(greedy, retain_s=5000)
    assert (reply.retained_keys, reply.outcomes.count(pb.GRANTED)) == (5, 80)
    assert pool.status()["failures"]["not_retained"] == 75
    flood(pool, 1000)
    assert (pool.count(SYSTEM), pool.match(greedy), pool.count(greedy)) == (20, 5, 5)


def test_a_tail_is_retained_with_its_head_and_a_head_is_released_only_after_its_tails():
    pool, tail = LedgerPool(Segment("a", 100)), chain("tail", 3)
    pool.put(SYSTEM)
    assert pool.supply(tail, after=SYSTEM[-1], retain_s=100).retained_keys == 3
    assert retain(pool, SYSTEM, 0) == 0 and retained_blocks(pool) == 23
    assert retain(pool, [*SYSTEM, b"absent".ljust(32), *tail], 1) == 20
    pool.tick(2)
    assert retained_blocks(pool) == 23  # No retention was shortened.
    retain(pool, SYSTEM + tail, 0)
    assert retained_blocks(pool) == 0


def test_the_share_applies_to_a_quota_and_is_restored_when_the_quota_is_lowered():
    pool = LedgerPool(Segment("a", 1000))
    pool.describe(0, "t")
    pool.set_quota("t", 40)
    assert pool.supply(SYSTEM, retain_s=1000).retained_keys == 10
    flood(pool, 100)
    pool.set_quota("t", 16)
    assert (retained_blocks(pool), pool.match(SYSTEM)) == (4, 4)
    flood(pool, 100)


def test_the_share_is_restored_when_the_pool_shrinks_for_good():
    small, large = Segment("small", 24), Segment("large", 76)
    pool = LedgerPool(small, large)
    pool.put(SYSTEM, prefer=[small.node.segment_id])
    assert retain(pool, SYSTEM, 1000) == 20
    pool.stop(large)
    pool.tick(5)
    assert retained_blocks(pool) == 20
    pool.tick(6)
    flood(pool, 100)
    assert pool.match(SYSTEM) == 6


def test_a_tag_is_pinned_and_released_in_both_tiers():
    pool = LedgerPool(Segment("a", 100), Segment("disk", 200, is_disk=True))
    pool.supply(SYSTEM, tags=["x"])
    pool.supply(SYSTEM[:5] + chain("y", 10), tags=["y"])
    assert pool.pin(1000, tag="x") == pb.SelectionReply(blocks=20)
    assert pool.pin(1000, tag="y") == pb.SelectionReply(blocks=10, refused_blocks=5)
    assert pool.pin(0, tag="x").blocks == 15  # The rest is the head of a prefix that is pinned.
    flood(pool, 1000)
    assert (pool.match(SYSTEM), pool.count(chain("y", 10))) == (5, 5)


def test_expiry_and_purges_come_before_retention():
    pool = LedgerPool(Segment("a", 1000))
    pool.supply(SYSTEM, retain_s=100, ttl_s=1)
    pool.supply(chain("b", 5), retain_s=100, tags=["b"])
    pool.purge(tag="b")
    pool.tick(1)
    assert (pool.core.table.entries, retained_blocks(pool)) == (0, 0)


@pytest.mark.parametrize("by_tag", [False, True])
def test_a_prefetch_brings_blocks_from_a_disk_and_from_another_host(by_tag):
    near, far = Segment("near", 100), Segment("far", 100)
    pool = LedgerPool(near, far, Segment("disk", 900, is_disk=True))
    local = [near.node.segment_id]
    pool.supply(SYSTEM, tags=["x"])
    flood(pool, 400)
    other = chain("other", 5)
    pool.commit(*pool.reserve(other, prefer=[far.node.segment_id], policy=pb.Policy(tags=["x"])))
    pool.wait(3)
    if by_tag:
        pool.core.pins.prefetch(pb.PrefetchRequest(selector={"tag": "x"}, local_segments=local))
    else:
        pool.send(purpose_request(pb.PREFETCH, bytes(16), b"".join(SYSTEM + other)), prefer=local)
    pool.settle()
    assert pool.status()["lookups"] == 0
    assert [node.name for node in pool.locate(SYSTEM + other, prefer=local).nodes] == ["near"]


@pytest.mark.parametrize("rewritten", [7, 6])
def test_heads_that_are_stored_again_before_a_retained_tail_count_in_the_share(rewritten):
    pool = LedgerPool(Segment("a", 64))
    for number in range(9):
        keys = chain(number, 8)
        pool.supply(keys[:7], ttl_s=1)
        pool.supply(keys[7:], after=keys[6], retain_s=3600)
        pool.tick(2)
        pool.supply(keys[:rewritten])
        pool.tick(6)
    flood(pool, 200)
    kept = sum(pool.count(chain(number, 8)) for number in range(9))
    assert 0 < kept == retained_blocks(pool) <= 16


def test_a_release_with_a_time_leaves_what_is_retained_for_longer():
    pool, chat = LedgerPool(Segment("a", 200)), chain("chat", 4)
    pool.supply(SYSTEM, retain_s=86_400)
    pool.supply(SYSTEM + chat, retain_s=300)
    policy = pb.Policy(release_within_ms=310_000)
    pool.send(purpose_request(pb.RETAIN, bytes(16), b"".join(SYSTEM + chat), policy))
    assert retained_blocks(pool) == len(SYSTEM)
