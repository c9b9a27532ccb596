"""Tests that one call's work is bounded, however many blocks the pool holds."""

import random

import pytest
from support.core import Master, chain

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import CopyPurpose

pytestmark = pytest.mark.slow

BLOCKS = 100_000  # In each segment.
PROMPT_BLOCKS = 10
BLOCK_BYTES = 64


@pytest.fixture
def master():
    """Two full segments. Every block of the first is colder than any of the second."""
    master, rng = Master(), random.Random(0)
    for _ in range(2):
        master.add_node(BLOCKS * BLOCK_BYTES)
        for _ in range(BLOCKS // PROMPT_BLOCKS):
            master.put([rng.randbytes(32) for _ in range(PROMPT_BLOCKS)], BLOCK_BYTES)
    master.wait(3)
    return master


def test_a_put_evicts_nothing_from_a_silent_segment_however_cold_that_is(master):
    table = master.core.table
    table.set_segment_up(0, False)
    assert master.put(chain("first", 1), BLOCK_BYTES) == [pb.STORED]
    assert table.usage(0)[0] == BLOCKS


def test_a_put_does_not_evict_a_whole_silent_segment_to_reach_a_parent(master):
    """The only open segment holds one block, whose child is the silent segment's newest."""
    table, (parent, child) = master.core.table, chain("split", 2)
    table.remove_segment(1)
    small = master.add_node(4096)
    master.put([parent], 4096)
    master.put([child], BLOCK_BYTES, after=parent)
    assert table.usage(small.slot)[0] == 1
    finish_work(table)
    table.set_segment_up(0, False)
    assert master.put(chain("first", 1), BLOCK_BYTES) == [pb.NO_SPACE]
    assert table.usage(0)[0] > BLOCKS / 2
    assert [pb.STORED] in (master.put(chain(number, 1), BLOCK_BYTES) for number in range(30))


def test_a_drain_does_not_evict_its_whole_segment_at_once(master):
    table = master.core.table
    table.empty_segment(0, CopyPurpose.drain)
    table.plan_copies()
    assert table.usage(0)[0] > BLOCKS / 2
    finish_work(table)
    assert table.usage(0)[0] == 0


def test_a_drain_goes_on_past_the_cold_blocks_of_a_silent_segment(master):
    table = master.core.table
    master.add_node(4096)
    keys = chain("drained", PROMPT_BLOCKS)
    master.put(keys, BLOCK_BYTES)
    master.wait(3)
    table.set_segment_up(0, False)
    table.empty_segment(2, CopyPurpose.drain)
    finish_work(table)
    assert table.usage(2)[0] == 0
    assert master.match(keys) == PROMPT_BLOCKS


def finish_work(table):
    while table.has_work:
        table.sweep()
        for number, _, target, *_ in table.plan_copies():
            table.finish_copy(number, target, True)
