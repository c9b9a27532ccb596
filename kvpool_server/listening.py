"""Opens listening sockets, with errors that say what to change."""

import errno
import socket

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import Address, resolve


def listen(setting: str, address: Address) -> socket.socket:
    """Return a TCP socket that listens at `address`. An error names `setting` as the cause."""
    try:
        family, host = resolve(address)
        return socket.create_server(
            (host, address.port), family=family, backlog=1024, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            fix = "the port is already in use. Stop what is using it, or choose another"
        else:
            fix = f"{error}. Choose an address of this host, and a port above 1023"
        raise ConfigError(f"cannot listen on {setting} {address}: {fix}.") from None
