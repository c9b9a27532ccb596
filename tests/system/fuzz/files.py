"""Fuzzes the files of --disk and --segment-dir, from a node's start to an agent's get."""

import atexit
import ctypes
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import atheris
import numpy as np

from kvpool_client import ConfigError
from kvpool_client._common.protocol.constants import TICKET
from kvpool_client._memory.batches import Batch
from kvpool_client._native import DataPlane, Layout, Transfer
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.handle import Result
from kvpool_server.master._table import Caller
from kvpool_server.master.core import Core
from kvpool_server.node.session.state import LentSegment, SessionState
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.ledger import Ledger
from kvpool_server.node.storage.ledger_file import LedgerFile
from system.fuzz.messages import Maker

SIZE = 65536
KEYS = b"".join(bytes([number]) * 32 for number in range(12))
folder = tempfile.mkdtemp()
atexit.register(shutil.rmtree, folder)
PATH = Path(folder, "ledger")
PLANE = DataPlane(1, 60)
LINK = PLANE.add_link("node", 0)
MEMORY = np.frombuffer((ctypes.c_uint8 * SIZE).from_address(LINK.open_memory(SIZE, [])), np.uint8)
mock.patch("os.fsync", lambda fd: None).start()


def check(data):
    source = atheris.FuzzedDataProvider(data)
    maker = Maker(source)
    # Updates with right checksums and any contents, then damage to the file itself.
    updates = [maker.fill(pb.Orders()) for _ in range(maker.pick(range(4)))]
    PATH.unlink(missing_ok=True)
    file = LedgerFile(PATH, FileErrors())
    file.rewrite(iter(updates))
    file.close()
    image = bytearray(PATH.read_bytes())
    for _ in range(maker.pick((0, 0, 1, 2))):
        at = maker.pick(range(len(image) + 1))
        image[at : at + maker.pick((0, 1, 16, 9999))] = source.ConsumeBytes(maker.pick(range(24)))
    PATH.write_bytes(image)
    MEMORY[:] = np.resize(np.frombuffer(data or b"\0", np.uint8), SIZE)

    try:
        file = LedgerFile(PATH, FileErrors())
    except ConfigError:
        return
    node = pb.Node(capacity_bytes=SIZE, port=1, protocol="tcp", is_disk=maker.pick((False, True)))
    segment = LentSegment(node, Ledger(file))
    first = _join_new_master(segment)
    # What the master refused is gone from the ledger, and the rest can be reported again.
    assert _join_new_master(segment).table.usage(0) == first.table.usage(0)
    file.close()
    _read_all(first)


def _join_new_master(segment):
    """Send the segment's inventory to a new master, and return that master's core."""
    core = Core(lambda: 0.0, 1)
    node_side = SessionState(segment)
    session = core.sessions.open(node_side.greeting)
    while not node_side.is_joined:
        node_side.apply(core.sessions.take_orders(session))
        core.sessions.receive(session, node_side.next_message())
    core.table.trust_recovered(True)
    core.table.audit()
    return core


def _read_all(core):
    """No checksum in this segment is right, so no block may be a hit."""
    _, tickets, extents, _ = core.table.locate(bytes(16), KEYS, Caller())
    sizes = np.frombuffer(tickets, TICKET)["size"].tolist()
    into = [bytearray(b"x" * (Layout.even_payload_bytes(n) if n > 8 else 1)) for n in sizes]
    transfer = Transfer(False, 0, KEYS, tickets, extents, Batch(into, 12, writable=True).values)
    PLANE.start(transfer, dict.fromkeys(transfer.nodes(), LINK), None, None)
    transfer.wait()
    assert Result.MOVED not in transfer.results()
    assert not any(map(any, into))
