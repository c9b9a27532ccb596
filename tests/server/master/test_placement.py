"""Where a full pool puts a prompt's blocks, their backups and their copies on disk."""

import itertools
import random

import numpy as np
import pytest
from support.core import BLOCK_BYTES, Master, chain, tickets_of

from kvpool_client._common.config.settings import EVICTIONS
from kvpool_client._proto import kvpool_pb2 as pb

by_policy = pytest.mark.parametrize("eviction", EVICTIONS)


def hosts(*blocks, eviction="lru"):
    """A master with a node of each size, each on a host of its own. Segment n has the id n + 1."""
    master = Master(eviction=eviction)
    for number, count in enumerate(blocks):
        master.add_node(count * BLOCK_BYTES, host=f"host-{number}", name=f"node-{number}")
    return master


def slots_granted(master, keys, *arguments, **options):
    """Put the keys, and return the slot of each that was written."""
    request, reply = master.reserve(keys, *arguments, **options)
    assert set(master.commit(request, reply)) <= {pb.STORED, pb.PRESENT}
    tickets = tickets_of(reply)
    return tickets["node"][tickets["write_id"] != 0].tolist()


def chat(master, turns, writers, sizes=(BLOCK_BYTES,), prefer=lambda host: [host + 1]):
    """Serve conversations that stay on their hosts. Returns their keys, and the later puts."""
    rng, prompts, puts = random.Random(1), [], []
    live = []
    for turn in range(turns):
        while len(live) < 16:
            prompts.append([])
            live.append((prompts[-1], rng.choice(writers), rng.choice(sizes)))
        keys, host, size = conversation = rng.choice(live)
        keys += [rng.randbytes(32) for _ in range(rng.randint(4, 16))]
        master.wait(0.01)
        master.locate(keys, prefer=prefer(host))
        slots = slots_granted(master, keys, size, prefer=prefer(host))
        puts += [(host, slot) for slot in slots if turn > turns / 2]
        if rng.random() < 0.3:
            live.remove(conversation)
    return prompts, puts


def share_local(puts):
    return np.mean([host == slot for host, slot in puts])


@by_policy
@pytest.mark.parametrize("sizes", [(BLOCK_BYTES,), (1000, BLOCK_BYTES, 7000)], ids=["one", "mixed"])
def test_a_full_pool_keeps_prompts_on_their_writers_hosts(eviction, sizes):
    master = hosts(*[1000] * 4, eviction=eviction)
    prompts, puts = chat(master, 2400, range(4), sizes)
    assert master.status()["evictions"] > 4 * 4000
    assert share_local(puts) >= 0.85

    usable_blocks = sum(map(master.match, prompts))
    master.core.segments.remove(master.core.segments.by_slot[0])
    assert sum(map(master.match, prompts)) >= 0.65 * usable_blocks  # 0.75 is the most on average.


@by_policy
def test_a_lone_writer_uses_every_node_of_unequal_sizes(eviction):
    one, several = hosts(700, eviction=eviction), hosts(100, 200, 400, eviction=eviction)
    for master in (one, several):
        chat(master, 1500, [0])
    assert several.status()["used_bytes"] >= 0.97 * 700 * BLOCK_BYTES
    assert several.status()["hits"] >= 0.96 * one.status()["hits"]


