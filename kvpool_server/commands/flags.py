"""Flags that several commands take."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from kvpool_client._contract import DEFAULT_MASTER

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
