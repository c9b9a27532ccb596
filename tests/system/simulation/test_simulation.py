from collections import Counter

import pytest

from kvpool_client._agent import agent as _agent
from kvpool_client._common.protocol.messages import marking
from kvpool_client._transfer.handle import Result
from kvpool_server.master.admin.purges import Purges
from kvpool_server.master.cluster import sessions as lenders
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
def test_the_promises_hold_through_a_storm(seeds):
    counts = Counter()
    for seed in seeds:
        print("seed", seed)
        counts += run(seed)
    faults = {"lost", "late", "repeated", "late write", "two leaders", "refused", "checksum"}
    work = {"hits", "disk reads", "evicted", "recovered", "save", "restore", "spread", "drain"}
    assert faults | work <= counts.keys()


def test_a_seed_gives_the_same_run_again():
    assert run(7) == run(7)


def trust_every_inventory(patch):
    patch.setattr(Purges, "mask", lambda self, inventory, recorded: bytes(len(inventory) // 112))


def skip_the_grace(patch):
    patch.setattr(lenders, "GRACE_S", -1.0)


def ignore_the_checksum(patch):
    patch.setattr(_agent, "_MOVED", marking(Result.MOVED, Result.CORRUPT))


def lose_the_last_record(patch):
    record = Ledger.record

    def all_but_the_last(self, orders):
        record(self, type(orders)(records=orders.records[:-112], purges=orders.purges))

    patch.setattr(Ledger, "record", all_but_the_last)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (trust_every_inventory, "a purged block came back"),
        (skip_the_grace, "a purged block came back"),
        (ignore_the_checksum, "a get returned wrong bytes"),
        (lose_the_last_record, "a restart in the calm|a ledger keeps|a purged block came back"),
    ],
)
def test_it_catches_a_planted_bug(monkeypatch, plant, finding):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(100):
            run(seed)
