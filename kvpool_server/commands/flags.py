"""Flags that several commands take."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from kvpool_client._contract import DEFAULT_MASTER
from kvpool_client._errors import ConfigError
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


def add_eviction_flag(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--eviction", "|".join(EVICTIONS), "lru", "the eviction policy")


def eviction_of(options: argparse.Namespace) -> str:
    """Checked here, since argparse does not check a default that came from the environment."""
    if options.eviction not in EVICTIONS:
        raise ConfigError(f"--eviction={options.eviction!r} is not one of {', '.join(EVICTIONS)}.")
    return str(options.eviction)
