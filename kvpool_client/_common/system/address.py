"""HOST:PORT as people type it."""

import ipaddress
import re
import socket
from typing import NamedTuple

from kvpool_client._common.errors import ConfigError

_ADDRESS = re.compile(r"(?:\[([0-9A-Za-z:.%]+)\]|([\w.-]+)):([0-9]{1,5})")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(setting: str, text: object) -> Address:
    match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
    if not match or int(match[3]) > 65535:
        raise ConfigError(
            f"{setting}={text!r} is not an address. Write HOST:PORT, such as 127.0.0.1:7451, "
            "pool.example:7451 or [::1]:7451."
        )
    return Address(match[1] or match[2], int(match[3]))


def parse_addresses(setting: str, text: object) -> list[Address]:
    items: list[object] = [*text.split(",")] if isinstance(text, str) else [text]
    return [parse_address(setting, item) for item in items]


def is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def resolve(address: Address) -> tuple[socket.AddressFamily, str]:
    """The family and numeric form of a host, IPv4 first. Raises OSError if it has none."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"{address.host!r} is not a host name") from error
    family, *_, place = min(found, key=lambda row: row[0])
    return family, str(place[0])


def local_host_towards(address: Address) -> str:
    """This host's address on the route to another. No packet is sent."""
    family, host = resolve(address)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, address.port))
        return str(probe.getsockname()[0])
