"""Finds the addresses at which a pool's other hosts cannot reach a daemon. It sends nothing."""

import contextlib
import ipaddress
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from kvpool_client._common.system.address import Address, resolve

_Ip = ipaddress.IPv4Address | ipaddress.IPv6Address

# The names that Docker, Podman, libvirt and LXC give to bridges that only their own host reaches.
_BRIDGE = re.compile(r"docker\d+|br-[0-9a-f]{12}|(cni-)?podman\d+|virbr\d+|lx[cd]br\d+")
_DOCKER_DEFAULT = ipaddress.ip_network("172.17.0.0/16")
# A file that marks a container, and the range from which its runtime takes bridges' addresses.
_CONTAINER_RANGES = {
    "/.dockerenv": ipaddress.ip_network("172.16.0.0/12"),
    "/run/.containerenv": ipaddress.ip_network("10.88.0.0/15"),
}
_TCP_LISTEN = "0A"


def ip_of(host: str) -> _Ip | None:
    """The address that a host name or a numeric host stands for here, or None if it has none."""
    try:
        return ipaddress.ip_address(resolve(Address(host, 0))[1])
    except OSError:
        return None


def is_local_only(host: str) -> bool:
    """Whether the host is a loopback address, or a name of one."""
    ip = ip_of(host)
    return ip is not None and ip.is_loopback


def why_unreachable(host: str, peer: _Ip | None = None) -> str | None:
    """Say why other hosts cannot dial `host`, in words that follow its name. None if they may.

    `peer` is another member of the pool. If that is a container on the same bridge, the whole pool
    is taken to be on that bridge.
    """
    ip = ip_of(host)
    if ip is None:
        return "does not resolve"
    verb = "is" if host == str(ip) else f"resolves here to {ip},"
    if ip.is_loopback:
        return f"{verb} a loopback address"
    if ip.is_link_local:
        return f"{verb} a link-local address"
    bridge = _bridge_of(ip)
    if bridge and not (peer and peer in bridge and peer != bridge.network_address + 1):
        return f"{verb} an address on a container bridge"
    return None


def listens_everywhere(port: int) -> bool:
    """Whether a TCP socket of this host listens at this port on every interface."""
    return any(
        row[3] == _TCP_LISTEN and re.fullmatch(f"0+:{port:04X}", row[1])
        for name in ("tcp", "tcp6")
        for row in _kernel_table(name)
    )


def _bridge_of(ip: _Ip) -> ipaddress.IPv4Network | None:
    """The subnet of the container bridge that this address is on, if it is on one."""
    for interface, destination, *_, mask, _, _, _ in _kernel_table("route"):
        start, netmask = (_ipv4_of(text) for text in (destination, mask))
        subnet = ipaddress.IPv4Network(f"{start}/{netmask}")
        if subnet.prefixlen and ip in subnet:
            ranges = [range_ for file, range_ in _CONTAINER_RANGES.items() if Path(file).exists()]
            in_range = subnet == _DOCKER_DEFAULT or any(ip in range_ for range_ in ranges)
            if in_range or _BRIDGE.fullmatch(interface):
                return subnet
    return None


def _ipv4_of(hexadecimal: str) -> ipaddress.IPv4Address:
    return ipaddress.IPv4Address(int(hexadecimal, 16).to_bytes(4, sys.byteorder))


def _kernel_table(name: str) -> Iterator[list[str]]:
    """Yield the rows of a table in /proc/net. A host without IPv6 lacks some tables."""
    with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{name}") as table:
        next(table, None)
        yield from map(str.split, table)
