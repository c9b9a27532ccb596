"""The master's core: reserves, commits, leases, placement and eviction, on a moved clock."""

import pytest
from support.core import BLOCK_BYTES, Master, chain, places_of, tickets_of

from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.cluster.segments import TICK_S
from kvpool_server.master.observe.dump_reports import DumpReports


def test_only_the_missing_blocks_of_a_prompt_are_granted_again():
    master, keys = Master(64 * BLOCK_BYTES), chain("a", 10)
    master.put(keys)
    master.remove([keys[2], keys[6]])
    assert master.match(keys) == 2

    request, reply = master.reserve(keys)
    assert [i for i, outcome in enumerate(reply.outcomes) if outcome == pb.GRANTED] == [2, 6]
    master.commit(request, reply)
    assert master.match(keys) == 10


def test_a_prompts_tail_is_evicted_before_its_head():
    master, keys = Master(10 * BLOCK_BYTES), chain("a", 10)
    master.put(keys)
    master.wait(3)
    assert master.put(chain("b", 3)) == [pb.STORED] * 3
    assert master.present(keys) == [True] * 7 + [False] * 3


def test_a_head_stored_in_an_earlier_call_outlives_its_tail():
    master, keys = Master(8 * BLOCK_BYTES), chain("a", 8)
    for first in range(0, 8, 2):
        master.put(keys[first : first + 2], after=keys[first - 1] if first else b"")
    master.wait(3)
    master.put(chain("b", 5))
    assert master.present(keys) == [True] * 3 + [False] * 5


def test_a_prompt_that_was_read_outlives_a_newer_one():
    master, old, new = Master(8 * BLOCK_BYTES), chain("old", 4), chain("new", 4)
    master.put(old)
    master.put(new)
    master.wait(3)
    master.locate(old)
    master.wait(3)
    master.put(chain("next", 4))
    assert (master.match(old), master.match(new)) == (4, 0)


def test_a_pool_that_turns_over_within_a_lease_still_evicts_the_oldest():
    master, prompts = Master(24 * BLOCK_BYTES), [chain(number, 4) for number in range(20)]
    for keys in prompts:
        master.put(keys)
        master.locate(keys)
    assert [master.match(keys) for keys in prompts] == [0] * 14 + [4] * 6


def test_a_prompt_longer_than_the_pool_keeps_its_head():
    master, keys = Master(4 * BLOCK_BYTES), chain("a", 6)
    assert master.put(keys) == [pb.STORED] * 4 + [pb.NO_SPACE] * 2
    assert master.put(keys) == [pb.PRESENT] * 4 + [pb.NO_SPACE] * 2


def test_a_block_that_can_never_fit_evicts_nothing():
    master, keys = Master(4 * BLOCK_BYTES, 4 * BLOCK_BYTES), chain("a", 8)
    master.put(keys)
    master.wait(3)
    assert master.put(chain("huge", 1), 4 * BLOCK_BYTES + 1) == [pb.TOO_LARGE]
    assert master.match(keys) == 8
    assert master.status()["failures"]["too_large"] == 1


@pytest.mark.parametrize("eviction", EVICTIONS)
def test_a_block_that_cannot_fit_beside_its_own_prefix_evicts_nothing(eviction):
    master, others = Master(16 * BLOCK_BYTES, eviction=eviction), chain("other", 6)
    head, middle, tail = chain("a", 3)
    master.put(others)
    master.put([head, middle], [9 * BLOCK_BYTES, BLOCK_BYTES])
    assert master.put([tail], 9 * BLOCK_BYTES, after=middle) == [pb.NO_SPACE]
    assert master.put([head, middle, tail], 9 * BLOCK_BYTES)[2] == pb.NO_SPACE
    assert master.match(others) == 6


@pytest.mark.parametrize("eviction", EVICTIONS)
@pytest.mark.parametrize("other_is", ["too small", "silent"])
def test_nothing_is_evicted_from_a_segment_that_cannot_take_the_block(eviction, other_is):
    master, kept = Master(4 * BLOCK_BYTES, eviction=eviction), chain("kept", 4)
    master.put(kept)
    master.add_node(16 * BLOCK_BYTES)
    master.core.table.set_segment_up(0, other_is != "silent")
    size = BLOCK_BYTES if other_is == "silent" else 10 * BLOCK_BYTES
    for key in chain("new", 40):
        assert master.put([key], size) == [pb.STORED]
    master.core.table.set_segment_up(0, True)
    assert master.match(kept) == 4


def test_a_child_on_a_small_segment_is_evicted_if_only_its_parent_can_make_room():
    master, keys = Master(16 * BLOCK_BYTES, BLOCK_BYTES), chain("a", 2)
    master.put(keys, [16 * BLOCK_BYTES, BLOCK_BYTES])
    assert master.put(chain("b", 1), 16 * BLOCK_BYTES) == [pb.STORED]


def test_space_freed_at_one_size_serves_another():
    master, keys = Master(16 * BLOCK_BYTES), chain("small", 16)
    for key in keys:
        master.put([key])
    master.remove(keys[::2])

    request, reply = master.reserve(chain("large", 1), 8 * BLOCK_BYTES)
    assert master.commit(request, reply) == [pb.STORED]
    assert len(places_of(reply)[0]) == 8
    assert master.status()["evictions"] == 0


