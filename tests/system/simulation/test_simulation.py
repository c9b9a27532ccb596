"""Runs the simulation over many seeds, and shows that it catches planted bugs."""

from collections import Counter

import pytest

from kvpool_client._agent import replies
from kvpool_client._common.protocol.constants import RECORD
from kvpool_client._common.protocol.messages import marking
from kvpool_client._transfer.handle import Result
from kvpool_server.master._table import BlockPolicy
from kvpool_server.master.admin.purges import Purges
from kvpool_server.master.admin.quotas import Quotas
from kvpool_server.master.control import policies
from kvpool_server.node.storage.ledger import Ledger
from system.simulation.cluster import run


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("ERROR", "kvpool_server")


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(n, n + 100), marks=pytest.mark.slow) for n in (0, 100, 200)],
    ids=str,
)
def test_gets_return_the_stored_bytes_or_miss_under_random_faults(seeds):
    counts = Counter()
    for seed in seeds:
        print("seed", seed)
        counts += run(seed)
    faults = {"lost", "late", "repeated", "late write", "two leaders", "refused", "checksum"}
    faults |= {"one-way", "slow", "shed"}
    work = {"hits", "disk reads", "evicted", "recovered", "save", "restore", "spread", "drain"}
    work |= {"backup", "renewals", "expired", "wipes", "at the quota", "durable purges"}
    assert faults | work <= counts.keys()


def test_a_seed_gives_the_same_run_again():
    assert run(7) == run(7)


# Each of these plants one bug. It may return options for the masters' cores.


def trust_every_inventory(patch):
    patch.setattr(
        Purges, "mask", lambda self, inventory, recorded: bytes(len(inventory) // RECORD.itemsize)
    )


def skip_the_grace(patch):
    return {"grace_s": -1.0}


def ignore_the_checksum(patch):
    patch.setattr(replies, "_MOVED", marking(Result.MOVED, Result.CORRUPT))


def ignore_the_lifetimes(patch):
    patch.setattr(policies, "BlockPolicy", lambda tags, _, flag: BlockPolicy(tags, 0, flag))


def ignore_the_missed_tags(patch):
    patch.setattr(Purges, "missed_tags", lambda self, recorded: (b"", False))


def lose_the_tenants_numbers(patch):
    patch.setattr(Quotas, "number_of", lambda self, tenant: 0)


def lose_the_last_record(patch):
    record = Ledger.record

    def all_but_the_last(self, orders):
        record(self, type(orders)(records=orders.records[: -RECORD.itemsize], purges=orders.purges))

    patch.setattr(Ledger, "record", all_but_the_last)


# Few seeds show these bugs. To save minutes, the search starts at a seed that is known to.
FIRST_SEED = {skip_the_grace: 127, ignore_the_missed_tags: 535}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (trust_every_inventory, "a purged block came back"),
        (skip_the_grace, "a purged block came back"),
        (ignore_the_lifetimes, "an expired block hit"),
        (ignore_the_missed_tags, "a purged block came back"),
        (lose_the_tenants_numbers, "over its quota"),
        (ignore_the_checksum, "a get returned wrong bytes"),
        (
            lose_the_last_record,
            "a restart after the faults|a ledger keeps|a purged block came back",
        ),
    ],
)
def test_the_simulation_catches_a_planted_bug(monkeypatch, plant, finding):
    core_options = plant(monkeypatch) or {}
    with pytest.raises(AssertionError, match=finding):
        for seed in range(FIRST_SEED.get(plant, 0), 1000):
            run(seed, **core_options)
