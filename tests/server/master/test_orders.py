"""When a segment is sent its log, and when it is sent empty orders."""

import pytest
from support.core import BLOCK_BYTES, Master, chain

from kvpool_client._common.protocol.constants import HEARTBEAT_S, RECORD
from kvpool_client._proto import kvpool_pb2 as pb


def joined(segment_count, blocks=100):
    """A master whose segments have had their first orders, and the first segment's session."""
    master = Master(*[blocks * BLOCK_BYTES] * segment_count)
    master.tick(2)
    sessions = master.core.sessions
    for session in sessions.active():
        sessions.take_orders(session)
    sessions.take_changed()
    return master, sessions, sessions.active()[0]


def logged_blocks(orders):
    return len(orders.records) // RECORD.itemsize


def test_in_a_small_pool_a_commit_is_logged_at_once():
    master, sessions, session = joined(32)
    master.put(chain("a", 3), prefer=[1])
    assert sessions.take_changed() == {session} and sessions.has_orders(session)
    assert logged_blocks(sessions.take_orders(session)) == 3


def test_in_a_large_pool_a_short_log_goes_with_the_answer_to_every_second_heartbeat():
    master, sessions, session = joined(33)
    master.put(chain("a", 3), prefer=[1])
    assert not sessions.take_changed()
    sent = []
    for _ in range(4):
        master.tick(HEARTBEAT_S)
        sessions.receive(session, pb.LendRequest())
        has_orders = sessions.has_orders(session)
        sent.append(logged_blocks(sessions.take_orders(session)) if has_orders else None)
    assert sent == [None, 3, None, 0]


def test_in_a_large_pool_a_long_log_is_sent_at_once():
    master, sessions, session = joined(33, blocks=10_000)
    master.put(chain("a", 4096), prefer=[1])
    assert sessions.take_changed() == {session} and sessions.has_orders(session)


@pytest.mark.parametrize(("prompts", "first_part"), [(3, 4096), (80, 5120)])
def test_a_backlog_goes_out_in_short_parts(prompts, first_part):
    master, sessions, session = joined(1, blocks=prompts * 4096)
    for prompt in range(prompts):
        master.put(chain(str(prompt), 4096))
    counts = []
    while sessions.has_orders(session):
        counts.append(logged_blocks(sessions.take_orders(session)))
    assert counts[0] == max(counts) == first_part and sum(counts) == prompts * 4096


def test_a_purge_follows_the_whole_backlog_and_is_not_held_up_by_later_writes():
    master, sessions, session = joined(1, blocks=100_000)
    for prompt in range(8):
        master.put(keys := chain(prompt, 5000))
    master.core.purge(pb.PurgeRequest(namespace_id=bytes(16), keys=keys[-1]), 1)
    first = sessions.take_orders(session)
    master.put(chain("later", 5000))
    second = sessions.take_orders(session)
    assert not first.purges.records and second.purges.records
    assert logged_blocks(first) + logged_blocks(second) == 9 * 5000 + 1


def test_in_a_large_pool_a_flush_sends_a_short_log_at_once():
    master, sessions, session = joined(33)
    master.put(chain("a", 3), prefer=[1])
    sessions.flush_logs()
    assert sessions.take_changed() == {session} and sessions.has_orders(session)
    assert logged_blocks(sessions.take_orders(session)) == 3


def test_in_a_large_pool_a_purge_takes_the_log_before_it_along_at_once():
    master, sessions, session = joined(33)
    keys = chain("a", 3)
    master.put(keys, prefer=[1])
    master.core.purge(pb.PurgeRequest(namespace_id=bytes(16), keys=keys[2]), 1)
    assert sessions.take_changed() is None and sessions.has_orders(session)
    orders = sessions.take_orders(session)
    assert logged_blocks(orders) == 4 and orders.purges.records  # Three commits and a free.