def test_a_writer_prefers_its_numa_node_then_its_host():
    master = hosts(*[1000] * 4)
    _, puts = chat(master, 2400, range(4), prefer=lambda n: [n + 1, n + 1, (n ^ 1) + 1])
    assert share_local(puts) >= 0.85
    assert np.mean([numa // 2 == slot // 2 for numa, slot in puts]) >= 0.95


def test_nothing_is_evicted_while_another_node_has_room():
    master = hosts(64, 64)
    for key in chain("a", 128):
        master.put([key], prefer=[1])
    assert master.status()["evictions"] == 0


def test_a_remote_writers_chunks_follow_their_parent_but_not_a_shared_head():
    master, keys = hosts(500, 500), chain("a", 40)
    parents = [b"", *keys]
    slots = {slots_granted(master, keys[i : i + 4], after=parents[i])[0] for i in range(0, 40, 4)}
    assert len(slots) == 1
    branches = {slots_granted(master, chain(n, 4), after=keys[0])[0] for n in range(10)}
    assert branches == {0, 1}


def test_a_namespace_at_its_cap_evicts_from_no_other():
    master, others = hosts(64, 64), chain("other", 112)
    master.core.table.set_namespace(bytes([1]) * 16, 16 * BLOCK_BYTES, 0)
    master.put(chain("capped", 16), namespace=1, prefer=[2])
    master.put(others, prefer=[1])
    for number in range(20):
        master.put(chain(number, 4), namespace=1, prefer=[1])
    assert master.match(others) == 112


@by_policy
def test_a_shared_head_survives_its_host_in_a_full_pool(eviction):
    master, head = hosts(300, 300, 300, eviction=eviction), chain("head", 10)
    master.add_node(300 * BLOCK_BYTES, host="host-0", name="a second node on the first host")
    master.put(head, prefer=[1])
    for number in range(300):
        master.wait(3)
        master.put(head + chain(number, 10), prefer=[1 + number % 4])
        master.copy_all()
    assert master.status()["copied_bytes"]["backup"] == 10 * BLOCK_BYTES
    for slot in (0, 3):
        master.core.segments.remove(master.core.segments.by_slot[slot])
    master.copy_all()
    assert master.match(head) == 10

    master.put(head + chain("after the loss", 1))
    master.copy_all()
    assert master.status()["copied_bytes"]["backup"] == 20 * BLOCK_BYTES
    master.core.table.audit()


def spilled_prompt(eviction):
    """A prompt that host 0 wrote to host 1, since its own node was closed at the time."""
    master, keys = hosts(100, 100, 100, eviction=eviction), chain("a", 10)
    for slot in (0, 2):
        master.core.table.set_segment_open(slot, False)
    assert slots_granted(master, keys, prefer=[1]) == [1] * 10
    for slot in (0, 2):
        master.core.table.set_segment_open(slot, True)
    return master, keys


def read_slowly(master, keys, host):
    """Returns the slots that were read. No lease of an earlier read is left."""
    master.wait(10)
    slots = {*tickets_of(master.locate(keys, prefer=[host + 1]))["node"].tolist()}
    master.copy_all()
    return slots


@by_policy
def test_a_prompt_moves_to_the_only_host_that_uses_it(eviction):
    master, keys = spilled_prompt(eviction)
    assert [read_slowly(master, keys, 0) for _ in range(3)] == [{1}, {1}, {0}]
    assert master.status()["copied_bytes"]["spread"] == 10 * BLOCK_BYTES
    master.core.table.audit()

    for number in range(10):  # The old places are the first that their node gives up.
        master.wait(3)
        assert slots_granted(master, chain(number, 10), prefer=[2]) == [1] * 10
    assert master.status()["evictions"] == 0
    assert read_slowly(master, keys, 0) == {0}
    master.core.table.audit()


@by_policy
def test_a_moved_prompt_keeps_its_old_place_for_a_reader_that_is_still_at_work(eviction):
    master, keys = spilled_prompt(eviction)
    assert slots_granted(master, chain("old", 90), prefer=[2]) == [1] * 90
    read_slowly(master, keys, 0)
    read_slowly(master, keys, 0)
    master.core.table.set_segment_open(0, False)
    master.core.table.set_segment_open(2, False)
    master.put(chain("new", 10), prefer=[2])
    assert master.match(chain("old", 90)) == 80
    assert read_slowly(master, keys, 1) == {1}


@by_policy
def test_a_prompt_does_not_move_to_a_node_that_began_to_drain_during_the_copy(eviction):
    master, keys = spilled_prompt(eviction)
    table = master.core.table
    master.locate(keys, prefer=[1])
    master.locate(keys, prefer=[1])
    copies = table.plan_copies()
    assert copies and master.core.drains.apply(pb.DrainRequest(node="node-0")).settled
    for number, _, target, *_ in copies:
        table.finish_copy(number, target, True)

    table.set_segment_open(2, False)
    master.put(chain("older", 80), prefer=[2])
    read_slowly(master, keys, 0)
    master.wait(3)
    master.put(chain("newer", 20), prefer=[2])  # It evicts spares first.
    master.core.segments.remove(master.core.segments.by_slot[0])
    master.copy_all()
    assert master.match(keys) == 10


@by_policy
def test_a_shared_head_does_not_move_to_the_host_that_has_its_backup(eviction):
    master, head = Master(eviction=eviction), chain("head", 10)
    for name, host in (("far", "other"), ("near-0", "user"), ("near-1", "user")):
        master.add_node(1000 * BLOCK_BYTES, host=host, name=name)
    table, near = master.core.table, [2, 2, 3]
    for slot in (1, 2):
        table.set_segment_open(slot, False)
    master.put(head, prefer=near)
    for slot in (1, 2):
        table.set_segment_open(slot, True)
    for branch in range(3):
        master.put(head + chain(branch, 1), prefer=near)
    master.locate(head, prefer=near)
    master.locate(head, prefer=near)  # This starts the move, and the next branch the backup.
    master.put(head + chain(3, 1), prefer=near)
    copies = table.plan_copies()
    assert [target for _, _, target, *_ in copies] == [1, 2]
    for number, _, target, *_ in reversed(copies):
        table.finish_copy(number, target, True)
    table.audit()

    for number in range(400):
        master.wait(3)
        master.put(chain(f"other {number}", 10), prefer=[1])
        master.put(head + chain(f"branch {number}", 10), prefer=near)
        master.copy_all()
    for slot in (1, 2):
        master.core.segments.remove(master.core.segments.by_slot[slot])
    master.copy_all()
    assert master.match(head) == 10


def test_a_prompt_that_two_hosts_use_stays_where_it_is():
    master, keys = spilled_prompt("lru")
    assert [read_slowly(master, keys, host) for host in (2, 0, 0, 0, 2, 2, 2)] == [{1}] * 7
    assert master.status()["copied_bytes"]["spread"] == 0


def test_backups_take_a_small_share_and_go_with_their_blocks():
    master = hosts(320, 320)
    for head in (chain(f"head {number}", 8) for number in range(5)):
        for branch in range(20):
            master.put(head + chain((head[0], branch), 1))
            master.copy_all()
    assert master.status()["copied_bytes"]["backup"] == 640 // 16 * BLOCK_BYTES
    master.wait(3)
    assert master.put(chain("all", 640)) == [pb.STORED] * 640


def test_a_block_goes_to_a_disk_of_its_own_node_and_stays_with_its_parent():
    master = hosts(100, 100)
    for number in (0, 1, 1):
        node = {"name": f"node-{number}", "host": f"host-{number}"}
        master.add_node(100 * BLOCK_BYTES, is_disk=True, **node)
    master.tick(2)
    for number in range(4):
        master.put(chain(number, 10), prefer=[2])
        master.copy_all()
    assert [disk["blocks"] for disk in master.status()["disks"]] == [0, 20, 20]


@pytest.mark.parametrize("seed", range(3))
def test_a_disk_that_falls_behind_saves_no_block_without_its_prefix(seed):
    master, rng = hosts(400), random.Random(seed)
    master.add_node(20_000 * BLOCK_BYTES, is_disk=True, name="node-0")
    table, running = master.core.table, []
    prompts = [chain(number, 100) for number in range(60)]
    for keys, first in itertools.product(prompts, range(0, 100, 10)):
        master.put(keys[first : first + 10], after=keys[first - 1] if first else b"")
        running += table.plan_copies()
        if running and rng.random() < 0.03:
            number, _, target, *_ = running.pop(0)
            table.finish_copy(number, target, True)
    assert master.status()["failures"]["disk_behind"] > 1000
    evicted = prompts[:-4]
    on_disk = sum(sum(master.present(keys)) for keys in evicted)
    assert on_disk > 200 and sum(map(master.match, evicted)) >= 0.95 * on_disk


@pytest.mark.slow
def test_blocks_of_mixed_sizes_stay_in_few_extents():
    master, rng, extents = Master(1 << 30), random.Random(1), []
    sizes = (70_000, 300_000, 1_100_000, 5 << 20)
    while master.core.table.totals.stored_bytes < 60 << 30:
        size = rng.choice(sizes)
        request, reply = master.reserve([rng.randbytes(32) for _ in range(4)], size)
        master.commit(request, reply)
        if size == sizes[-1]:
            extents += tickets_of(reply)["extents"].tolist()
    assert np.mean(extents[-1000:]) < 4
    assert master.status()["used_bytes"] > 0.97 * (1 << 30)
