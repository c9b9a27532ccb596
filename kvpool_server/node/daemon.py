"""Starts and stops a node: opens its segments, serves them, and lends them to the master."""

import asyncio
import contextlib
import functools
import logging
import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from kvpool_client._common.config.settings import NodeSettings, Settings
from kvpool_client._common.system.address import Address, parse_address
from kvpool_client._common.transfer_engine import TransferEngine
from kvpool_client._common.transfer_engine.environment import ascend_link_warning
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import logs
from kvpool_server.listening import listen
from kvpool_server.node import numa
from kvpool_server.node.endpoints import (
    AddressNotKnownYet,
    NodeEndpoints,
    address_warning,
    choose_endpoints,
)
from kvpool_server.node.name_follower import NameFollower
from kvpool_server.node.naming import claimed_name
from kvpool_server.node.probes import serving_probes
from kvpool_server.node.serving.read_buffer_server import serve_read_buffer
from kvpool_server.node.serving.tcp_server import serve_ranges
from kvpool_server.node.serving.unix_server import UnixServer, serve_memory
from kvpool_server.node.session.manager import SessionManager
from kvpool_server.node.session.master_probe import Dial
from kvpool_server.node.session.state import LentSegment
from kvpool_server.node.storage.disk import DiskSegment
from kvpool_server.node.storage.opening import NodeStorage, open_storage
from kvpool_server.node.storage.segment import Segment

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ADDRESS_RETRY_S = 0.5
# The disks leave after the memory, and need this long to record the last blocks saved from it.
_MIN_DISK_LEAVE_S = 0.5


@dataclass(frozen=True)
class NodeMasters:
    """The masters to which a node may lend, and how it dials them."""

    addresses: list[Address]
    dial: Dial
    own: Address | None = None  # Where a master in this process listens.
    is_own_only: bool = False


class RunningNode:
    """A node's segments, as the master is told of them, and their sessions."""

    def __init__(self) -> None:
        self.descriptions: list[pb.Node] = []  # The memory's, then each disk's.
        self.sessions: list[SessionManager] = []  # In the same order. Empty while starting.

    def is_lending(self) -> bool:
        """Whether every segment has joined a master."""
        sessions = self.sessions
        return bool(sessions) and all(session.is_lending for session in sessions)


@contextlib.asynccontextmanager
async def running_node(
    settings: NodeSettings, shared: Settings, masters: NodeMasters, is_embedded: bool
) -> AsyncIterator[RunningNode]:
    """Run a node on threads of its own. When it stops, it first saves its memory to disk.

    `shared` has the settings that a node has in common with agents, such as the protocol. The start
    can take minutes. It does not block the event loop, and it can be cancelled at any time.
    """
    if settings.numa_node is not None:
        numa.bind(settings.numa_node)
    node = RunningNode()
    stack = contextlib.ExitStack()
    checking = None
    try:
        if settings.health_listen:
            health_address = parse_address("--health-listen", settings.health_listen)
            stack.enter_context(serving_probes(health_address, node.is_lending))
        endpoints = await _wait_for_endpoints(settings, shared, masters)
        checking = asyncio.create_task(_check_address(endpoints, masters, node))
        host, address = endpoints.advertised_host, endpoints.data_address
        listener = stack.enter_context(listen("--data-listen", address))
        name = stack.enter_context(claimed_name(settings, shared, host, address.port, is_embedded))
        common = pb.Node(name=name, host=host, port=listener.getsockname()[1], protocol="tcp")
        common.can_wipe, common.wipes_expired = True, settings.wipe_expired

        transfer_engine = await _on_thread(lambda: _open_transfer_engine(shared, host))
        storage = await _on_thread(lambda: open_storage(settings))
        memory = pb.Node(protocol=shared.protocol, numa_node=settings.numa_node)
        if transfer_engine is not None:
            memory.engine_port = transfer_engine.binding.get_rpc_port()
            span = (storage.memory.mapping.address, storage.memory.size_bytes)
            memory.engine_base = await _on_thread(lambda: transfer_engine.register_segment(*span))

        lent_segments = _serve_locally(storage, endpoints, common, stack)
        lent_segments[0].node.MergeFrom(memory)
        segments = storage.segments_by_id()
        serve = functools.partial(serve_ranges, segments)
        stack.callback(NameFollower(address.host, listener, serve).close)
        node.descriptions = [lent.node for lent in lent_segments]
        node.sessions = [
            SessionManager(lent, segments, masters.addresses, masters.dial, storage.errors)
            for lent in lent_segments
        ]
        stack.callback(_leave, node.sessions, settings.stop_timeout)
        yield node
    finally:
        if checking:
            checking.cancel()
        # On another thread, since the node waits for a master that may be running on this loop.
        await asyncio.to_thread(stack.close)


