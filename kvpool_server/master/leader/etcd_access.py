"""Reads the settings that say where etcd is, and how a master proves who it is there."""

import dataclasses
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvpool_client._common.config.settings import MasterSettings
from kvpool_client._common.config.tls import Tls
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import Address, parse_address


class EtcdEndpoint(NamedTuple):
    """One member of etcd, with the TLS files for it. They are empty for plain text."""

    address: Address
    tls: Tls


@dataclass(frozen=True)
class EtcdLogin:
    """A user of etcd, with its password or the file that holds it."""

    user: str
    password: str | None = dataclasses.field(default=None, repr=False)
    password_file: str | None = None

    def read_password(self) -> str:
        """The file is read each time, so that a new password needs no restart."""
        if not self.password_file:
            return self.password or ""
        try:
            password = Path(self.password_file).read_text("utf-8-sig").rstrip("\n")
        except OSError as error:
            problem = str(error.strerror)
        except UnicodeError:
            problem = "it is not UTF-8"
        else:
            if password:
                return password
            problem = "it is empty"
        raise ConfigError(
            f"cannot use --etcd-password-file {self.password_file}: {problem}. Name a file that "
            "holds only the password."
        )


def endpoints_of(settings: MasterSettings, pool_tls: Tls) -> list[EtcdEndpoint]:
    """Parse `etcd`. Without TLS files for etcd, an https:// endpoint uses those of the pool."""
    own_tls = Tls(settings.etcd_tls_ca, settings.etcd_tls_cert, settings.etcd_tls_key)
    own_tls.check()
    if "@" in (settings.etcd or ""):  # The error leaves the text out, since it has a password.
        raise ConfigError(
            "--etcd has a user in it. Give that in --etcd-user, and the password in "
            "--etcd-password-file or KVPOOL_ETCD_PASSWORD."
        )
    endpoints = []
    # Mooncake writes etcd://HOST:PORT;HOST:PORT.
    for text in re.findall(r"[^,;\s]+", settings.etcd or ""):
        match = re.fullmatch(r"(?:(https?|etcd)://)?([^/]*)/?", text)
        if not match:
            raise ConfigError(f"--etcd has {text!r}. Write HOST:PORT or https://HOST:PORT.")
        if own_tls and match[1] == "http":
            raise ConfigError(
                f"--etcd has {text!r}, which would not use the --etcd-tls files. Write https://."
            )
        tls = Tls()
        if own_tls or match[1] == "https":
            tls = own_tls or pool_tls
            tls = dataclasses.replace(tls, ca=tls.ca or _system_ca_file())
        endpoints.append(EtcdEndpoint(parse_address("--etcd", match[2]), tls))
    if not endpoints and (settings.etcd or own_tls or settings.etcd_user):
        raise ConfigError("--etcd names no endpoint. Write HOST:PORT, or drop the etcd settings.")
    return endpoints


def login_of(settings: MasterSettings) -> EtcdLogin | None:
    """Return None if the master has no user in etcd."""
    user, password, file = settings.etcd_user, settings.etcd_password, settings.etcd_password_file
    if not (user or password or file):
        return None
    if not user or ":" in user or bool(password) == bool(file):  # etcdctl takes USER:PASSWORD.
        raise ConfigError(
            "to log in to etcd, give the user's name alone in --etcd-user, and the password in "
            "either --etcd-password-file or KVPOOL_ETCD_PASSWORD."
        )
    login = EtcdLogin(user, password, file)
    login.read_password()
    return login


def _system_ca_file() -> str:
    """The CAs that this host trusts. gRPC would use a list of its own."""
    if path := ssl.get_default_verify_paths().cafile:
        return path
    raise ConfigError("this host has no file of trusted CAs. Name etcd's CA in --etcd-tls-ca.")
