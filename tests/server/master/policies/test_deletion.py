"""Purges by tag, salt and request: what they remove, what they spare, and that they stay done."""

import random
import tracemalloc

import numpy as np
import pytest
from support.core import BLOCK_BYTES, chain
from support.ledger_pool import NAMESPACE, LedgerPool, Segment

from kvpool_client._common.protocol.policy import salt_digest
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.checks import NotFound

SYSTEM, A, B = chain("system", 3), chain("a", 4), chain("b", 5)


@pytest.fixture
def disk():
    return Segment("disk", 400, is_disk=True, disk_folder="/d")


@pytest.fixture
def pool(disk):
    return LedgerPool(Segment("memory", 200), disk, max_purges=8)


def counts(reply):
    return reply.blocks, reply.spared_blocks


def test_a_shared_prefix_is_spared_until_its_last_supplier_is_purged(pool):
    pool.supply(SYSTEM + A, tags=["a", "chat"])
    pool.supply(SYSTEM + B, salt="b")
    assert counts(pool.purge(tag="b")) == (0, 0)  # A tag is not a salt.
    assert counts(pool.purge(tag="a")) == (4, 3)
    pool.restart()
    assert (pool.count(A), pool.match(SYSTEM + B)) == (0, 8)
    assert counts(pool.purge(tag="chat")) == (0, 0)
    assert counts(pool.purge(salt_digest=salt_digest("b"))) == (8, 0)
    assert not pool.core.table.entries + pool.core.table.label_count


def test_a_request_with_no_tag_is_a_supplier_too(pool):
    pool.supply(SYSTEM + A, tags=["a"])
    pool.put(SYSTEM)
    assert counts(pool.purge(tag="a")) == (4, 3)


def test_many_suppliers_are_merged_by_the_tags_that_they_share(pool):
    for chat in range(40):
        pool.supply(SYSTEM + A + chain(chat, 1), tags=["a", f"chat {chat}"])
    for customer in range(40):
        pool.supply(SYSTEM, tags=[f"customer {customer}"])
    log_bytes = sum(update.ByteSize() for update in pool.all_segments[0].store)
    pool.supply(SYSTEM, tags=["one more"])
    assert sum(update.ByteSize() for update in pool.all_segments[0].store) == log_bytes
    assert counts(pool.purge(tag="chat 0")) == (1, 7)
    assert counts(pool.purge(tag="a")) == (4 + 39, 3)


@pytest.mark.parametrize("seed", range(20))
def test_purges_match_a_model_that_knows_every_supplier(seed):
    rng, disk = random.Random(seed), Segment("disk", 400, is_disk=True)
    pool = LedgerPool(Segment("memory", 200), disk)
    prompts = [SYSTEM[: rng.randrange(4)] + chain(number, 2) for number in range(6)]
    suppliers = {key: set() for keys in prompts for key in keys}
    kinds = [frozenset(rng.sample(["a", "b", "c", "é\n" * 40], rng.randrange(3))) for _ in range(8)]
    for _ in range(40):
        keys, tags = rng.choice(prompts), rng.choice(kinds)
        if rng.random() < 0.6:
            pool.supply(keys, tags=tags)
            for key in keys:
                suppliers[key].add(tags)
        elif tags:
            removed = [
                k for k, sets in suppliers.items() if sets and all(min(tags) in s for s in sets)
            ]
            assert pool.purge(tag=min(tags)).blocks == len(removed)
            suppliers = {
                k: {s for s in sets if min(tags) not in s} for k, sets in suppliers.items()
            }
        else:
            pool.restart(without=rng.sample(pool.all_segments, 1))
            assert pool.present(suppliers) == [*map(bool, suppliers.values())]
            pool.restart()
        assert pool.present(suppliers) == [*map(bool, suppliers.values())]


def serve(pool, request_id, keys, sequence_id="0", **fields):
    pool.put(keys)
    report = pb.DumpReport(request_id=request_id, sequence_id=sequence_id, hash_bytes=32)
    report.MergeFrom(
        pb.DumpReport(**{"finished": True, "saved_namespace_ids": [NAMESPACE], **fields})
    )
    report.dumped_blocks = b"".join(keys)
    pool.send(dump_reports=[report])
    pool.settle()


