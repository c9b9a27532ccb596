"""Fuzzes a node's data port, over real memory and a real disk, against a model of the protocol."""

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
from kvpool_server.node.storage.disk import DiskSegment
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.memory import MemorySegment
from kvpool_server.node.storage.segment_files import SegmentFiles

SIZE = 16384
MEMORY, DISK = 1, 2  # Segment ids.
CONTENTS = random.Random(0).randbytes(SIZE)
folder = tempfile.mkdtemp()
atexit.register(shutil.rmtree, folder)


def make_disk(**options):
    """A disk segment with the id DISK, which holds CONTENTS."""
    files = SegmentFiles(Path(folder), "disk", SIZE)
    files.blocks_path.write_bytes(CONTENTS)
    disk = DiskSegment(files, SIZE, FileErrors(), **options)
    disk.id = DISK
    return disk


SEGMENTS = {MEMORY: MemorySegment(SIZE), DISK: make_disk()}


class Connection:
    """A stand-in for a socket. It moves at most `step` bytes at a time, as a real one may."""

    def __init__(self, incoming, step):
        self._incoming = io.BytesIO(incoming)
        self._step = step
        self.sent = bytearray()

    def setsockopt(self, *_):
        pass

    settimeout = setsockopt

    def recv(self, size, flags):
        return self._incoming.read(size)

    def recvmsg_into(self, pieces, *_):
        return (self._incoming.readinto(pieces[0][: self._step]),)

    def sendmsg(self, pieces):
        taken = b"".join(pieces)[: self._step]
        self.sent += taken
        return len(taken)


def check(data):
    source = atheris.FuzzedDataProvider(data)
    step = source.PickValueInList([1 << 20, 5000, 700])
    incoming = requests(source, [MEMORY, DISK], [b"R", b"W", b"?"])
    connection = Connection(incoming, step)
    memory = SEGMENTS[MEMORY].mapping.view()
    memory[:SIZE] = CONTENTS
    with contextlib.suppress(ConnectionResetError):
        serve_ranges(SEGMENTS, connection)
    stores = {MEMORY: bytearray(CONTENTS), DISK: CONTENTS}
    assert connection.sent == model(
        io.BytesIO(incoming), stores, lambda x: b"Y" + bytes(63) + wire.padded(x)
    )
    assert memory[:SIZE] == stores[MEMORY]


def number(source, usual, size=8):
    """Return `usual` nearly always, and otherwise any number of `size` bytes."""
    return source.ConsumeUInt(size) if source.ConsumeUInt(1) == 0xA5 else usual


def requests(source, segment_ids, operations):
    """Make the bytes that an agent might send: mostly valid requests, with some damage."""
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
    """Return what a correct node would send, and apply the writes to `stores`.

    `answer` turns the bytes that a request reads into the node's reply.
    """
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
