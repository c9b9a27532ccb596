"""The schema of kvpool's settings, as one dataclass for each kind of process that reads them.

A line here gives a setting its KVPOOL_ variable, its key in a file and its row in `kvpool config
check`. A daemon's setting also gets its flag, and the daemon gets the dataclass itself. Each
setting needs a row in docs/settings.md too.
"""

# ruff: noqa: RUF009  (_setting returns a dataclasses.field.)

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from kvpool_client._common.config import kinds
from kvpool_client._common.config.paths import split_folders
from kvpool_client._common.config.tls import File, Tls
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import DEFAULT_MASTER
from kvpool_client._common.system.address import Address, parse_addresses

PROTOCOLS = ("tcp", "rdma", "efa", "ascend", "engine-tcp")
EVICTIONS = ("lru", "adaptive")
DEFAULT_STAGING_BYTES = 64 << 20
Size = int | float | str
"""A size as the user typed it, such as 4096 or "4GB". Only the server package parses sizes."""


def _setting(kind: kinds.SettingKind, default: object, help: str) -> Any:
    metadata = {"kind": kind, "help": help}
    return dataclasses.field(default=default, repr=kind is not kinds.SECRET, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """The settings of an agent, and so of the connector. Daemons and commands share some."""

    master: str = _setting(kinds.ADDRESSES, DEFAULT_MASTER, "the master, or a comma-separated list")
    timeout_s: float = _setting(kinds.TIMEOUT, 2.0, "the longest wait for a master or node")
    shared_memory: bool = _setting(kinds.BOOLEAN, True, "false forces the network path")
    socket_dir: File | None = _setting(kinds.FOLDER, None, "the folder of this host's node sockets")
    protocol: str | None = _setting(kinds.choice(*PROTOCOLS), None, "the way between hosts")
    device_name: str = _setting(kinds.NICS, "", "NICs, comma-separated, or an NPU's number")
    global_segment_size: Size = _setting(kinds.SIZE, 0, "memory that each agent lends")
    local_buffer_size: Size = _setting(kinds.SIZE, DEFAULT_STAGING_BYTES, "the staging buffer")
    tls_ca: File | None = _setting(kinds.FILE, None, "the CA of the masters")
    tls_cert: File | None = _setting(kinds.FILE, None, "this process's own certificate")
    tls_key: File | None = _setting(kinds.FILE, None, "the key of that certificate")
    advertise: str | None = _setting(kinds.HOST, None, "the host that agents dial for this node")

    def __post_init__(self) -> None:
        self.tls.check()

    @property
    def tls(self) -> Tls:
        return Tls(self.tls_ca, self.tls_cert, self.tls_key)

    def masters(self) -> list[Address]:
        return parse_addresses("master", self.master)

    def typed_sizes(self) -> dict[str, str]:
        """Return the size settings as the user typed them, for the master to parse."""
        return {n: str(getattr(self, n)) for n in ("global_segment_size", "local_buffer_size")}

    def local_socket(self, socket_path: str) -> str | None:
        """Return this process's path to a node's Unix socket, or None if it cannot use that."""
        if not socket_path:
            return None
        if self.socket_dir:
            folder = os.path.abspath(self.socket_dir)
            socket_path = os.path.join(folder, os.path.basename(socket_path))
        is_usable = self.shared_memory and os.access(socket_path, os.W_OK)
        return socket_path if is_usable else None


@dataclass(frozen=True)
class _TenantSettings:
    """The settings that keep tenants' blocks apart, in both agents and connectors."""

    tenant_id: str = _setting(kinds.TENANT, "", "clients share only if it is equal")
    cache_prefix: str = _setting(kinds.NAME, "", "clients share only if it is equal")


@dataclass(frozen=True)
class AgentNamespace(_TenantSettings):
    """The settings that choose an Agent's namespace."""

    namespace: str = _setting(kinds.NAMESPACE, "default", "keeps equal keys apart")

    def fields(self) -> dict[str, str]:
        """Return the namespace's fields, of which its id is the digest."""
        tenancy = {"tenant_id": self.tenant_id, "cache_prefix": self.cache_prefix}
        return {"name": self.namespace} | {name: text for name, text in tenancy.items() if text}


@dataclass(frozen=True)
class ConnectorSettings(_TenantSettings):
    """The settings that the vLLM connector has in addition to those of an agent."""

    lookup_timeout_s: float = _setting(kinds.TIMEOUT, 0.5, "a request's wait for the master")
    weights_id: str = _setting(kinds.NAME, "", "names the weights, in place of their fingerprint")
    save_decode_cache: bool | None = _setting(kinds.BOOLEAN, None, "save generated tokens")
    trust_mm_uuids: bool = _setting(kinds.BOOLEAN, False, "believe that a UUID names one image")
    device_name_per_gpu: list[str] | None = _setting(kinds.NIC_LIST, None, "NICs by physical GPU")
    try_untested_vllm: bool = _setting(kinds.BOOLEAN, False, "use the pool on an untested vLLM")
    namespace_vllm: str = _setting(kinds.MINOR_VERSION, "", "share with this version of vLLM")

    def check_with(self, settings: Settings) -> None:
        """Raise ConfigError if these settings conflict with the agent's."""
        if self.device_name_per_gpu and settings.device_name:
            raise ConfigError("device_name_per_gpu replaces device_name. Give only one of them.")


@dataclass(frozen=True)
class MasterSettings:
    """The settings of a master, with sizes in bytes.

    kvpool_server/commands/support/daemon_settings.py builds and checks them.
    """

    listen: str = _setting(kinds.ADDRESS, DEFAULT_MASTER, "where gRPC listens")
    metrics_listen: str = _setting(kinds.ADDRESS, "127.0.0.1:7452", "where /metrics listens")
    eviction: str = _setting(kinds.choice(*EVICTIONS), "lru", "the eviction policy")
    etcd: str | None = _setting(kinds.LIST, None, "elect a leader through these endpoints")
    etcd_key: str = _setting(kinds.NAME, "/kvpool/leader", "the key that a pool's masters share")
    etcd_user: str | None = _setting(kinds.NAME, None, "the user as which it logs in to etcd")
    etcd_password: str | None = _setting(kinds.SECRET, None, "that user's password")
    etcd_password_file: str | None = _setting(kinds.FILE, None, "holds that user's password")
    etcd_tls_ca: str | None = _setting(kinds.FILE, None, "the CA of etcd")
    etcd_tls_cert: str | None = _setting(kinds.FILE, None, "the master's certificate for etcd")
    etcd_tls_key: str | None = _setting(kinds.FILE, None, "the key of that certificate")
    tls_client_ca: str | None = _setting(kinds.FILE, None, "admit only certificates that it signed")
    admin: str | None = _setting(kinds.LIST, None, "certificate names that may run the pool, or *")
    client_cap: int | None = _setting(kinds.SIZE, None, "the most unfinished writes of one client")
    namespace_cap: str | None = _setting(kinds.LIST, None, "each a SIZE or FIELD=VALUE:SIZE")
    default_ttl: float = _setting(
        kinds.LIFETIME, 0.0, "when a block expires if its request does not say"
    )
    retain_share: float = _setting(kinds.SHARE, 0.25, "the most of the pool that may be retained")

    def admins(self) -> frozenset[str]:
        return frozenset(self.admin.split(",") if self.admin else ())


@dataclass(frozen=True)
class NodeSettings:
    """The settings of a node, with sizes in bytes.

    kvpool_server/commands/support/daemon_settings.py builds and checks them. It also parses the
    default size, which is written here as the help shows it.
    """

    segment_size: int = _setting(kinds.SIZE, "1GB", "memory to lend")
    node_name: str | None = _setting(kinds.NODE_NAME, None, "its name, which no other node has")
    data_listen: str | None = _setting(kinds.ADDRESS, None, "where the data port listens")
    socket_user: str | None = _setting(kinds.NAME, None, "another owner for the node's socket")
    socket_group: str | None = _setting(kinds.NAME, None, "a group that may map the segment too")
    segment_dir: str | None = _setting(kinds.FOLDER, None, "tmpfs or hugetlbfs, to keep blocks")
    disk: str | None = _setting(kinds.FOLDERS, None, "a folder on each disk, comma-separated")
    disk_size: int | None = _setting(kinds.SIZE, None, "how much of each disk to lend")
    stop_timeout: float = _setting(kinds.DURATION, 20.0, "time to save memory to disk on SIGTERM")
    wipe_expired: bool = _setting(kinds.BOOLEAN, False, "overwrite the bytes of blocks that expire")
    numa_node: int | None = _setting(kinds.NUMBER, None, "the NUMA node of its memory and threads")
    health_listen: str | None = _setting(kinds.ADDRESS, None, "for a node's /healthz and /readyz")

    def disks(self) -> list[str]:
        return split_folders(self.disk) if self.disk else []


@dataclass(frozen=True)
class LogSettings:
    """The logging settings, which every daemon has."""

    log_format: str = _setting(kinds.choice("text", "json"), "text", "json writes an object a line")


def names_of(*groups: Any) -> list[str]:
    """Return the names of the settings in these dataclasses."""
    return [field.name for group in groups for field in dataclasses.fields(group)]


_GROUPS = (Settings, AgentNamespace, ConnectorSettings, MasterSettings, NodeSettings, LogSettings)
SCHEMA = {field.name: field for group in _GROUPS for field in dataclasses.fields(group)}
"""Every setting's dataclass field, by name. Its metadata has its "kind" and its "help"."""
