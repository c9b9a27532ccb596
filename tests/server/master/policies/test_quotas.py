"""Quotas, the figures by tenant, the listing, and dump reports that last."""

import pytest
from support.core import BLOCK_BYTES, chain
from support.ledger_pool import LedgerPool, Segment

from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._proto import kvpool_pb2 as pb


def fill(pool, namespace, blocks):
    for number in range(blocks // 5):
        assert set(pool.put(chain((pool.now, number), 5), namespace=namespace)) == {pb.STORED}
        pool.tick(0.25)


def row_of(pool, tenant):
    return next(row for row in pool.status()["tenants"] if row["tenant"] == tenant)


@pytest.mark.parametrize("eviction", EVICTIONS)
def test_a_quota_covers_all_of_a_tenants_namespaces_and_costs_no_other_tenant_a_block(eviction):
    pool = LedgerPool(
        Segment("a", 50), Segment("b", 50), Segment("d", 500, is_disk=True), eviction=eviction
    )
    for namespace, tenant in enumerate(["within", "over", "over"]):
        pool.describe(namespace, tenant)
    pool.set_quota("over", 20, disk_bytes=30 * BLOCK_BYTES)
    fill(pool, 0, 80)
    for namespace in (1, 2, 1):
        fill(pool, namespace, 100)
    over, within = row_of(pool, "over"), row_of(pool, "within")
    assert (over["blocks"], over["disk_blocks"], over["evictions"]) == (20, 30, 280)
    assert (within["blocks"], within["evictions"]) == (80, 0)
    assert pool.put(chain("long", 21), namespace=2)[-1] == pb.OVER_CAP


def test_a_quota_is_changed_while_the_pool_runs_and_outlasts_every_restart():
    old, new = Segment("old", 100), Segment("new", 100)
    pool = LedgerPool(old, new)
    pool.describe(1, "t")
    pool.set_quota("t", 50)
    pool.restart(without=[old])
    pool.describe(1, "t")
    fill(pool, 1, 100)
    pool.set_quota("t", 10)
    assert row_of(pool, "t")["blocks"] == 10
    pool.restart()  # The first to join has the older quota.
    fill(pool, 1, 100)
    assert row_of(pool, "t")["blocks"] == 10

    pool.restart(without=[old])
    pool.set_quota("t", 0)
    pool.restart()
    assert pool.status()["quotas"] == []


def test_neither_a_quota_nor_a_cap_is_forgotten_among_many_namespaces():
    pool = LedgerPool(Segment("a", 200), by_field=(("tenant_id", "capped", 10 * BLOCK_BYTES),))
    pool.describe(1, "capped")
    pool.describe(2, "t")
    pool.settle()
    for number in range(1100):
        pool.core.namespaces.describe(
            pb.Namespace(id=number.to_bytes(16, "big"), fields={"name": "x"})
        )
    pool.set_quota("t", 15)
    for _ in range(2):
        fill(pool, 1, 50)
        fill(pool, 2, 50)
        rows = {row["id"]: row["blocks"] for row in pool.status()["namespaces"]}
        assert (rows["01" * 16], rows["02" * 16]) == (10, 15)
