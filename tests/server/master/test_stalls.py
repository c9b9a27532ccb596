"""One call's work is bounded, whatever the pool holds."""

import random

import pytest
from support.core import Master, chain

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master._table import Purpose

pytestmark = pytest.mark.slow

BLOCKS, CHAIN, SIZE = 100_000, 10, 64


@pytest.fixture
def master():
    """Two full nodes. Every block of the first is colder than any of the second."""
    master, rng = Master(), random.Random(0)
    for _ in range(2):
        master.add_node(BLOCKS * SIZE)
        for _ in range(BLOCKS // CHAIN):
            master.put([rng.randbytes(32) for _ in range(CHAIN)], SIZE)
    master.wait(3)
    return master


def test_a_put_does_not_evict_a_whole_silent_node_at_once(master):
    table = master.core.table
    table.set_node_up(0, False)
    assert master.put(chain("first", 1), SIZE) == [pb.NO_SPACE]
    assert table.usage(0)[0] > BLOCKS / 2
    assert [pb.STORED] in (master.put(chain(number, 1), SIZE) for number in range(3))


def test_a_drain_does_not_evict_its_whole_node_at_once(master):
    table = master.core.table
    table.empty_node(0, Purpose.drain)
    table.plan_copies()
    assert table.usage(0)[0] > BLOCKS / 2
    finish_work(table)
    assert table.usage(0)[0] == 0


def test_a_drain_goes_on_past_the_cold_blocks_of_a_silent_node(master):
    table = master.core.table
    master.add_node(4096)
    master.put(keys := chain("drained", CHAIN), SIZE)
    master.wait(3)
    table.set_node_up(0, False)
    table.empty_node(2, Purpose.drain)
    finish_work(table)
    assert table.usage(2)[0] == 0
    assert master.match(keys) == CHAIN


def finish_work(table):
    while table.has_work:
        table.sweep()
        for number, _, target, *_ in table.plan_copies():
            table.finish_copy(number, target, True)
