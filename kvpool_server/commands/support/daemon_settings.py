"""Builds the settings of a master and of a node, and checks how they fit together.

A single value is checked by its kind, in kvpool_client/_common/config/kinds.py. Every check that
involves several is here. These checks hold on any host, so `kvpool config check` runs them too.
"""

import argparse
import dataclasses
import logging
import os
import re

from kvpool_client._common.config.settings import (
    MasterSettings,
    NodeSettings,
    Settings,
    names_of,
)
from kvpool_client._common.config.sources import Config
from kvpool_client._common.config.tls import Tls
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import is_another_hosts
from kvpool_client._common.transfer_engine.npu import parse_npu
from kvpool_server.commands.support.flags import build_settings, value_of
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.api.access import ANYONE
from kvpool_server.master.leader.etcd_access import endpoints_of, login_of

logger = logging.getLogger(__name__)

_MIN_BARE_DISK_BYTES = 1 << 20


def shared_settings_of(options: argparse.Namespace) -> Settings:
    """Return the settings that a daemon has in common with agents, such as TLS.

    Only those for which the command has a flag are read, so a bad value that is meant for agents
    alone does not stop a daemon.
    """
    names = [name for name in names_of(Settings) if name in options.setting_names]
    settings = build_settings(options.sources, Settings, names)
    if (
        settings.advertise
        and "local_hostname" in options.sources.get("advertise").label.lower()
        and is_another_hosts(settings.advertise)  # Many hosts may share one mooncake.json.
    ):
        logger.warning("local_hostname is ignored, since it is not an address of this host")
        return dataclasses.replace(settings, advertise=None)
    return settings


def master_settings_of(config: Config, tls: Tls) -> MasterSettings:
    settings = build_settings(config, MasterSettings)
    if settings.admins() - {ANYONE} and not settings.tls_client_ca:
        raise ConfigError("--admin names client certificates, so it needs --tls-client-ca.")
    if not settings.etcd_key:
        raise ConfigError("--etcd-key is empty. Give a key such as /kvpool/leader.")
    # These three raise ConfigError for text that the master could not parse.
    Caps.parse(settings.client_cap, settings.namespace_cap)
    endpoints_of(settings, tls)
    login_of(settings)
    if settings.tls_client_ca and not tls.cert:
        raise ConfigError("--tls-client-ca needs the master's own --tls-cert and --tls-key.")
    Tls(ca=settings.tls_client_ca).check()
    return settings


def node_settings_of(config: Config, shared: Settings) -> NodeSettings:
    settings = build_settings(config, NodeSettings)
    if not settings.segment_size:
        typed, _, label = config.get("segment_size")
        raise ConfigError(
            f"{label}={typed!r} lends nothing. Give a size such as 4GB, or run 'kvpool master' "
            "alone."
        )
    if bool(settings.disk) != bool(settings.disk_size):
        raise ConfigError("--disk and a --disk-size above 0 go together. Give both, or neither.")
    typed, _, label = config.get("disk_size")
    # LMCache's sizes are numbers of GB with no unit, and a disk's can be in the thousands.
    if 0 < (settings.disk_size or 0) < _MIN_BARE_DISK_BYTES and re.fullmatch(r"[\d.\s]+", typed):
        raise ConfigError(f"{label}={typed!r} is a number of bytes. Did you mean {typed}GB?")
    if len({*map(os.path.realpath, settings.disks())}) < len(settings.disks()):
        raise ConfigError("--disk names one folder twice. Give one folder for each disk.")
    if shared.protocol == "ascend":
        parse_npu(shared.device_name)  # Raises ConfigError unless it is an NPU's number.
    size_bytes, _ = segment_size_of(config)
    return dataclasses.replace(settings, segment_size=size_bytes)


def segment_size_of(config: Config) -> tuple[int, str]:
    """Return the bytes of memory that a node lends, and the source of that value.

    If segment_size is not given, global_segment_size takes its place, since a mooncake.json has
    no other key for how much to lend.
    """
    name = "segment_size"
    if config.get(name).source == "default" and value_of(config, "global_segment_size"):
        name = "global_segment_size"
    return value_of(config, name), config.get(name).source
