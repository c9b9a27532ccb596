"""Parses and resolves network addresses that are written as HOST:PORT."""

import errno
import ipaddress
import re
import socket
from typing import NamedTuple

from kvpool_client._common.errors import ConfigError

_ADDRESS = re.compile(r"(?:\[([0-9A-Za-z:.%]+)\]|([\w.-]+)):([0-9]{1,5})")


class Address(NamedTuple):
    """A host name or IP address, and a port. An IPv6 host is held without its brackets."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(setting: str, text: object) -> Address:
    """Parse HOST:PORT. `setting` is the name that a ConfigError gives for it."""
    match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
    if not match or int(match[3]) > 65535:
        raise ConfigError(
            f"{setting}={text!r} is not an address. Write HOST:PORT, such as 127.0.0.1:7451, "
            "pool.example:7451 or [::1]:7451."
        )
    return Address(match[1] or match[2], int(match[3]))


def parse_addresses(setting: str, text: object) -> list[Address]:
    """Parse a comma-separated list of HOST:PORT."""
    items: list[object] = [*text.split(",")] if isinstance(text, str) else [text]
    return [parse_address(setting, item) for item in items]


def is_wildcard(host: str) -> bool:
    """Whether the host is 0.0.0.0 or ::, which mean every interface."""
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    """Whether the host is a numeric loopback address. Names are not resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def resolve_all(address: Address) -> list[tuple[socket.AddressFamily, str]]:
    """The family and numeric form of each address of a host, IPv4 first. Raises OSError if none."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"{address.host!r} is not a host name") from error
    return [(row[0], str(row[4][0])) for row in sorted(found, key=lambda row: row[0])]


def resolve(address: Address) -> tuple[socket.AddressFamily, str]:
    """The first of `resolve_all`."""
    return resolve_all(address)[0]


def local_host_towards(address: Address) -> str:
    """The local IP address from which this host would reach `address`. No packet is sent."""
    family, host = resolve(address)
    with socket.socket(family, socket.SOCK_DGRAM) as udp:
        udp.connect((host, address.port))
        return str(udp.getsockname()[0])


def is_another_hosts(host: str) -> bool:
    """Whether a name or an IP address is known not to be this host's. It may wait for DNS."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        return getattr(error, "errno", None) == errno.EADDRNOTAVAIL
    return False
