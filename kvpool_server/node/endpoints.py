"""Chooses where a node listens, from its settings and from what this host has."""

import contextlib
import grp
import os
import pwd
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvpool_client._common.config import kinds
from kvpool_client._common.config.settings import NodeSettings, Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import (
    Address,
    is_loopback,
    is_wildcard,
    local_host_towards,
    parse_address,
)
from kvpool_server import reachability
from kvpool_server.listening import listen
from kvpool_server.node.serving.unix_server import SocketAccess


@dataclass(frozen=True)
class NodeEndpoints:
    """The TCP address and the Unix sockets' folder at which agents reach a node."""

    data_address: Address  # Where the TCP port listens.
    advertised_host: str  # What agents dial. Empty: the host at which they reach the master.
    socket_dir: Path
    socket_access: SocketAccess


class AddressNotKnownYet(Exception):
    """A name does not resolve, or no master has a route. Either may change at any moment."""


def choose_endpoints(
    settings: NodeSettings, shared: Settings, masters: list[Address], own_master: Address | None
) -> NodeEndpoints:
    """Fill in the defaults that depend on this host, and refuse what cannot work on it.

    `own_master` is where a master in this process listens. `masters` is empty if the node lends
    only to that one. It may wait for DNS, and raises AddressNotKnownYet if it is worth a retry.
    """
    if shared.advertise in [name for _, name in socket.if_nameindex()]:
        raise ConfigError(
            f"--advertise {shared.advertise} is the name of a NIC. Give that NIC's address, which "
            "'ip address' shows."
        )
    # Unless a setting says otherwise, the node is as reachable as its master is, and no more.
    if settings.data_listen:
        data_address = parse_address("--data-listen", settings.data_listen)
        _check_resolves("--data-listen", data_address.host)
    elif shared.advertise:
        data_address = _local_address(shared.advertise)
    elif own_master:
        data_address = Address(own_master.host, 0)
    else:
        data_address = Address(_host_towards(masters), 0)

    host = shared.advertise or data_address.host
    if is_wildcard(host) and masters:
        host = _host_towards(masters)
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


def address_warning(endpoints: NodeEndpoints, masters: list[Address]) -> str | None:
    """Say why agents on other hosts cannot reach this node, if they can reach its master."""
    master = next(filter(_is_open_to_other_hosts, masters), None)
    if master is None:
        return None
    host, listen_host = endpoints.advertised_host, endpoints.data_address.host
    if cause := host and reachability.why_unreachable(host, reachability.ip_of(master.host)):
        return (
            f"agents on other hosts will not reach this node: it advertises {host}, which {cause}. "
            "Give an address that they can dial in --advertise, or in KVPOOL_ADVERTISE for an "
            "engine. In a container, use the host's network, or publish the port of --data-listen."
        )
    if reachability.is_local_only(listen_host):
        return (
            f"agents on other hosts will not reach this node: it advertises {host}, but listens "
            f"only on {listen_host}. Give --data-listen an address that they can dial, or 0.0.0.0."
        )
    return None


def _is_open_to_other_hosts(master: Address) -> bool:
    ip = reachability.ip_of(master.host)
    return ip is not None and (not ip.is_loopback or reachability.listens_everywhere(master.port))


def _check_resolves(flag: str, host: str) -> None:
    if reachability.ip_of(host) is None:
        raise AddressNotKnownYet(f"{flag} {host} does not resolve. Correct it if it never will")


def _local_address(advertise: str) -> Address:
    """Return any free port on the advertised host, after checking that it is this host."""
    _check_resolves("--advertise", advertise)
    address = Address(advertise, 0)
    try:
        listen("--advertise", address).close()
    except ConfigError:
        raise ConfigError(
            f"--advertise {advertise} is not an address of this host. Correct it or, if it is "
            "forwarded here, say where the node listens with --data-listen."
        ) from None
    return address


def _host_towards(masters: list[Address]) -> str:
    """Return this host's address on the route to a master. Loopback is the last choice."""
    loopback, failures = None, []
    for master in masters:
        try:
            host = local_host_towards(master)
        except OSError as error:
            failures.append(f"{master} ({error.strerror or error})")
            continue
        if not is_loopback(host):
            return host
        loopback = loopback or host
    if loopback:
        return loopback
    raise AddressNotKnownYet(
        f"there is no route to a master at {' or '.join(failures)}. Correct --master if there "
        "never will be"
    )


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
