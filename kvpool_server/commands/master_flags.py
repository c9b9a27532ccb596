"""The flags of a master."""

import argparse

import grpc

from kvpool_client._address import parse_address
from kvpool_client._contract import DEFAULT_MASTER
from kvpool_client._errors import ConfigError
from kvpool_client._tls import Tls, read_pem
from kvpool_server.commands.flags import add_eviction_flag, add_flag, eviction_of, tls_of
from kvpool_server.master.access import ANYONE
from kvpool_server.master.caps import Caps
from kvpool_server.master.daemon import MasterSettings
from kvpool_server.master.etcd import Etcd


def add_master_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--listen", "H:P", DEFAULT_MASTER, "where gRPC listens")
    add_flag(parser, "--metrics-listen", "H:P", "127.0.0.1:7452", "where /metrics listens")
    add_eviction_flag(parser)
    add_flag(parser, "--etcd", "ENDPOINTS", None, "elect a leader through these, comma-separated")
    add_flag(parser, "--etcd-key", "KEY", "/kvpool/leader", "the key that a pool's masters share")
    add_flag(parser, "--tls-client-ca", "FILE", None, "admit only certificates that it signed")
    add_flag(parser, "--admin", "NAMES", None, "certificate names that may purge and drain, or *")
    add_flag(parser, "--client-cap", "SIZE", None, "the most unfinished writes of one client")
    add_flag(parser, "--namespace-cap", "CAPS", None, "SIZE or FIELD=VALUE:SIZE, comma-separated")


def master_settings(options: argparse.Namespace) -> MasterSettings:
    tls = tls_of(options)
    admins = frozenset(filter(None, map(str.strip, (options.admin or "").split(","))))
    if admins - {ANYONE} and not options.tls_client_ca:
        raise ConfigError("--admin names client certificates, so it needs --tls-client-ca.")
    if not options.etcd_key:
        raise ConfigError("--etcd-key is empty. Give a key such as /kvpool/leader.")
    return MasterSettings(
        address=parse_address("--listen", options.listen),
        metrics_address=parse_address("--metrics-listen", options.metrics_listen),
        eviction=eviction_of(options),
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
