"""Wires a running node together."""

import contextlib
import errno
import functools
import logging
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import Address, is_wildcard
from kvpool_client._common.transfer_engine import TransferEngine
from kvpool_client._common.transfer_engine.environment import ascend_link_warning
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.listening import listen
from kvpool_server.node import numa
from kvpool_server.node.probes import serving_probes
from kvpool_server.node.serving.acceptor import Acceptor
from kvpool_server.node.serving.tcp_server import serve_ranges
from kvpool_server.node.serving.unix_server import SocketSettings, UnixServer, serve_segment
from kvpool_server.node.serving.window_server import serve_window
from kvpool_server.node.session.membership import Dial, Membership
from kvpool_server.node.session.protocol import Lendable
from kvpool_server.node.storage.disk import Disk
from kvpool_server.node.storage.faults import Faults
from kvpool_server.node.storage.ledger import Ledger
from kvpool_server.node.storage.ledger_file import LedgerFile
from kvpool_server.node.storage.medium import Medium
from kvpool_server.node.storage.segment import Segment
from kvpool_server.node.storage.segment_files import SegmentFiles

logger = logging.getLogger(__name__)

# The operator's mistakes, as against a disk's own trouble.
_WRONG_FOLDER = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ELOOP)


@dataclass(frozen=True)
class NodeSettings:
    size_bytes: int
    data_address: Address  # Where the TCP port listens.
    advertise: str  # The host that agents dial; empty for the one at which they reach the master.
    protocol: str
    device_name: str
    socket: SocketSettings
    segment_dir: Path | None
    disk_dir: Path | None
    disk_bytes: int
    numa_node: int | None
    stop_timeout_s: float
    health_address: Address | None


@contextlib.contextmanager
def running_node(
    settings: NodeSettings, masters: list[Address], dial: Dial
) -> Iterator[tuple[list[pb.Node], Callable[[], bool]]]:
    """Yields the node's segments, memory first, and a test of whether a master has them all."""
    if settings.numa_node is not None:
        numa.bind(settings.numa_node)
    memberships: list[Membership] = []

    def is_lending() -> bool:
        return bool(memberships) and all(m.is_lending for m in memberships)

    with contextlib.ExitStack() as stack:
        if settings.health_address:  # First, since backing a large segment takes minutes.
            stack.enter_context(serving_probes(settings.health_address, is_lending))
        listener = stack.enter_context(listen("--data-listen", settings.data_address))
        port = listener.getsockname()[1]
        host = "" if is_wildcard(settings.advertise) else settings.advertise
        name = str(Address(host or socket.gethostname(), port))

        def describe(medium: Medium, serve: Callable[[Any, socket.socket], None]) -> pb.Node:
            server = UnixServer(functools.partial(serve, medium), settings.socket)
            stack.callback(server.close)
            node = pb.Node(name=name, host=host, port=port, protocol="tcp")
            node.socket_path = str(server.path)
            node.segment_id, node.capacity_bytes = medium.id, medium.size_bytes
            return node

        engine = None
        if settings.protocol != "tcp":
            engine = TransferEngine(settings.protocol, host, settings.device_name)
        if settings.protocol == "ascend" and (warning := ascend_link_warning()):
            logger.warning("%s", warning)
        faults = Faults()
        segment, ledger = _open_memory(settings, faults)
        node = describe(segment, serve_segment)
        node.protocol = settings.protocol
        if settings.numa_node is not None:
            node.numa_node = settings.numa_node
        if engine is not None:
            node.engine_port = engine.binding.get_rpc_port()
            node.engine_base = engine.register_segment(segment.mapping.address, segment.size_bytes)

        media: dict[int, Medium] = {segment.id: segment}
        lendables = [Lendable(node, ledger)]
        if opened := _open_disk(settings, faults):
            disk, ledger = opened
            media[disk.id] = disk
            lendables.append(Lendable(describe(disk, serve_window), ledger))
            lendables[-1].node.is_disk = True
        stack.callback(Acceptor(listener, functools.partial(serve_ranges, media)).close)
        memberships = [Membership(x, media, masters, dial, faults) for x in lendables]
        for membership in memberships:
            stack.callback(membership.close)
        yield [x.node for x in lendables], is_lending
        deadline = time.monotonic() + settings.stop_timeout_s
        memberships[0].leave(deadline)
        for membership in memberships[1:]:  # It needs a moment to record the last saves.
            membership.leave(max(deadline, time.monotonic() + 0.5))


def _open_memory(settings: NodeSettings, faults: Faults) -> tuple[Segment, Ledger]:
    if not settings.segment_dir:
        return Segment(settings.size_bytes), Ledger()
    try:
        kind = "segment" if settings.numa_node is None else f"segment-numa{settings.numa_node}"
        claim = SegmentFiles(settings.segment_dir, kind, settings.size_bytes)
    except OSError as error:
        raise _unusable("--segment-dir", settings.segment_dir, error) from None
    file = LedgerFile(claim.ledger, faults)
    return Segment(settings.size_bytes, claim), Ledger(file)


def _open_disk(settings: NodeSettings, faults: Faults) -> tuple[Disk, Ledger] | None:
    if not settings.disk_dir:
        return None
    try:
        claim = SegmentFiles(settings.disk_dir, "disk", settings.disk_bytes)
        file = LedgerFile(claim.ledger, faults)
        return Disk(claim, settings.disk_bytes, faults), Ledger(file)
    except OSError as error:
        if error.errno in _WRONG_FOLDER:
            raise _unusable("--disk", settings.disk_dir, error) from None
        faults.note(f"going on without --disk {settings.disk_dir}: {error.strerror}")
        return None


def _unusable(flag: str, folder: Path, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot use {flag} {folder}: {error.strerror}. Choose a folder that this user may write."
    )
