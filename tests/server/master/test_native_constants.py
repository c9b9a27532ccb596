"""Checks that the C++ table agrees with the proto and the nodes on codes and record layouts."""

import numpy as np

from kvpool_client._common.protocol.constants import (
    COPY_S,
    KEY_BYTES,
    NAMESPACE_ID_BYTES,
    RECORD,
    TICKET,
)
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master import _table
from kvpool_server.node.storage import disk


def test_the_outcome_codes_are_those_of_the_proto():
    codes = dict(pb.Outcome.items())
    del codes["PAUSED"], codes["POLICY_UNSUPPORTED"]  # Only Python gives these.
    assert codes == _table.OUTCOME_CODES


def test_the_table_aligns_disk_blocks_as_a_node_does():
    assert _table.DISK_ALIGNMENT_BYTES == disk._PAGE_BYTES


def test_python_reads_every_field_of_a_ticket_and_a_ledger_record():
    table = _table.Table(1, _table.EvictionPolicy.lru, COPY_S)
    table.add_segment(3, 4096)
    table.open_log(3)
    namespace_id, parent, key = b"n" * NAMESPACE_ID_BYTES, b"p" * KEY_BYTES, b"k" * KEY_BYTES
    sizes = np.array([64, 100], "<u4").tobytes()

    packed = table.reserve(namespace_id, parent + key, sizes, b"", (1, 1), 1000, _table.Caller())[1]
    tickets = np.frombuffer(packed, TICKET)
    table.commit(namespace_id, parent + key, tickets["write_id"].tobytes(), b"\1\1")
    records = np.frombuffer(table.take_log(3, 2), RECORD)

    write_id = tickets["write_id"][1]
    assert tickets[1].item() == (write_id, 64, 100, 3, 1)
    assert records[0].item() == (namespace_id, key, parent, write_id, 64, 128, 100, 0, 1, 1)