def test_of_two_racing_writers_one_gets_the_ticket_and_the_other_waits_for_its_commit():
    master, keys = Master(4 * BLOCK_BYTES), chain("a", 1)
    first, second = master.reserve(keys, writer=1), master.reserve(keys, writer=2)
    assert master.commit(*second) == [pb.BUSY]
    assert master.match(keys) == 0
    assert master.commit(*first) == [pb.STORED]
    assert master.commit(*second) == [pb.PRESENT]


def test_leases_end_without_a_release():
    master = Master(64 * BLOCK_BYTES)
    prompts = [chain(number, 8) for number in range(8)]
    for keys in prompts:
        master.put(keys)
    for keys in prompts * 100:
        master.locate(keys)
    assert master.status()["leased_blocks"] == 64

    master.wait(2.1)
    assert master.status()["leased_blocks"] == 0
    assert master.put(chain("new", 64)) == [pb.STORED] * 64


def test_an_expired_reservation_cannot_be_committed_and_its_place_is_freed():
    master, keys = Master(4 * BLOCK_BYTES), chain("a", 1)
    late = master.reserve(keys, lease_s=1)
    master.wait(1.2)
    request, reply = master.reserve(keys, writer=2)
    assert tickets_of(reply)["offset"] != tickets_of(late[1])["offset"]
    assert master.commit(*late) == [pb.EXPIRED]
    assert master.commit(request, reply) == [pb.STORED]
    assert master.commit(*late) == [pb.EXPIRED]

    master.wait(3.1)
    assert master.status()["used_bytes"] == BLOCK_BYTES


def test_polling_and_reading_cannot_starve_puts():
    master, old = Master(64 * BLOCK_BYTES), chain("old", 64)
    master.put(old)
    for key in chain("new", 32):
        master.present(old)
        master.locate(old)
        assert master.put([key]) == [pb.STORED]
    assert master.status()["evictions"] == 32


def test_a_refusal_is_counted_by_its_reason():
    empty = Master()
    assert empty.put(chain("a", 1)) == [pb.NO_NODE]
    assert empty.status()["failures"]["no_node"] == 1

    master = Master(4 * BLOCK_BYTES)
    master.reserve(chain("unfinished", 4))
    assert master.put(chain("a", 2)) == [pb.NO_SPACE] * 2
    assert master.status()["failures"]["no_space"] == 2


def test_keys_are_compared_whole_and_within_their_namespace():
    master, key = Master(64 * BLOCK_BYTES), chain("a", 1)[0]
    master.put([key])
    neighbours = [key[:i] + bytes([key[i] ^ 1]) + key[i + 1 :] for i in range(32)]
    assert not any(master.present(neighbours))
    assert master.present([key], namespace=1) == [False]


def test_grants_prefer_the_callers_segment():
    master = Master(64 * BLOCK_BYTES, 8 * BLOCK_BYTES)
    small = master.segments[1].description
    _, reply = master.reserve(chain("a", 4), prefer=[small.segment_id])
    assert set(tickets_of(reply)["node"]) == {small.slot}


def test_a_silent_segments_blocks_miss_until_its_next_heartbeat():
    master, keys = Master(4 * BLOCK_BYTES), chain("a", 2)
    master.put(keys)
    for _ in range(int(2 / TICK_S)):
        master.core.tick()
    assert master.match(keys) == 0
    master.core.segments.on_heartbeat(master.segments[0])
    assert master.match(keys) == 2


@pytest.mark.parametrize("limit", [{"max_sequences": 10}, {"max_bytes": 11_000}])
def test_dump_reports_are_bounded_and_the_oldest_are_removed(limit):
    reports = DumpReports(**limit)
    for number in [*range(100), *[99] * 50]:
        reports.add(pb.DumpReport(request_id=str(number), dumped_blocks=bytes(1024)))
    reports.advance(900)  # Those that have left memory are in a file until now.
    assert all(reports.get(str(number)) for number in range(100))
    reports.advance(1000)
    assert [number for number in range(100) if reports.get(str(number))] == [*range(90, 100)]


def test_a_drain_outlasts_its_segments_session():
    master = Master()
    segment = master.add_node(4 * BLOCK_BYTES, name="a")
    master.core.drains.apply(pb.DrainRequest(node="a"))
    session = master.core.sessions.open(pb.LendRequest(node=segment.description))
    master.core.sessions.receive(session, pb.LendRequest(inventory_ends=True))
    assert master.put(chain("a", 1)) == [pb.NO_NODE]


def test_a_restore_evicts_no_block_that_is_being_read():
    master, keys = Master(4 * BLOCK_BYTES), chain("a", 8)
    master.add_node(16 * BLOCK_BYTES, is_disk=True)
    table = master.core.table

    def copy_all():
        while copies := table.plan_copies():
            for number, _, target, *_ in copies:
                table.finish_copy(number, target, True)

    def slots(some):
        return tickets_of(master.locate(some))["node"].tolist()

    for key in keys:
        master.put([key])
        copy_all()
    for _ in range(2):
        assert slots(keys) == [1] * 4 + [0] * 4
        copy_all()
    master.wait(3)
    master.locate(keys[:4])
    copy_all()
    assert slots(keys[:4]) == [0] * 4


def test_a_new_master_lets_every_node_return_before_it_takes_puts():
    old = Master(4 * BLOCK_BYTES)
    assert not old.core.delays_reserves
    old.put(chain("a", 4))
    new = Master()
    new.add_node(4 * BLOCK_BYTES, inventory=old.core.table.take_log(0, 4))
    assert new.core.delays_reserves
    new.wait(0.5)
    assert not new.core.delays_reserves
