"""Reservation, the one implementation of reserve-write-commit, against a real master."""

import contextlib
import random

import pytest

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.protocol.keys import make_namespace, pack_keys
from kvpool_client._common.protocol.reservation import Reservation
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb


@pytest.mark.parametrize("seed", range(5))
def test_a_second_writer_stays_open_until_the_first_commits_and_then_learns_its_result(
    pool, namespace, seed
):
    rng, count = random.Random(seed), 40
    keys = pack_keys([str(number) for number in range(count)])
    sizes = (64).to_bytes(4, "little") * count
    written = bytes(rng.random() < 0.7 for _ in range(count))
    first, second = (
        Reservation(make_namespace({"name": namespace}).id, keys, sizes, 60) for _ in "12"
    )
    with contextlib.closing(MasterClient(Settings(pool.address, timeout_s=20))) as master:

        def commit(reservation, rows):
            reservation.on_commit_reply(master.exchange([reservation.commit_request(rows)])[0])

        for reservation in (first, second):
            reservation.on_reserve_reply(master.exchange([reservation.request])[0])
        assert (set(first.outcomes), set(second.outcomes)) == ({pb.GRANTED}, {pb.BUSY})
        commit(second, None)
        assert second.open_rows == b"\1" * count

        commit(first, written)
        commit(second, None)
    assert not (first.is_open or second.is_open)
    assert bytes(outcome == pb.STORED for outcome in first.outcomes) == written
    assert bytes(outcome == pb.PRESENT for outcome in second.outcomes) == written
