"""Gives a node a name that outlasts a restart, and that no other live node has."""

import contextlib
import errno
import hashlib
import itertools
import os
import socket
from collections.abc import Iterator

from kvpool_client._common.config.settings import NodeSettings, Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import Address


@contextlib.contextmanager
def claimed_name(
    settings: NodeSettings, shared: Settings, host: str, port: int, is_embedded: bool = False
) -> Iterator[str]:
    """Hold the node's name. `port` is the data port if a setting fixes it, and otherwise 0.

    A claim is a socket in Linux's abstract namespace. Like an IP address, it belongs to a network
    namespace, whatever the user or the container. The kernel frees it however the node ends.
    """
    with socket.socket(socket.AF_UNIX) as claim:
        if settings.node_name:
            masters = sorted(shared.masters())
            if not _try_claim(claim, settings.node_name, masters):
                raise ConfigError(
                    f"another node on this host is named {settings.node_name!r}. Give each its own "
                    "--node-name, or none."
                )
            yield settings.node_name
            return
        first = _default_name(settings, shared, host or socket.gethostname(), port, is_embedded)
        names = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
        yield next(name for name in names if _try_claim(claim, name))


def _default_name(
    settings: NodeSettings, shared: Settings, host: str, port: int, is_embedded: bool
) -> str:
    """Return HOST:PORT for a fixed port, and otherwise HOST:KIND-DIGEST.

    The digest covers what tells a host's nodes apart, so that their names do not depend on the
    order in which they start. It has the host's name too, since two hosts can each have the same
    loopback or bridge address.
    """
    if port:
        return str(Address(host, port))
    folders = [shared.socket_dir, settings.segment_dir, *settings.disks()]
    digest = _digest(
        socket.gethostname(),
        sorted(os.path.abspath(folder) for folder in folders if folder),
        settings.health_listen,
        shared.device_name,
    )
    kind = "embedded" if is_embedded else "node"
    if settings.numa_node is not None:
        kind = f"numa{settings.numa_node}"
    return f"{str(Address(host, 0)).removesuffix(':0')}:{kind}-{digest[:6]}"


def _try_claim(claim: socket.socket, *parts: object) -> bool:
    try:
        claim.bind(f"\0kvpool-node-{_digest(*parts)}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
