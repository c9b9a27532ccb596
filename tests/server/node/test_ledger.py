"""Tests of a segment's ledger and its file, and of the orders that a node applies to it."""

import errno
import random
import tracemalloc
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from kvpool_client import ConfigError
from kvpool_client._common.protocol.constants import RECORD
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.node.session.state import LentSegment, SessionState, StaleTerm
from kvpool_server.node.storage import ledger_file
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.ledger import Ledger
from kvpool_server.node.storage.ledger_file import LedgerFile


def orders_of(write_ids_by_offset, purge=0):
    """Orders with a record at each offset. The write id 0 frees the offset."""
    records = np.zeros(len(write_ids_by_offset), RECORD)
    records["offset"] = [*write_ids_by_offset]
    records["write_id"] = [*write_ids_by_offset.values()]
    purges = [pb.PurgeRecord(number=purge, namespace_id=bytes(16))] if purge else []
    return pb.Orders(records=records.tobytes(), purges=pb.Purges(records=purges))


def contents(ledger):
    """The offset and write id of each record in the ledger."""
    records = np.frombuffer(b"".join(ledger.inventory()), RECORD)
    return list(zip(records["offset"].tolist(), records["write_id"].tolist(), strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_a_ledger_and_its_file_hold_the_last_record_of_each_offset(tmp_path, seed):
    rng, model, path = random.Random(seed), {}, tmp_path / "ledger"
    for _ in range(3):
        ledger = Ledger(LedgerFile(path, FileErrors()), min_backlog_records=50)
        assert contents(ledger) == list(model.items())
        for _ in range(30):
            changes = {rng.randrange(40): rng.choice([0, rng.getrandbits(64)]) for _ in range(5)}
            ledger.record(orders_of(changes))
            model = {at: id_ for at, id_ in model.items() if at not in changes}
            model |= {at: id_ for at, id_ in changes.items() if id_}
        assert path.stat().st_size < 150 * RECORD.itemsize


def test_an_inventorys_chunks_split_no_block():
    records = np.zeros(30_000, RECORD)
    records["offset"] = range(30_000)
    records["write_id"] = 1
    records["extent"] = [*range(1000)] * 30  # 30 blocks of 1,000 extents.
    ledger = Ledger()
    ledger.record(pb.Orders(records=records.tobytes()))
    chunks = list(ledger.inventory())
    assert len(chunks) > 1
    assert b"".join(chunks) == records.tobytes()
    assert {len(chunk) // RECORD.itemsize % 1000 for chunk in chunks} == {0}


@pytest.mark.slow
def test_a_ledger_takes_little_more_memory_than_its_records_even_at_its_peak(tmp_path):
    count, batch, rng = 200_000, 2000, np.random.default_rng(1)
    records = np.zeros(batch, RECORD)
    tracemalloc.start()
    try:
        ledger = Ledger(LedgerFile(tmp_path / "ledger", FileErrors()))
        for start in np.concatenate([rng.permutation(count // batch) for _ in range(2)]):
            records["offset"] = range(start, count, count // batch)
            for write_id in (0, 1):
                records["write_id"] = write_id
                ledger.record(pb.Orders(records=records.tobytes()))
        del ledger
        ledger = Ledger(LedgerFile(tmp_path / "ledger", FileErrors()))
        assert sum(map(len, ledger.inventory())) == count * RECORD.itemsize
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes / count < 165  # A record has 112 bytes, and a few chunks are in flight.


def test_a_kill_between_any_two_writes_loses_only_the_last_update(tmp_path, monkeypatch):
    path = tmp_path / "ledger"
    images = []  # The file as a kill would leave it, after each half of a write.
    write = ledger_file._write_at
    ledger = Ledger(LedgerFile(path, FileErrors()))
    ledger.record(orders_of({0: 1}))

    def in_halves(fd, data, offset):
        for end in (len(data) // 2, len(data)) if len(data) > 16 else (len(data),):
            write(fd, data[:end], offset)
            images.append(path.read_bytes())

    with monkeypatch.context() as patch:
        patch.setattr(ledger_file, "_write_at", in_halves)
        ledger.record(orders_of({64: 2}))
    found, errors = [], FileErrors()
    for image in images:
        path.write_bytes(image)
        found.append(len(contents(Ledger(LedgerFile(path, errors)))))
    assert (found, errors.take_count()) == ([1, 1, 2], 0)


def test_no_damaged_byte_brings_a_purged_block_back(tmp_path):
    path = tmp_path / "ledger"
    ledger = Ledger(LedgerFile(path, FileErrors()))
    ledger.record(orders_of({0: 1, 64: 2}))
    ledger.record(orders_of({0: 0}, purge=5))
    whole = path.read_bytes()
    intact = ([(64, 2)], [5], 0)
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        errors = FileErrors()
        ledger = Ledger(LedgerFile(path, errors))
        purges = [purge.number for purge in ledger.purges.records]
        assert (contents(ledger), purges, errors.take_count()) in [([], [], 1), intact]


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    header = b"kvpool ledger\n\2\0"
    data = header + zlib.crc32(header).to_bytes(4, "little")
    path = tmp_path / "ledger"
    path.write_bytes(data)
    with pytest.raises(ConfigError, match="format version 2, and this kvpool reads 1"):
        LedgerFile(path, FileErrors())
    assert path.read_bytes() == data


def test_a_node_refuses_a_deposed_leader_and_tells_it_so():
    segment = LentSegment(pb.Node(), Ledger())
    SessionState(segment).apply(pb.Orders(term=7))
    late = SessionState(segment)
    orders = orders_of({0: 1})
    orders.term = 6
    with pytest.raises(StaleTerm):
        late.apply(orders)
    assert (late.greeting.term, contents(segment.ledger)) == (7, [])


@pytest.mark.parametrize("is_removable", [True, False])
def test_a_purge_is_acknowledged_only_if_no_old_ledger_can_come_back(tmp_path, is_removable):
    session = SessionState(
        LentSegment(pb.Node(), Ledger(LedgerFile(tmp_path / "ledger", FileErrors())))
    )
    session.apply(orders_of({0: 1}))
    read_only = OSError(errno.EROFS, "Read-only file system")
    unlink = Path.unlink if is_removable else mock.Mock(side_effect=read_only)
    with mock.patch("os.pwrite", side_effect=read_only), mock.patch.object(Path, "unlink", unlink):
        session.apply(orders_of({0: 0}, purge=5))
    assert session.next_message().recorded_purges == ([5] if is_removable else [])
    assert (tmp_path / "ledger").exists() != is_removable
