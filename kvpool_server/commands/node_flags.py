"""The flags of a node."""

import argparse
import grp
import pwd
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvpool_client._address import Address, is_wildcard, local_host_towards, parse_address
from kvpool_client._errors import ConfigError
from kvpool_client._settings import PROTOCOLS
from kvpool_server.commands.flags import add_flag, seconds_of
from kvpool_server.master.sizes import parse_size
from kvpool_server.node.daemon import NodeSettings
from kvpool_server.node.unix_server import SocketSettings, default_socket_dir


def add_node_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--segment-size", "SIZE", "1GB", "memory to lend")
    add_flag(parser, "--protocol", "NAME", "tcp", f"for other hosts: {', '.join(PROTOCOLS)}")
    add_flag(parser, "--device-name", "NICS", "", "RDMA devices, comma-separated; all if not given")
    add_flag(parser, "--advertise", "HOST", None, "the host that agents dial for this node")
    add_flag(parser, "--data-listen", "H:P", None, "where the data port listens, if not there")
    add_flag(parser, "--socket-dir", "DIR", None, "the folder shared with agents on this host")
    add_flag(parser, "--socket-user", "USER", None, "who may map the segment, if not this user")
    add_flag(parser, "--socket-group", "GROUP", None, "a group that may map the segment too")
    add_flag(parser, "--segment-dir", "DIR", None, "tmpfs or hugetlbfs, where blocks outlive it")
    add_flag(parser, "--disk", "DIR", None, "a folder for the disk tier")
    add_flag(parser, "--disk-size", "SIZE", None, "disk to lend")
    add_flag(parser, "--stop-timeout", "SECONDS", "20", "time to save memory to disk on SIGTERM")
    add_flag(parser, "--numa-node", "N", None, "the NUMA node of its memory and threads")


def node_settings(options: argparse.Namespace, master: Address) -> NodeSettings:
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
    disk_bytes = parse_size("--disk-size", options.disk_size or 0)
    if bool(options.disk) != bool(disk_bytes):
        raise ConfigError("--disk and a --disk-size above 0 go together. Give both, or neither.")
    return NodeSettings(
        size_bytes=size_bytes,
        data_address=data_address,
        advertise=advertise,
        protocol=options.protocol,
        device_name=options.device_name,
        socket=SocketSettings(
            Path(options.socket_dir) if options.socket_dir else default_socket_dir(),
            _account("--socket-user", options.socket_user, pwd.getpwnam),
            _account("--socket-group", options.socket_group, grp.getgrnam),
        ),
        segment_dir=Path(options.segment_dir) if options.segment_dir else None,
        disk_dir=Path(options.disk) if options.disk else None,
        disk_bytes=disk_bytes,
        numa_node=_number("--numa-node", options.numa_node) if options.numa_node else None,
        stop_timeout_s=seconds_of("--stop-timeout", options.stop_timeout),
    )


def _number(flag: str, text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,10}\s*", text) or int(text) >= (1 << 32) - 1:
        raise ConfigError(f"{flag}={text!r} must be a whole number, 0 or more.")
    return int(text)


def _account(flag: str, text: str | None, look_up: Callable[[str], Any]) -> int | None:
    if not text or text.strip().isdigit():
        return _number(flag, text) if text else None
    try:
        return int(look_up(text.strip())[2])
    except (KeyError, ValueError):
        raise ConfigError(f"{flag}={text!r} is not known on this host. Give its number.") from None


def _host_towards(master: Address) -> str:
    try:
        return local_host_towards(master)
    except OSError as error:
        raise ConfigError(
            f"--master {master} has no route from here ({error}). Correct it, or name this "
            "node's own address with --advertise."
        ) from None