async def _on_thread(call: Callable[[], T]) -> T:
    """Like asyncio.to_thread, except that the process may exit while the call goes on."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="start", daemon=True).start()
    return await asyncio.wrap_future(future)


async def _wait_for_endpoints(
    settings: NodeSettings, shared: Settings, masters: NodeMasters
) -> NodeEndpoints:
    """Wait until the node's address is known."""
    others = [] if masters.is_own_only else masters.addresses
    has_said = False
    while True:
        try:
            return await _on_thread(lambda: choose_endpoints(settings, shared, others, masters.own))
        except AddressNotKnownYet as error:
            if not has_said:
                logger.warning("waiting for an address: %s.", error)
                logs.say("kvpool node is waiting for an address, at which to lend")
            has_said = True
        await asyncio.sleep(_ADDRESS_RETRY_S)


async def _check_address(endpoints: NodeEndpoints, masters: NodeMasters, node: RunningNode) -> None:
    """Warn if other hosts cannot reach the node. That may show only once its master is up."""
    check = functools.partial(address_warning, endpoints, masters.addresses)
    warning = await _on_thread(check)
    if not warning:
        while not node.is_lending():
            await asyncio.sleep(_ADDRESS_RETRY_S)
        warning = await _on_thread(check)
    if warning:
        logger.warning("%s", warning)


def _serve_locally(
    storage: NodeStorage, endpoints: NodeEndpoints, common: pb.Node, stack: contextlib.ExitStack
) -> list[LentSegment]:
    """Give each segment a Unix socket and a description. The memory comes first."""

    def describe(segment: Segment, serve: Callable[[socket.socket], None]) -> pb.Node:
        server = UnixServer(serve, endpoints.socket_dir, endpoints.socket_access)
        stack.callback(server.close)
        description = pb.Node(
            socket_path=str(server.path),
            segment_id=segment.id,
            capacity_bytes=segment.size_bytes,
        )
        if isinstance(segment, DiskSegment):
            description.is_disk = description.is_durable = True
            # A folder's name need not be UTF-8.
            description.disk_folder = os.fsencode(segment.folder).decode(errors="replace")
        description.MergeFrom(common)
        return description

    memory = describe(storage.memory, functools.partial(serve_memory, storage.memory))
    memory.is_durable = storage.memory_ledger.is_durable
    return [LentSegment(memory, storage.memory_ledger)] + [
        LentSegment(describe(disk, functools.partial(serve_read_buffer, disk)), ledger)
        for disk, ledger in storage.disks
    ]


def _leave(sessions: list[SessionManager], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    memory_session, *disk_sessions = sessions
    memory_session.begin_leaving()
    memory_session.wait_until_saved(deadline)
    deadline = max(deadline, time.monotonic() + _MIN_DISK_LEAVE_S)
    for session in disk_sessions:
        session.begin_leaving()
    for session in disk_sessions:
        session.wait_until_saved(deadline)
    for session in sessions:
        session.close()
    for session in sessions:
        session.wait_until_closed()


def _open_transfer_engine(shared: Settings, host: str) -> TransferEngine | None:
    """Return None for plain TCP, which the node serves itself."""
    if shared.protocol is None or shared.protocol == "tcp":
        return None
    transfer_engine = TransferEngine(shared.protocol, host, shared.device_name)
    if shared.protocol == "ascend" and (warning := ascend_link_warning()):
        logger.warning("%s", warning)
    return transfer_engine
