"""`kvpool serve`, `kvpool master` and `kvpool node`."""

import argparse
import asyncio
import contextlib
import functools
import json
import logging
import os
import shlex
import socket

import uvloop

from kvpool_client._common.config.settings import LogFlags
from kvpool_client._common.rpc.master_client import open_channel
from kvpool_client._common.system.address import Address, is_wildcard, parse_addresses
from kvpool_client._common.system.malloc import share_heaps
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import logs
from kvpool_server.commands.support.flags import (
    Commands,
    add_flag,
    add_flags,
    add_tls_flags,
    tls_of,
)
from kvpool_server.commands.support.master_flags import add_master_flags, master_settings
from kvpool_server.commands.support.node_flags import add_node_flags, node_settings
from kvpool_server.master.daemon import running_master
from kvpool_server.node.daemon import running_node
from kvpool_server.node.session.membership import Dial
from kvpool_server.process import raise_file_limit, stop_event
from kvpool_server.sizes import format_size

logger = logging.getLogger(__name__)


def add_to(commands: Commands) -> None:
    for name, has_master, has_node, text in (
        ("serve", True, True, "Run a master and a node in one process."),
        ("master", True, False, "Run a master: the index, space and eviction."),
        ("node", False, True, "Run a node: lend memory to a master."),
    ):
        parser = commands.add_parser(name, help=text, description=text)
        if has_master:
            add_master_flags(parser)
        if has_node:
            add_flag(parser, "--master")
            add_node_flags(parser)
        add_tls_flags(parser)
        add_flags(parser, LogFlags)
        parser.add_argument("--parent-pid", type=int, help=argparse.SUPPRESS)
        parser.set_defaults(run=_run, has_master=has_master, has_node=has_node)


def _run(options: argparse.Namespace) -> int:
    raise_file_limit()
    if not options.has_master:
        share_heaps()
    uvloop.run(_serve(options))
    return 0


async def _serve(options: argparse.Namespace) -> None:
    stop = stop_event()

    async def pause(seconds: float) -> bool:
        """Whether to go on."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stop.wait(), seconds)
        return not stop.is_set() and options.parent_pid in (None, os.getppid())

    for_master = master_settings(options) if options.has_master else None
    masters: list[Address] = []
    dial: Dial = functools.partial(open_channel, tls=tls_of(options))
    if options.has_node and (not for_master or _has_other_masters(options)):
        masters = parse_addresses("--master", options.master)
    first = for_master.address if for_master else masters[0]
    for_node = node_settings(options, first) if options.has_node else None

    async with contextlib.AsyncExitStack() as stack:
        lines, master = [], None
        if for_master:
            master = await stack.enter_async_context(running_master(for_master, bool(for_node)))
            master.task.add_done_callback(lambda _: stop.set())
            lines = _master_banner(master.address, master.metrics_address, options)
            if for_node and not masters:
                masters, dial = [master.local_address], master.dial
                if for_master.etcd:
                    logger.warning("without --master, this node lends only while its master leads")
        if for_node:
            node_stack = contextlib.ExitStack()
            # On a thread: leaving talks to a master that may be running on this loop.
            stack.push_async_callback(asyncio.to_thread, node_stack.close)
            segments, is_joined = node_stack.enter_context(running_node(for_node, masters, dial))
            # Its own master is sure to answer, however slow the host. Another may be down.
            is_sure = master and not options.etcd and not _has_other_masters(options)
            for _ in range(2000 if is_sure else 200):
                if is_joined() or not await pause(0.01):
                    break
            lines.insert(0, _node_banner(is_joined(), *segments))
        logs.say(*lines)
        while await pause(0.25):
            pass
        if master and master.task.done():
            master.task.result()


def _has_other_masters(options: argparse.Namespace) -> bool:
    """Without etcd, a `master` from a variable or file is meant for this pool's clients."""
    source = options.sources.get("master").source
    return source == "flag" or (source != "default" and bool(options.etcd))


def _node_banner(is_joined: bool, memory: pb.Node, disk: pb.Node | None = None) -> str:
    size = format_size(memory.capacity_bytes)
    more = f", and {format_size(disk.capacity_bytes)} of disk" if disk else ""
    verb = "lends" if is_joined else "is waiting for a master, to lend"
    return f"kvpool node {memory.name} {verb} {size} by shm and {memory.protocol}{more}"


def _master_banner(master: Address, metrics: Address, options: argparse.Namespace) -> list[str]:
    dialled = master._replace(host=socket.gethostname()) if is_wildcard(master.host) else master
    tls = {"tls_ca": "/path/to/ca.pem"} if options.tls_cert else {}
    if options.tls_client_ca:
        tls |= {"tls_cert": "/path/to/engine.pem", "tls_key": "/path/to/engine.key"}
    config = {
        "kv_connector": "KVPoolConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"master": str(dialled), **tls},
    }
    more = ', with every master of the pool in "master", comma-separated' if options.etcd else ""
    return [
        f"kvpool master listens on {master}, with metrics at http://{metrics}/metrics",
        f"To use it, add this to 'vllm serve MODEL'{more}:",
        f"  --kv-transfer-config {shlex.quote(json.dumps(config))}",
    ]
