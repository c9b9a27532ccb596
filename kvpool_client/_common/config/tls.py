"""The TLS files with which a client connects to a master."""

import contextlib
import os
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from kvpool_client._common.errors import ConfigError

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """The paths of PEM files. TLS is on if any is given. Each new connection reads them again."""

    ca: File | None = None
    cert: File | None = None
    key: File | None = None

    def __bool__(self) -> bool:
        return bool(self.ca or self.cert or self.key)

    def check(self) -> None:
        """Raise ConfigError for a bad file, which gRPC would report only as a connect failure."""
        if bool(self.cert) != bool(self.key):
            raise ConfigError("a TLS certificate and its key go together. Give both, or neither.")
        if self:
            self.ssl_context()

    def ssl_context(self) -> ssl.SSLContext:
        """Load the files for Python's own TLS clients. Raises ConfigError if one is bad."""
        try:
            files = f"the TLS CA file {self.ca!r}"
            context = ssl.create_default_context(cafile=self.ca or None)
            if self.cert:
                files = f"the TLS certificate {self.cert!r} with the key {self.key!r}"
                context.load_cert_chain(self.cert, self.key, password="")
        except (OSError, TypeError, ValueError) as error:
            raise ConfigError(
                f"cannot load {files}: {error}. Give the paths of PEM files, the key unencrypted."
            ) from None
        return context

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*map(read_pem, (self.ca, self.key, self.cert)))


def read_pem(path: File | None) -> bytes | None:
    """Return a file's contents, or invalid PEM if it is now missing or empty.

    Invalid PEM fails the handshake, so callers handle it as they do a master that is down.
    """
    if not path:
        return None
    with contextlib.suppress(OSError):
        if pem := Path(path).read_bytes():  # gRPC aborts the process on an empty one.
            return pem
    return b"unreadable"