def test_a_request_is_purged_once_however_often_that_is_asked(pool):
    for sample in "01":
        serve(pool, "first", SYSTEM + A, sample)
    serve(pool, "second", SYSTEM + B)
    assert counts(pool.purge(request_id="first")) == (4, 3)
    assert counts(pool.purge(request_id="first")) == (0, 3)
    assert pool.pin(100, request_id="second").blocks == 8
    assert counts(pool.purge(request_id="second")) == (8, 0)
    with pytest.raises(NotFound):
        pool.purge(request_id="third")


def test_a_purge_says_what_it_cannot_search(pool):
    serve(pool, "running", A, finished=False)
    serve(pool, "old", B, saved_namespace_ids=[])
    assert "still running" in pool.purge(request_id="running").gaps[0]
    assert "older kvpool" in pool.purge(request_id="old").gaps[0]
    pool.restart()
    assert not pool.purge(tag="a").gaps

    pool.send = lambda *requests, **fields: LedgerPool.send(
        pool, *requests, sends_policies=False, **fields
    )
    pool.put(SYSTEM + B)
    pool.settle()
    pool.restart()
    assert "8 blocks came from older agents" in pool.purge(tag="a").gaps[0]


def test_an_absent_disk_is_named_through_restarts_until_it_is_back_or_forgotten(pool, disk):
    pool.stop(disk)
    pool.restart(without=[disk])
    assert [*pool.purge(tag="a").absent_segments] == ["the disk '/d' of node 'disk'"]
    pool.start(disk)
    assert not pool.purge(tag="a").absent_segments
    pool.stop(disk)
    assert pool.core.forget(pb.ForgetRequest(node="disk")).forgotten_segments == 1
    pool.settle()
    pool.restart(without=[disk])
    assert not pool.purge(tag="a").absent_segments


@pytest.mark.parametrize("restarts", [False, True], ids=["same master", "new master"])
def test_a_disk_that_missed_very_many_purges_keeps_other_tenants_blocks(
    pool, disk, restarts, caplog
):
    tagged, other_tag = chain("tagged", 2), chain("other tag", 2)
    pool.put(A + B)
    pool.put(SYSTEM, namespace=1)
    pool.supply(tagged, namespace=2, tags=["x"])
    pool.supply(other_tag, namespace=2, tags=["y"])
    pool.restart(without=[disk])
    pool.purge(keys=B)
    pool.purge(tag="x")
    rng = np.random.default_rng(0)
    for _ in range(35):
        pool.purge(keys=[rng.bytes(32 * 2000)])
    if restarts:
        pool.restart(without=[disk])
    pool.start(disk)
    pool.restart(without=pool.all_segments[:1])
    assert (pool.count(B), pool.count(tagged, namespace=2), pool.count(SYSTEM, namespace=1)) == (
        0,
        0,
        3,
    )
    # A new master has only a summary, and says what the disk loses for that.
    kept = pool.count(A), pool.count(other_tag, namespace=2)
    assert kept == ((0, 0) if restarts else (4, 2))
    assert ("has missed too many purges" in caplog.text) == restarts


def test_a_purge_that_an_older_master_has_forgotten_still_holds(pool, disk):
    pool.put(A)
    pool.settle()
    pool.all_segments[0].store.append(
        pb.Orders(purges={"records": [{"number": 9, "namespace_id": b"x" * 16}], "forgotten_to": 8})
    )
    pool.restart()
    assert pool.status()["disk_blocks"] == 4 == pool.status()["copied_bytes"]["save"] // BLOCK_BYTES


def wiped_bytes(segment):
    return sum(np.frombuffer(w.target_ranges, np.uint64)[1::2].sum() for w in segment.wipes)


def test_a_wipe_covers_all_free_space_and_is_recorded_only_once_it_is_done(pool, disk):
    pool.supply(A, tags=["a"])
    pool.supply(B, tags=["b"])
    disk.holds_wipes = True
    reply = pool.purge(tag="a", wipe=True)
    assert ([*reply.unrecorded_nodes], reply.is_under_way) == (["disk"], True)
    assert [*pool.purge(tag="c").unrecorded_nodes] == ["disk"]

    disk.holds_wipes, disk.wipes = False, []
    pool.restart()  # It has not recorded the purge, so it starts again.
    assert wiped_bytes(disk) == (400 - 5) * BLOCK_BYTES
    assert not pool.core.sessions.lacking_purge(reply.number)
    disk.wipes = []
    pool.restart()
    assert not disk.wipes and pool.count(B) == 5


