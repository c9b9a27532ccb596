"""A node's data port, over real memory and a real disk, beside a plain model of the protocol."""

import atexit
import contextlib
import io
import random
import shutil
import tempfile
from pathlib import Path

import atheris

from kvpool_client._common.protocol import wire
from kvpool_server.node.serving.tcp_server import serve_ranges
from kvpool_server.node.storage.disk import Disk
from kvpool_server.node.storage.faults import Faults
from kvpool_server.node.storage.segment import Segment
from kvpool_server.node.storage.segment_files import SegmentFiles

SIZE, MEMORY, DISK = 16384, 1, 2
CONTENTS = random.Random(0).randbytes(SIZE)
atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
(claim := SegmentFiles(Path(folder), "disk", SIZE)).blocks.write_bytes(CONTENTS)
MEDIA = {MEMORY: Segment(SIZE), DISK: Disk(claim, SIZE, Faults())}
MEDIA[DISK].id = DISK


class Connection:
    """It moves at most `step` bytes at a time, as a real one may."""

    def __init__(self, incoming, step):
        self._incoming, self._step, self.sent = io.BytesIO(incoming), step, bytearray()

    def setsockopt(self, *_):
        pass

    settimeout = setsockopt

    def recv(self, size, flags):
        return self._incoming.read(size)

    def recvmsg_into(self, pieces, *_):
        return (self._incoming.readinto(pieces[0][: self._step]),)

    def sendmsg(self, pieces):
        self.sent += (taken := b"".join(pieces)[: self._step])
        return len(taken)


def check(data):
    source = atheris.FuzzedDataProvider(data)
    step = source.PickValueInList([1 << 20, 5000, 700])
    incoming = requests(source, [MEMORY, DISK], [b"R", b"W", b"?"])
    memory, connection = MEDIA[MEMORY].mapping.view(), Connection(incoming, step)
    memory[:SIZE] = CONTENTS
    with contextlib.suppress(ConnectionResetError):
        serve_ranges(MEDIA, connection)
    stores = {MEMORY: bytearray(CONTENTS), DISK: CONTENTS}
    assert connection.sent == model(
        io.BytesIO(incoming), stores, lambda x: b"Y" + bytes(63) + wire.padded(x)
    )
    assert memory[:SIZE] == stores[MEMORY]


def number(source, usual, size=8):
    return source.ConsumeUInt(size) if source.ConsumeUInt(1) == 0xA5 else usual


def requests(source, segment_ids, operations):
    incoming = b""
    for _ in range(source.ConsumeIntInRange(0, 4)):
        count, operation = source.ConsumeIntInRange(0, 4), source.PickValueInList(operations)
        segment_id = number(source, source.PickValueInList(segment_ids))
        incoming += wire.REQUEST.pack(wire.MAGIC, operation, number(source, count, 4), segment_id)
        sizes = [source.ConsumeIntInRange(0, 6000) for _ in range(count)]
        for size in sizes:
            at = source.ConsumeIntInRange(0, SIZE)
            incoming += wire.RANGE.pack(number(source, at), number(source, size))
        written = source.ConsumeBytes(3).rjust(sum(sizes), b"w") if operation == b"W" else b""
        incoming = wire.padded(incoming) + wire.padded(written)
    return incoming[: number(source, len(incoming), 2)] + source.ConsumeBytes(100)


def model(incoming, stores, answer):
    sent = b""
    while len(header := incoming.read(16)) == 16:
        magic, operation, count, segment_id = wire.REQUEST.unpack(header)
        if magic != wire.MAGIC or segment_id not in stores or count > 100_000:
            break
        if len(table := incoming.read(16 * count)) < 16 * count or not _skip_padding(incoming):
            break
        store, ranges = stores[segment_id], [*wire.RANGE.iter_unpack(table)]
        if not all(0 < size <= SIZE - at for at, size in ranges):
            break
        if operation == b"R":
            sent += answer(b"".join(store[at : at + size] for at, size in ranges))
        elif operation == b"W" and segment_id == MEMORY:
            if any(incoming.readinto(memoryview(store)[at : at + n]) < n for at, n in ranges):
                break
            if not _skip_padding(incoming):
                break
            sent += answer(b"")
        else:
            break
    return sent


def _skip_padding(incoming):
    incoming.read(-incoming.tell() % 64)
    return incoming.tell() % 64 == 0
