"""Quotas, the figures by tenant, the listing, and dump reports that last."""

import pytest
from support.core import BLOCK_BYTES, chain
from support.ledger_pool import LedgerPool, Segment

from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.observe.dump_reports import KEPT_S, DumpReports
from kvpool_server.master.observe.tenants import MAX_TENANTS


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
    pool.tick(1)
    fill(pool, 2, 10)
    for number in range(1100):
        pool.core.namespaces.describe(
            pb.Namespace(id=number.to_bytes(16, "big"), fields={"name": "x"})
        )
    assert bytes([2]) * 16 in pool.core.namespaces.fields
    pool.set_quota("t", 15)
    for _ in range(2):
        fill(pool, 1, 50)
        fill(pool, 2, 50)
        rows = {row["id"]: row["blocks"] for row in pool.status()["namespaces"]}
        assert (rows["01" * 16], rows["02" * 16]) == (10, 15)
        pool.restart()


def test_the_figures_by_tenant_have_a_bounded_number_of_rows():
    pool = LedgerPool(Segment("a", 400))
    for number in range(MAX_TENANTS + 20):
        id_ = number.to_bytes(16, "big")
        pool.core.namespaces.describe(pb.Namespace(id=id_, fields={"tenant_id": str(number)}))
        pool.send(pb.Request(namespace_id=id_, keys=bytes(64), lookup=pb.Empty()))
    assert len(pool.status()["tenants"]) == MAX_TENANTS + 1
    assert (row_of(pool, "0")["lookups"], row_of(pool, "(others)")["lookups"]) == (2, 40)


def test_a_listing_has_the_tags_and_the_largest_and_hottest_prefixes():
    pool = LedgerPool(Segment("a", 100), Segment("d", 500, is_disk=True))
    system, long = chain("system", 3), chain("long", 30)
    pool.describe(0, "t")
    pool.supply(long, tags=["long"], ttl_s=100)
    pool.tick(20)
    pool.supply(system, retain_s=50, salt="secret")
    for number in range(10):
        pool.put(system + chain(number, 2))
        pool.locate(system + chain(number, 2))
    pool.tick(0.25)
    listing = pool.listing(rows=2)
    assert [(row["tenant"], row["blocks"]) for row in listing["tenants"]] == [("t", 53)]
    tags = [(row["tag"], row["disk_blocks"], row["retained_blocks"]) for row in listing["tags"]]
    assert tags == [("long", 30, 0), (None, 3, 3)] and "secret" not in str(listing)
    largest, hottest = listing["largest_prefixes"][0], listing["hottest_prefixes"][0]
    assert (largest["bytes"], largest["tier"], largest["tags"]) == (
        30 * BLOCK_BYTES,
        "memory and disk",
        ["long"],
    )
    assert 19 <= largest["age_s"] <= 20 and 79 < largest["expires_in_s"] < 80
    assert (hottest["last_key"], hottest["blocks"], hottest["reads"]) == (system[-1].hex(), 3, 10)
    assert 49 < hottest["retained_for_s"] < 51 and hottest["expires_in_s"] is None


def test_reports_that_leave_memory_can_be_had_for_a_quarter_of_an_hour():
    reports = DumpReports(max_bytes=100_000)

    def report_of(number, sequence_id="0"):
        hashes = number.to_bytes(32, "big") * 100
        return pb.DumpReport(request_id=str(number), sequence_id=sequence_id, dumped_blocks=hashes)

    for second in range(1200):
        reports.advance(second)
        reports.add(report_of(second))
        if second == 500:
            reports.add(report_of(400, "late"))
    assert all(reports.get(str(n))[0] == report_of(n) for n in range(1200 - KEPT_S, 1200))
    assert reports.get("400") == [report_of(400), report_of(400, "late")]
    assert not reports.get("100")