def test_a_wipe_waits_for_a_write_that_may_still_arrive(pool):
    pool.reserve(A, policy=pb.Policy(tags=["a"]))
    number = pool.purge(tag="a", wipe=True).number
    pool.tick(2)
    assert not pool.core.is_purge_recorded(number)
    pool.tick(1.5)
    assert pool.core.is_purge_recorded(number)


@pytest.mark.slow
def test_deletions_by_tag_leave_nothing_behind():
    """benchmarks/deletions.py makes a million, and watches the whole process."""
    pool = LedgerPool(Segment("memory", 200), max_purges=64)

    def delete(numbers):
        for number in numbers:
            pool.supply(SYSTEM + chain(number, 2), tags=[f"chat {number}"])
            assert pool.purge(tag=f"chat {number}").blocks >= 2
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = delete(range(6000)), delete(range(6000, 9000))
    finally:
        tracemalloc.stop()
    assert after < before + 100_000 and not pool.core.table.label_count


def test_a_purge_of_a_request_says_so_if_a_node_has_rejoined_since(pool, disk):
    serve(pool, "first", A)
    for segment in pool.all_segments:
        pool.stop(segment)
    for segment in pool.all_segments:
        pool.start(segment)
    reply = pool.purge(request_id="first")
    assert counts(reply) == (0, 0) and "4 blocks were left" in reply.gaps[0]


def test_a_document_goes_with_the_last_of_32_suppliers(pool):
    for chat in range(32):
        pool.supply(A, tags=[f"chat {chat}"])
    found = [counts(pool.purge(tag=f"chat {chat}")) for chat in range(32)]
    assert found == [(0, 4)] * 31 + [(4, 0)]


@pytest.mark.parametrize("is_reserved_first", [True, False])
def test_a_wipe_covers_a_place_that_was_reserved_and_never_written(is_reserved_first):
    memory = Segment("memory", 64)
    pool = LedgerPool(memory)
    memory.holds_wipes = not is_reserved_first
    held = pool.reserve(B) if is_reserved_first else None
    number = pool.purge(tag="a", wipe=True).number
    held = held or pool.reserve(B)
    memory.holds_wipes = False
    if memory.wipes:
        memory.state.end_copy(memory.wipes[-1].number, True)
    pool.tick(1)
    assert not pool.core.is_purge_recorded(number)
    pool.commit(*held, written=False)
    pool.tick(4)
    assert pool.core.is_purge_recorded(number) and wiped_bytes(memory) >= 64 * BLOCK_BYTES


def test_a_wipe_that_leaves_the_record_is_not_done_before_it_is(pool, disk):
    disk.holds_wipes = True
    number = pool.purge(tag="a", wipe=True).number
    for other in range(10):
        pool.purge(tag=str(other))
    assert [*pool.core.deletions.reply(number).unrecorded_nodes] == ["disk"]
    disk.holds_wipes = False
    disk.state.end_copy(disk.wipes[-1].number, True)
    pool.tick(1)
    assert pool.core.is_purge_recorded(number) and not pool.core.purges.wipe_numbers


def test_long_tags_on_many_blocks_are_throttled_and_cost_no_node():
    memory, keys = Segment("memory", 61_000), chain("many", 60_000)
    pool = LedgerPool(memory)
    table, slot = pool.core.table, memory.session.segment.slot
    first, second = (pb.Policy(tags=[f"{n}{i}" * 64 for i in range(8)]) for n in range(2))
    pool.put(keys, policy=first)
    table.take_log(slot, 1 << 30)
    pool.reserve(keys, policy=second)
    pool.core.sessions.take_orders(memory.session)
    pool.core.tick()
    assert pool.core.segments.has(memory.session.segment)
    assert pool.put(A, policy=first) == [pb.THROTTLED] * 4
    assert pool.put(A) == [pb.STORED] * 4
    table.take_log(slot, 1 << 30)
    assert pool.put(B, policy=first) == [pb.STORED] * 5
