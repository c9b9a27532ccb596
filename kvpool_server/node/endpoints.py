"""Chooses where a node listens, from its settings and from what this host has."""

import contextlib
import grp
import os
import pwd
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvpool_client._common.config import kinds
from kvpool_client._common.config.settings import NodeSettings, Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import (
    Address,
    is_wildcard,
    local_host_towards,
    parse_address,
)
from kvpool_server.listening import listen
from kvpool_server.node.serving.unix_server import SocketAccess


@dataclass(frozen=True)
class NodeEndpoints:
    """The TCP address and the Unix sockets' folder at which agents reach a node."""

    data_address: Address  # Where the TCP port listens.
    advertised_host: str  # What agents dial. Empty: the host at which they reach the master.
    socket_dir: Path
    socket_access: SocketAccess


def choose_endpoints(
    settings: NodeSettings, shared: Settings, master: Address, is_master_in_process: bool
) -> NodeEndpoints:
    """Fill in the defaults that depend on this host, and refuse what cannot work on it."""
    # Unless a setting says otherwise, the node is as reachable as its master is, and no more.
    if settings.data_listen:
        data_address = parse_address("--data-listen", settings.data_listen)
    elif settings.advertise:
        data_address = _local_address(settings.advertise)
    elif is_master_in_process:
        data_address = Address(master.host, 0)
    else:
        data_address = Address(_host_towards(master), 0)

    host = settings.advertise or data_address.host
    if is_wildcard(host) and not is_master_in_process:
        host = _host_towards(master)
    if is_wildcard(host):
        if shared.protocol not in (None, "tcp"):
            raise ConfigError(
                f"--protocol {shared.protocol} needs this host's address in --advertise."
            )
        host = ""

    socket_dir = Path(shared.socket_dir) if shared.socket_dir else _default_socket_dir()
    access = SocketAccess(
        _account_id("--socket-user", settings.socket_user, lambda x: pwd.getpwnam(x).pw_uid),
        _account_id("--socket-group", settings.socket_group, lambda x: grp.getgrnam(x).gr_gid),
    )
    return NodeEndpoints(data_address, host, socket_dir, access)


def _local_address(advertise: str) -> Address:
    """Return any free port on the advertised host, after checking that it is this host."""
    address = Address(advertise, 0)
    try:
        listen("--advertise", address).close()
    except ConfigError:
        raise ConfigError(
            f"--advertise {advertise} is not an address of this host. Correct it or, if it is "
            "forwarded here, say where the node listens with --data-listen."
        ) from None
    return address


def _host_towards(master: Address) -> str:
    """Return this host's address on the route to the master."""
    try:
        return local_host_towards(master)
    except OSError as error:
        raise ConfigError(
            f"--master {master} has no route from here ({error}). Correct it, or name this "
            "node's own address with --advertise."
        ) from None


def _default_socket_dir() -> Path:
    folder = Path(f"/tmp/kvpool-{os.getuid()}")
    with contextlib.suppress(OSError):
        folder.mkdir(0o711)
    if folder.exists() and folder.lstat().st_uid != os.getuid():
        raise ConfigError(f"{folder} belongs to another user. Choose a folder with --socket-dir.")
    return folder


def _account_id(flag: str, text: str | None, id_of_name: Callable[[str], int]) -> int | None:
    """Return the id of a user or group that is given by its name or its number."""
    if not text:
        return None
    if text.strip().isdigit():
        return int(kinds.NUMBER.read(flag, text))
    try:
        return id_of_name(text.strip())
    except (KeyError, ValueError):
        raise ConfigError(f"{flag}={text!r} is not known on this host. Give its number.") from None
