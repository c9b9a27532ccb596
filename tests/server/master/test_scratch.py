"""The bytes that the master lends to `kvpool doctor`, in a core on a moved clock."""

from support.core import BLOCK_BYTES, Master, chain, tickets_of

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.cluster.scratch import MAX_LOANS


def ask(master, segment_id=1, **fields):
    reply = master.ask([], scratch=pb.Scratch(segment_id=segment_id, **fields))[1]
    master.core.table.audit()
    return reply


def test_lent_bytes_hold_no_block_and_come_back_when_returned_or_by_themselves():
    master = Master(4 * BLOCK_BYTES)
    before = master.status()
    first, second = (tickets_of(ask(master))[0] for _ in range(2))
    [block] = tickets_of(master.reserve(chain("a", 1), lease_s=600)[1])
    assert first["offset"] < second["offset"] < block["offset"]
    for _ in range(2):
        ask(master, returned_write_id=int(first["write_id"]))
        assert master.status()["used_bytes"] == BLOCK_BYTES + 1088
    master.wait(3)
    ask(master, returned_write_id=int(second["write_id"]))
    assert master.status()["used_bytes"] == BLOCK_BYTES
    assert master.status()["failures"] == before["failures"]


def test_a_small_gap_is_enough_and_only_a_segment_with_none_evicts():
    master = Master(2 * BLOCK_BYTES + 64)
    master.put(keys := chain("a", 2))
    assert tickets_of(ask(master, may_evict=True))["size"] == [64]
    assert ask(master).outcomes[0] == pb.NO_SPACE
    assert master.present(keys) == [True, True]
    assert ask(master, may_evict=True).outcomes[0] == pb.GRANTED
    assert master.present(keys) == [True, False] and master.status()["evictions"] == 1


def test_only_open_memory_is_lent_and_only_so_much():
    master = Master(1 << 20, 1 << 20)
    master.add_node(1 << 20, is_disk=True)
    master.segments[1].is_draining = True
    assert [ask(master, id_).outcomes[0] for id_ in (2, 3, 4)] == [pb.NO_NODE] * 3
    outcomes = [ask(master).outcomes[0] for _ in range(MAX_LOANS + 1)]
    assert outcomes == [pb.GRANTED] * MAX_LOANS + [pb.THROTTLED]
