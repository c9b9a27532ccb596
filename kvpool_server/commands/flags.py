"""Flags that several commands take."""

import argparse
import contextlib
import os
from typing import TYPE_CHECKING, Any

from kvpool_client._contract import DEFAULT_MASTER
from kvpool_client._errors import ConfigError
from kvpool_client._master import MasterClient
from kvpool_client._settings import Settings
from kvpool_client._tls import Tls
from kvpool_server.master.core import EVICTIONS

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = Any


def add_flag(
    parser: argparse.ArgumentParser, flag: str, metavar: str, default: str | None, help: str
) -> None:
    """A flag whose default comes from its KVPOOL_ variable, if that is set."""
    variable = "KVPOOL_" + flag.removeprefix("--").replace("-", "_").upper()
    shown = f"default {default}; " if default else ""
    parser.add_argument(
        flag,
        metavar=metavar,
        default=os.environ.get(variable) or default,
        help=f"{help} ({shown}also {variable})",
    )


def add_master_flag(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--master", "H:P", DEFAULT_MASTER, "the master, or a comma-separated list")


def add_tls_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--tls-ca", "FILE", None, "who signed the masters' certificates, and etcd's")
    add_flag(parser, "--tls-cert", "FILE", None, "this process's own certificate")
    add_flag(parser, "--tls-key", "FILE", None, "the key of --tls-cert")


def tls_of(options: argparse.Namespace) -> Tls:
    tls = Tls(options.tls_ca, options.tls_cert, options.tls_key)
    tls.check()
    return tls


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    add_master_flag(parser)
    add_tls_flags(parser)


def settings_of(options: argparse.Namespace) -> Settings:
    tls = {f"tls_{name}": file for name, file in vars(tls_of(options)).items()}
    return Settings(options.master, **tls)


def connect(options: argparse.Namespace) -> contextlib.closing[MasterClient]:
    return contextlib.closing(MasterClient(settings_of(options)))


def seconds_of(flag: str, text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text.strip().removesuffix("s"))) <= 86400:
            return seconds
    raise ConfigError(f"{flag}={text!r} must be a number of seconds, from 0 to 86400.")


def add_eviction_flag(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--eviction", "|".join(EVICTIONS), "lru", "the eviction policy")


def eviction_of(options: argparse.Namespace) -> str:
    """Checked here, since argparse does not check a default that came from the environment."""
    if options.eviction not in EVICTIONS:
        raise ConfigError(f"--eviction={options.eviction!r} is not one of {', '.join(EVICTIONS)}.")
    return str(options.eviction)
