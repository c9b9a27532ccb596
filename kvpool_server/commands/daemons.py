"""`kvpool serve`, `kvpool master` and `kvpool node`."""

import argparse
import asyncio
import contextlib
import json
import os
import re
import resource
import shlex
import signal
import socket
from pathlib import Path

import uvloop

from kvpool_client._address import (
    Address,
    is_wildcard,
    local_host_towards,
    parse_address,
    parse_addresses,
)
from kvpool_client._contract import DEFAULT_MASTER
from kvpool_client._errors import ConfigError
from kvpool_client._settings import PROTOCOLS
from kvpool_server.commands.flags import (
    Commands,
    add_eviction_flag,
    add_flag,
    add_master_flag,
    eviction_of,
)
from kvpool_server.master.daemon import running_master
from kvpool_server.master.sizes import format_size, parse_size
from kvpool_server.node.daemon import NodeSettings, running_node
from kvpool_server.node.unix_server import default_socket_dir


def add_to(commands: Commands) -> None:
    for name, has_master, has_node, text in (
        ("serve", True, True, "Run a master and a node in one process."),
        ("master", True, False, "Run a master: the index, space and eviction."),
        ("node", False, True, "Run a node: lend memory to a master."),
    ):
        parser = commands.add_parser(name, help=text, description=text)
        (_add_master_flags if has_master else add_master_flag)(parser)
        if has_node:
            _add_node_flags(parser)
        parser.add_argument("--parent-pid", type=int, help=argparse.SUPPRESS)
        parser.set_defaults(run=_run, has_master=has_master, has_node=has_node)


def _add_master_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--listen", "H:P", DEFAULT_MASTER, "where gRPC listens")
    add_flag(parser, "--metrics-listen", "H:P", "127.0.0.1:7452", "where /metrics listens")
    add_eviction_flag(parser)


def _add_node_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--segment-size", "SIZE", "1GB", "memory to lend")
    add_flag(parser, "--protocol", "NAME", "tcp", f"for other hosts: {', '.join(PROTOCOLS)}")
    add_flag(parser, "--device-name", "NICS", "", "RDMA devices, comma-separated; all if not given")
    add_flag(parser, "--advertise", "HOST", None, "the host that agents dial for this node")
    add_flag(parser, "--data-listen", "H:P", None, "where the data port listens, if not there")
    add_flag(parser, "--socket-dir", "DIR", None, "the folder shared with agents on this host")


def _run(options: argparse.Namespace) -> int:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(_serve(options))
    return 0


async def _serve(options: argparse.Namespace) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def pause(seconds: float) -> bool:
        """Whether to go on."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stop.wait(), seconds)
        return not stop.is_set() and options.parent_pid in (None, os.getppid())

    if options.has_master:
        masters = [parse_address("--listen", options.listen)]
    else:
        masters = parse_addresses("--master", options.master)
    settings = _node_settings(options, masters[0]) if options.has_node else None

    async with contextlib.AsyncExitStack() as stack:
        lines = []
        if options.has_master:
            metrics = parse_address("--metrics-listen", options.metrics_listen)
            running = running_master(masters[0], metrics, eviction_of(options))
            master, metrics = await stack.enter_async_context(running)
            masters = [master._replace(host="127.0.0.1") if is_wildcard(master.host) else master]
            lines = _master_banner(master, metrics)
        if settings:
            node_stack = contextlib.ExitStack()
            # On a thread: leaving talks to a master that may be running on this loop.
            stack.push_async_callback(asyncio.to_thread, node_stack.close)
            node, joined = node_stack.enter_context(running_node(settings, masters))
            for _ in range(200):
                if joined.is_set() or not await pause(0.01):
                    break
            size = format_size(node.capacity_bytes)
            lines.insert(0, f"kvpool node {node.name} lends {size} by shm and {node.protocol}")
        print(*lines, sep="\n", flush=True)
        while await pause(0.25):
            pass


def _node_settings(options: argparse.Namespace, master: Address) -> NodeSettings:
    size_bytes = parse_size("--segment-size", options.segment_size)
    if not size_bytes:
        raise ConfigError(
            f"--segment-size={options.segment_size!r} lends nothing. Give a size such as 4GB, "
            "or run 'kvpool master' alone."
        )
    if options.protocol not in PROTOCOLS:
        raise ConfigError(f"--protocol={options.protocol!r} is not one of {', '.join(PROTOCOLS)}.")
    if options.advertise and re.fullmatch(r"([^:]*|\[.*\]):\d*|.*[/\s].*", options.advertise):
        raise ConfigError(
            f"--advertise={options.advertise!r} must be a host alone. A port goes in --data-listen."
        )
    # With no other word, the node is as reachable as its master is, and no more.
    if options.data_listen:
        data_address = parse_address("--data-listen", options.data_listen)
    elif options.advertise or options.has_master:
        data_address = Address((options.advertise or master.host).strip("[]"), 0)
    else:
        data_address = Address(_host_towards(master), 0)
    advertise = (options.advertise or data_address.host).strip("[]")
    if is_wildcard(advertise) and not options.has_master:
        advertise = _host_towards(master)
    if is_wildcard(advertise) and options.protocol != "tcp":
        raise ConfigError(
            f"--protocol {options.protocol} needs this host's address in --advertise."
        )
    socket_dir = Path(options.socket_dir) if options.socket_dir else default_socket_dir()
    return NodeSettings(
        size_bytes, data_address, advertise, options.protocol, options.device_name, socket_dir
    )


def _host_towards(master: Address) -> str:
    try:
        return local_host_towards(master)
    except OSError as error:
        raise ConfigError(
            f"--master {master} has no route from here ({error}). Correct it, or name this "
            "node's own address with --advertise."
        ) from None


def _master_banner(master: Address, metrics: Address) -> list[str]:
    dialled = master._replace(host=socket.gethostname()) if is_wildcard(master.host) else master
    config = {
        "kv_connector": "KVPoolConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"master": str(dialled)},
    }
    return [
        f"kvpool master listens on {master}, with metrics at http://{metrics}/metrics",
        "To use it, add this to 'vllm serve MODEL':",
        f"  --kv-transfer-config {shlex.quote(json.dumps(config))}",
    ]
