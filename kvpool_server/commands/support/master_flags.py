"""The flags of a master."""

import argparse

import grpc

from kvpool_client._common.config.settings import MasterFlags
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.rpc.tls import Tls, read_pem
from kvpool_client._common.system.address import parse_address
from kvpool_server.commands.support.flags import add_flags, tls_of
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.api.access import ANYONE
from kvpool_server.master.daemon import MasterSettings
from kvpool_server.master.leader.etcd import Etcd


def add_master_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, MasterFlags)


def master_settings(options: argparse.Namespace) -> MasterSettings:
    tls = tls_of(options)
    admins = frozenset(options.admin.split(",") if options.admin else ())
    if admins - {ANYONE} and not options.tls_client_ca:
        raise ConfigError("--admin names client certificates, so it needs --tls-client-ca.")
    if not options.etcd_key:
        raise ConfigError("--etcd-key is empty. Give a key such as /kvpool/leader.")
    return MasterSettings(
        address=parse_address("--listen", options.listen),
        metrics_address=parse_address("--metrics-listen", options.metrics_listen),
        eviction=options.eviction,
        caps=Caps.parse(options.client_cap, options.namespace_cap),
        etcd=Etcd(options.etcd, tls) if options.etcd else None,
        etcd_key=options.etcd_key,
        credentials=_credentials(tls, options.tls_client_ca),
        admins=admins,
    )


def _credentials(tls: Tls, client_ca: str | None) -> grpc.ServerCredentials | None:
    if not tls.cert:
        if client_ca:
            raise ConfigError("--tls-client-ca needs the master's own --tls-cert and --tls-key.")
        return None
    Tls(ca=client_ca).check()
    own = [(read_pem(tls.key), read_pem(tls.cert))]
    return grpc.ssl_server_credentials(own, read_pem(client_ca), bool(client_ca))
