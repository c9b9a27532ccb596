"""AsyncMasterClient gives each call its own replies, and never makes its caller wait."""

import contextlib
import random
from unittest import mock

from support.pool import free_port, wait_until

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.protocol.keys import make_namespace, pack_keys
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._common.rpc.overload import OverloadPause
from kvpool_client._engine import async_master_client
from kvpool_client._engine.async_master_client import AsyncMasterClient
from kvpool_client._proto import kvpool_pb2 as pb


def connect(address):
    return contextlib.closing(AsyncMasterClient(MasterClient(Settings(address, timeout_s=20)), 20))


def lookup(key_count):
    keys = pack_keys([str(number) for number in range(key_count)])
    return pb.Request(
        namespace_id=make_namespace({"name": "empty"}).id, keys=keys, lookup=pb.Empty()
    )


def test_calls_that_share_a_round_trip_each_get_their_own_replies(pool):
    rng = random.Random(0)
    key_counts = [[rng.randrange(50) for _ in range(rng.randrange(4))] for _ in range(200)]
    with connect(pool.address) as master:
        calls = [master.send([lookup(count) for count in counts]) for counts in key_counts]
        assert [[len(reply.outcomes) for reply in call.result(20)] for call in calls] == key_counts


def test_once_the_master_is_known_to_be_down_a_call_fails_at_once():
    with connect(f"127.0.0.1:{free_port()}") as master:
        assert master.send([lookup(1)]).result(20) is None
        wait_until(lambda: not master.is_healthy)
        assert master.send([lookup(1)]).result(0) is None


def test_after_a_shed_batch_new_work_is_held_back_for_a_moment_and_commits_are_not():
    inner = mock.Mock(was_shed=True, exchange=lambda requests, *_: [pb.Reply()] * len(requests))
    with contextlib.closing(AsyncMasterClient(inner, 20)) as master:
        assert master.send([lookup(1)]).result(20)
        inner.was_shed = False
        master._overload_pause.ends_at_s += 100  # However slow this host is.
        assert master.send([lookup(1)]).result(0) is None
        assert master.send([pb.Request(commit=pb.Commit())]).result(20)
        master._overload_pause.ends_at_s -= 100
        wait_until(lambda: master.send([lookup(1)]).result(20))


def test_a_call_that_is_not_urgent_shares_the_next_calls_round_trip(monkeypatch):
    monkeypatch.setattr(async_master_client, "LINGER_S", 100)  # However slow this host is.
    inner = mock.Mock(was_shed=False)
    inner.exchange.side_effect = lambda requests, *_: [pb.Reply()] * len(requests)
    commit, reserve = pb.Request(commit=pb.Commit()), pb.Request(reserve=pb.Reserve())
    with contextlib.closing(AsyncMasterClient(inner, 20)) as master:
        lingering = master.send([commit], is_urgent=False)
        lingering.wait(0.05)
        assert master.send([reserve]).result(20) and lingering.result(0)
        master.send([commit], is_urgent=False)  # Closing sends it.
    assert [call.args[0] for call in inner.exchange.call_args_list] == [[commit, reserve], [commit]]


def test_a_call_that_is_not_urgent_is_sent_even_if_no_other_follows(pool):
    with connect(pool.address) as master:
        assert master.send([lookup(1)], is_urgent=False).result(20)


def test_a_slow_round_trip_causes_a_pause_only_soon_after_a_shed_batch():
    pause = OverloadPause()
    pause.on_reply(0, 0.3, was_shed=False)
    assert pause.ends_at_s < 0
    pause.on_reply(1, 1.2, was_shed=True)
    assert 1.7 <= pause.ends_at_s <= 2.2
    pause.on_reply(3, 3.2, was_shed=False)
    pause.on_reply(4, 4.01, was_shed=False)
    pause.on_reply(70, 70.3, was_shed=False)
    assert 3.3 < pause.ends_at_s < 3.5
