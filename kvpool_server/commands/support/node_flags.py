"""The flags of a node."""

import argparse
import grp
import pwd
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvpool_client._common.config import kinds
from kvpool_client._common.config.settings import NodeFlags
from kvpool_client._common.config.sources import Config
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import (
    Address,
    is_wildcard,
    local_host_towards,
    parse_address,
)
from kvpool_client._common.transfer_engine.npu import parse_npu
from kvpool_server.commands.support.flags import add_flags, add_transport_flags, value_of
from kvpool_server.listening import listen
from kvpool_server.node.daemon import NodeSettings
from kvpool_server.node.serving.unix_server import SocketSettings, default_socket_dir


def add_node_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, NodeFlags)
    add_transport_flags(parser)


def segment_size_of(config: Config) -> tuple[int, str]:
    """With its source. A mooncake.json has only global_segment_size to say how much to lend."""
    name = "segment_size"
    if config.get(name).source == "default" and value_of(config, "global_segment_size"):
        name = "global_segment_size"
    return value_of(config, name), config.get(name).source


def check_node_flags(options: argparse.Namespace) -> None:
    """The checks that hold on any host."""
    if not options.segment_size:
        typed, _, label = options.sources.get("segment_size")
        raise ConfigError(
            f"{label}={typed!r} lends nothing. Give a size such as 4GB, or run 'kvpool master' "
            "alone."
        )
    if bool(options.disk) != bool(options.disk_size):
        raise ConfigError("--disk and a --disk-size above 0 go together. Give both, or neither.")
    if options.protocol == "ascend":
        parse_npu(options.device_name)


def node_settings(options: argparse.Namespace, master: Address) -> NodeSettings:
    check_node_flags(options)
    protocol = options.protocol or "tcp"
    # With no other word, the node is as reachable as its master is, and no more.
    if options.data_listen:
        data_address = parse_address("--data-listen", options.data_listen)
    elif options.advertise:
        data_address = _own_address(options.advertise)
    elif options.has_master:
        data_address = Address(master.host, 0)
    else:
        data_address = Address(_host_towards(master), 0)
    advertise = options.advertise or data_address.host
    if is_wildcard(advertise) and not options.has_master:
        advertise = _host_towards(master)
    if is_wildcard(advertise) and protocol != "tcp":
        raise ConfigError(f"--protocol {protocol} needs this host's address in --advertise.")
    return NodeSettings(
        size_bytes=segment_size_of(options.sources)[0],
        data_address=data_address,
        advertise=advertise,
        protocol=protocol,
        device_name=options.device_name,
        socket=SocketSettings(
            Path(options.socket_dir) if options.socket_dir else default_socket_dir(),
            _account("--socket-user", options.socket_user, pwd.getpwnam),
            _account("--socket-group", options.socket_group, grp.getgrnam),
        ),
        segment_dir=Path(options.segment_dir) if options.segment_dir else None,
        disk_dir=Path(options.disk) if options.disk else None,
        disk_bytes=options.disk_size or 0,
        numa_node=options.numa_node,
        stop_timeout_s=options.stop_timeout,
        health_address=options.health_listen
        and parse_address("--health-listen", options.health_listen),
    )


def _account(flag: str, text: str | None, look_up: Callable[[str], Any]) -> int | None:
    if not text or text.strip().isdigit():
        return kinds.NUMBER.read(flag, text) if text else None
    try:
        return int(look_up(text.strip())[2])
    except (KeyError, ValueError):
        raise ConfigError(f"{flag}={text!r} is not known on this host. Give its number.") from None


def _own_address(advertise: str) -> Address:
    try:
        listen("--advertise", address := Address(advertise, 0)).close()
    except ConfigError:
        raise ConfigError(
            f"--advertise {advertise} is not an address of this host. Correct it or, if it is "
            "forwarded here, say where the node listens with --data-listen."
        ) from None
    return address


def _host_towards(master: Address) -> str:
    try:
        return local_host_towards(master)
    except OSError as error:
        raise ConfigError(
            f"--master {master} has no route from here ({error}). Correct it, or name this "
            "node's own address with --advertise."
        ) from None
