"""The commands `kvpool master` and `kvpool node`, and `kvpool serve`, which runs both."""

import argparse
import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import os
import shlex
import socket

import uvloop

from kvpool_client._common.config.settings import (
    LogSettings,
    MasterSettings,
    NodeSettings,
)
from kvpool_client._common.config.sources import Config
from kvpool_client._common.config.tls import Tls
from kvpool_client._common.rpc.master_client import open_channel
from kvpool_client._common.system.address import is_wildcard
from kvpool_client._common.system.malloc import share_heaps
from kvpool_server import logs
from kvpool_server.commands.support.daemon_settings import (
    master_settings_of,
    node_settings_of,
    shared_settings_of,
)
from kvpool_server.commands.support.flags import (
    Commands,
    add_flag,
    add_flags,
    add_tls_flags,
    add_transport_flags,
)
from kvpool_server.master.daemon import RunningMaster, running_master
from kvpool_server.node.daemon import NodeMasters, RunningNode, running_node
from kvpool_server.process import (
    raise_file_limit,
    shorten_collections,
    stop_event,
    watching_descriptors,
)
from kvpool_server.sizes import format_size

logger = logging.getLogger(__name__)

# The banner says whether the node has joined, so it waits for that. A lone master in the same
# process is sure to answer, however slow the host. Any other may be down.
_OWN_MASTER_JOIN_WAIT_S = 20.0
_JOIN_WAIT_S = 2.0
_JOIN_POLL_S = 0.01
_PARENT_POLL_S = 0.25


def add_to(commands: Commands) -> None:
    for name, has_master, has_node, text in (
        ("serve", True, True, "Run a master and a node in one process."),
        ("master", True, False, "Run a master: the index, space and eviction."),
        ("node", False, True, "Run a node: lend memory to a master."),
    ):
        parser = commands.add_parser(name, help=text, description=text)
        if has_master:
            add_flags(parser, MasterSettings)
        if has_node:
            add_flag(parser, "--master")
            add_flag(parser, "--advertise")
            add_flags(parser, NodeSettings)
            add_transport_flags(parser)
        add_tls_flags(parser)
        add_flags(parser, LogSettings)
        parser.add_argument("--parent-pid", type=int, help=argparse.SUPPRESS)
        parser.set_defaults(run=_run, has_master=has_master, has_node=has_node)


class _StopCondition:
    """Tells a daemon when to stop: at a signal, or once the process in --parent-pid has exited."""

    def __init__(self, parent_pid: int | None) -> None:
        self.event = stop_event()
        self._parent_pid = parent_pid

    async def is_met_within(self, wait_s: float) -> bool:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.event.wait(), wait_s)
        is_orphan = self._parent_pid is not None and self._parent_pid != os.getppid()
        return self.event.is_set() or is_orphan

    async def wait(self) -> None:
        while not await self.is_met_within(_PARENT_POLL_S):
            pass


def _run(options: argparse.Namespace) -> int:
    raise_file_limit()
    if options.has_master:
        shorten_collections()
    else:
        share_heaps()
    uvloop.run(_serve(options))
    return 0


async def _serve(options: argparse.Namespace) -> None:
    stop = _StopCondition(options.parent_pid)

    # Every setting is checked before anything starts.
    config: Config = options.sources
    shared = shared_settings_of(options)
    master_settings = master_settings_of(config, shared.tls) if options.has_master else None
    node_settings = node_settings_of(config, shared) if options.has_node else None

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(watching_descriptors())
        banner = []
        master = None
        masters = NodeMasters(shared.masters(), functools.partial(open_channel, tls=shared.tls))
        join_wait_s = _JOIN_WAIT_S
        if master_settings:
            master = await stack.enter_async_context(
                running_master(master_settings, shared.tls, options.has_node)
            )
            master.task.add_done_callback(lambda _: stop.event.set())
            banner = _master_banner(master, master_settings, shared.tls)
            masters = dataclasses.replace(masters, own=master.address)
            if node_settings and not _node_uses_master_setting(config, master_settings):
                masters = NodeMasters([master.local_address], master.dial, master.address, True)
                if master_settings.etcd:
                    logger.warning("without --master, this node lends only while its master leads")
                else:
                    join_wait_s = _OWN_MASTER_JOIN_WAIT_S

        async def finish_starting() -> None:
            if node_settings:
                is_embedded = options.parent_pid is not None
                node = await stack.enter_async_context(
                    running_node(node_settings, shared, masters, is_embedded)
                )
                for _ in range(round(join_wait_s / _JOIN_POLL_S)):
                    if node.is_lending():
                        break
                    await asyncio.sleep(_JOIN_POLL_S)
                banner.insert(0, _node_banner(node))
            logs.say(*banner)

        starting = asyncio.create_task(finish_starting())
        stopping = asyncio.create_task(stop.wait())
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        starting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await starting
        await stopping
        if master and master.task.done():
            master.task.result()  # Raises the error that stopped it.


def _node_uses_master_setting(config: Config, own_master: MasterSettings) -> bool:
    """Whether the node of `kvpool serve` dials the `master` setting, and not its own master.

    Without etcd, a `master` from a variable or a file is meant for this pool's clients.
    """
    source = config.get("master").source
    return source == "flag" or (source != "default" and bool(own_master.etcd))


def _node_banner(node: RunningNode) -> str:
    memory, *disks = node.descriptions
    size = format_size(memory.capacity_bytes)
    disk_size = format_size(sum(disk.capacity_bytes for disk in disks))
    more = f", and {disk_size} of disk" if disks else ""
    verb = "lends" if node.is_lending() else "is waiting for a master, to lend"
    return f"kvpool node {memory.name} {verb} {size} by shm and {memory.protocol}{more}"


def _master_banner(master: RunningMaster, settings: MasterSettings, tls: Tls) -> list[str]:
    """Return the lines that say where the master listens, and how to connect an engine to it."""
    dialled = master.address
    if is_wildcard(dialled.host):
        dialled = dialled._replace(host=socket.gethostname())
    extra_config = {"master": str(dialled)}
    if tls.cert:
        extra_config["tls_ca"] = "/path/to/ca.pem"
    if settings.tls_client_ca:
        extra_config |= {"tls_cert": "/path/to/engine.pem", "tls_key": "/path/to/engine.key"}
    vllm_config = {
        "kv_connector": "KVPoolConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra_config,
    }
    sglang_config = {
        "backend_name": "kvpool",
        "module_path": "kvpool_client.sglang",
        "class_name": "KVPoolStorage",
        "hicache_storage_pass_prefix_keys": True,
        **extra_config,
    }
    metrics_url = f"http://{master.metrics_address}/metrics"
    more = ', with every master of the pool in "master", comma-separated' if settings.etcd else ""
    return [
        f"kvpool master listens on {master.address}, with metrics at {metrics_url}",
        f"For SGLang, add this to 'sglang serve --model-path MODEL'{more}:",
        "  --enable-hierarchical-cache --hicache-storage-backend dynamic "
        f"--hicache-storage-backend-extra-config {shlex.quote(json.dumps(sglang_config))}",
        f"For vLLM, add this to 'vllm serve MODEL'{more}:",
        f"  --kv-transfer-config {shlex.quote(json.dumps(vllm_config))}",
    ]
