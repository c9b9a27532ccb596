"""The check that a caller is an admin, who may purge, drain, forget and pause."""

import urllib.parse
from collections.abc import Collection
from typing import Any

from kvpool_client._common.system.address import is_loopback

ANYONE = "*"


class NotAdmin(Exception):
    """The caller may not use an admin's command."""


def peer_host(context: Any) -> str:
    """The address from which a gRPC call came, without its port."""
    peer = urllib.parse.unquote(context.peer())  # Such as ipv6:[::1]:4000.
    return peer.partition(":")[2].rpartition(":")[0].strip("[]")


def check_admin(context: Any, admins: Collection[str]) -> None:
    """Raise NotAdmin unless the caller of this gRPC call is an admin.

    `admins` are names in client certificates. If there are none, callers on loopback are admins.
    """
    if ANYONE in admins:
        return
    if not admins:
        if not is_loopback(peer_host(context)):
            raise NotAdmin(
                "only callers on the master's own host are admins. Run this there against "
                "127.0.0.1, or name the admins with the master's --admin."
            )
        return
    identity = context.auth_context()
    fields = ("x509_common_name", "x509_subject_alternative_name")
    names = [name.decode(errors="replace") for field in fields for name in identity.get(field, ())]
    if not any(name in admins for name in names):
        raise NotAdmin(
            f"the certificate's names {sorted({*names})} are not in the master's --admin. Give an "
            "admin's certificate with --tls-cert and --tls-key."
        )
