"""Wires a running node together."""

import contextlib
import functools
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvpool_client._address import Address, is_wildcard
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer_engine import register_memory, start_engine
from kvpool_server.listening import listen
from kvpool_server.node.acceptor import Acceptor
from kvpool_server.node.membership import Membership
from kvpool_server.node.segment import Segment
from kvpool_server.node.tcp_server import serve_ranges
from kvpool_server.node.unix_server import UnixServer


@dataclass(frozen=True)
class NodeSettings:
    size_bytes: int
    data_address: Address  # Where the TCP port listens.
    advertise: str  # The host that agents dial; empty for the one at which they reach the master.
    protocol: str
    device_name: str
    socket_dir: Path


@contextlib.contextmanager
def running_node(
    settings: NodeSettings, masters: list[Address]
) -> Iterator[tuple[pb.Node, threading.Event]]:
    """Yields the node, and an event that is set while a master has it."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen("--data-listen", settings.data_address))
        port = listener.getsockname()[1]
        host = "" if is_wildcard(settings.advertise) else settings.advertise
        engine = None
        if settings.protocol != "tcp":
            engine = start_engine(settings.protocol, host, settings.device_name)
        segment = Segment(settings.size_bytes)
        unix_server = stack.enter_context(
            contextlib.closing(UnixServer(segment, settings.socket_dir))
        )
        stack.callback(Acceptor(listener, functools.partial(serve_ranges, segment)).close)
        node = pb.Node(
            segment_id=segment.id,
            name=str(Address(host or socket.gethostname(), port)),
            capacity_bytes=segment.size_bytes,
            host=host,
            port=port,
            socket_path=str(unix_server.path),
            protocol=settings.protocol,
        )
        if engine is not None:
            register_memory(engine, segment.mapping.address, segment.size_bytes)
            node.engine_port, node.engine_base = engine.get_rpc_port(), segment.mapping.address
        membership = stack.enter_context(contextlib.closing(Membership(node, masters)))
        yield node, membership.joined
