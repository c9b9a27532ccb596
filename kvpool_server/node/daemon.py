"""Starts and stops a node: opens its segments, serves them, and lends them to the master."""

import contextlib
import errno
import functools
import logging
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kvpool_client._common.config.settings import NodeSettings, Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import Address, parse_address
from kvpool_client._common.transfer_engine import TransferEngine
from kvpool_client._common.transfer_engine.environment import ascend_link_warning
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.listening import listen
from kvpool_server.node import numa
from kvpool_server.node.endpoints import NodeEndpoints
from kvpool_server.node.probes import serving_probes
from kvpool_server.node.serving.acceptor import Acceptor
from kvpool_server.node.serving.read_buffer_server import serve_read_buffer
from kvpool_server.node.serving.tcp_server import serve_ranges
from kvpool_server.node.serving.unix_server import UnixServer, serve_memory
from kvpool_server.node.session.manager import Dial, SessionManager
from kvpool_server.node.session.state import LentSegment
from kvpool_server.node.storage.disk import DiskSegment
from kvpool_server.node.storage.file_errors import FileErrors
from kvpool_server.node.storage.ledger import Ledger
from kvpool_server.node.storage.ledger_file import LedgerFile
from kvpool_server.node.storage.memory import MemorySegment
from kvpool_server.node.storage.segment import Segment
from kvpool_server.node.storage.segment_files import SegmentFiles

logger = logging.getLogger(__name__)

# These mean that --disk names an unusable folder, which stops the node. Any other error is the
# disk's own fault, and the node goes on without it.
_WRONG_FOLDER = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ELOOP)
# The disk leaves after the memory, and needs this long to record the last blocks saved from it.
_MIN_DISK_LEAVE_S = 0.5


class RunningNode:
    """A node's segments, as the master is told of them, and their sessions."""

    def __init__(self) -> None:
        self.descriptions: list[pb.Node] = []  # The memory's, then the disk's if there is one.
        self.sessions: list[SessionManager] = []  # In the same order. Empty while starting.

    def is_lending(self) -> bool:
        """Whether every segment has joined a master."""
        sessions = self.sessions
        return bool(sessions) and all(session.is_lending for session in sessions)


@contextlib.contextmanager
def running_node(
    settings: NodeSettings,
    shared: Settings,
    endpoints: NodeEndpoints,
    masters: list[Address],
    dial: Dial,
) -> Iterator[RunningNode]:
    """Run a node on threads of its own. On a normal exit, it first saves its memory to disk.

    `shared` has the settings that a node has in common with agents, such as the protocol.
    """
    if settings.numa_node is not None:
        numa.bind(settings.numa_node)
    node = RunningNode()
    with contextlib.ExitStack() as stack:
        if settings.health_listen:  # First, since allocating a large segment takes minutes.
            health_address = parse_address("--health-listen", settings.health_listen)
            stack.enter_context(serving_probes(health_address, node.is_lending))
        listener = stack.enter_context(listen("--data-listen", endpoints.data_address))
        host = endpoints.advertised_host
        port = listener.getsockname()[1]

        def serve_locally(segment: Segment, serve: Callable[[socket.socket], None]) -> pb.Node:
            """Give the segment a Unix socket, and return the segment's description."""
            server = UnixServer(serve, endpoints.socket_dir, endpoints.socket_access)
            stack.callback(server.close)
            return pb.Node(
                name=str(Address(host or socket.gethostname(), port)),
                host=host,
                port=port,
                protocol="tcp",
                socket_path=str(server.path),
                segment_id=segment.id,
                capacity_bytes=segment.size_bytes,
            )

        transfer_engine = _open_transfer_engine(shared, host)
        errors = FileErrors()
        memory, ledger = _open_memory(settings, errors)
        description = serve_locally(memory, functools.partial(serve_memory, memory))
        description.protocol = shared.protocol or "tcp"
        if settings.numa_node is not None:
            description.numa_node = settings.numa_node
        if transfer_engine is not None:
            description.engine_port = transfer_engine.binding.get_rpc_port()
            description.engine_base = transfer_engine.register_segment(
                memory.mapping.address, memory.size_bytes
            )
        segments: dict[int, Segment] = {memory.id: memory}
        lent_segments = [LentSegment(description, ledger)]

        if opened := _open_disk(settings, errors):
            disk, ledger = opened
            description = serve_locally(disk, functools.partial(serve_read_buffer, disk))
            description.is_disk = True
            segments[disk.id] = disk
            lent_segments.append(LentSegment(description, ledger))

        tcp_server = Acceptor(listener, functools.partial(serve_ranges, segments))
        stack.callback(tcp_server.close)
        node.descriptions = [lent.node for lent in lent_segments]
        node.sessions = [
            SessionManager(lent, segments, masters, dial, errors) for lent in lent_segments
        ]
        for session in node.sessions:
            stack.callback(session.close)
        yield node
        _leave(node.sessions, settings.stop_timeout)


def _leave(sessions: list[SessionManager], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    memory_session, *disk_sessions = sessions
    memory_session.leave(deadline)
    for session in disk_sessions:
        session.leave(max(deadline, time.monotonic() + _MIN_DISK_LEAVE_S))


def _open_transfer_engine(shared: Settings, host: str) -> TransferEngine | None:
    """Return None for plain TCP, which the node serves itself."""
    if shared.protocol is None or shared.protocol == "tcp":
        return None
    transfer_engine = TransferEngine(shared.protocol, host, shared.device_name)
    if shared.protocol == "ascend" and (warning := ascend_link_warning()):
        logger.warning("%s", warning)
    return transfer_engine


def _open_memory(settings: NodeSettings, errors: FileErrors) -> tuple[MemorySegment, Ledger]:
    if not settings.segment_dir:
        return MemorySegment(settings.segment_size), Ledger()
    folder = Path(settings.segment_dir)
    prefix = "segment" if settings.numa_node is None else f"segment-numa{settings.numa_node}"
    try:
        files = SegmentFiles(folder, prefix, settings.segment_size)
    except OSError as error:
        raise _unusable_folder("--segment-dir", folder, error) from None
    ledger_file = LedgerFile(files.ledger_path, errors)
    return MemorySegment(settings.segment_size, files), Ledger(ledger_file)


def _open_disk(settings: NodeSettings, errors: FileErrors) -> tuple[DiskSegment, Ledger] | None:
    """Return None if the node has no disk, or if the disk has failed."""
    if not (settings.disk and settings.disk_size):
        return None
    folder = Path(settings.disk)
    try:
        files = SegmentFiles(folder, "disk", settings.disk_size)
        ledger_file = LedgerFile(files.ledger_path, errors)
        return DiskSegment(files, settings.disk_size, errors), Ledger(ledger_file)
    except OSError as error:
        if error.errno in _WRONG_FOLDER:
            raise _unusable_folder("--disk", folder, error) from None
        errors.record(f"going on without --disk {folder}: {error.strerror}")
        return None


def _unusable_folder(flag: str, folder: Path, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot use {flag} {folder}: {error.strerror}. Choose a folder that this user may write."
    )
