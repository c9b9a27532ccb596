"""The entry point of `kvpool`. It runs a subcommand, and turns errors into exit codes."""

import argparse
import errno
import importlib.metadata
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from kvpool_server import logs

_EPILOG = (
    "A setting comes from its flag, else its KVPOOL_ variable, else the --config file. A command "
    "exits with 0 if it did its work, 1 if the pool or a check failed, and 2 for a mistake in its "
    "arguments or settings. 'kvpool COMMAND --help' says more."
)


class _StrictParser(argparse.ArgumentParser):
    """An argument parser that refuses abbreviated flags: a new flag could make one ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        """Refuses an unknown flag here, so that the usage shown is the command's own."""
        parsed, unknown = super().parse_known_args(*arguments, **options)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return parsed, unknown


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Read when grpc is imported.
    from kvpool_client._common.errors import ConfigError, PoolUnavailable

    parser = make_parser()
    arguments = sys.argv[1:] if arguments is None else arguments
    for argument in arguments:
        if argument.encode(errors="replace").decode() != argument:
            parser.error(f"{argument!a} is not UTF-8")
    if not arguments:
        parser.exit(2, parser.format_help())
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a name's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _read_settings(options)
        code = int(options.run(options))
        # Flush with print, since sys.stdout is None if it was closed at the start.
        print(end="", flush=True)
        return code
    except (ConfigError, PoolUnavailable) as error:
        logs.say(f"kvpool: {error}", is_error=True)
        return 2 if isinstance(error, ConfigError) else 1
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would flush again at exit.
        if error.errno == errno.EPIPE:  # As in `kvpool status | head -1`.
            return 128 + signal.SIGPIPE
        logs.say(f"kvpool: cannot write: {error}. Free some space, then try again.", is_error=True)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def make_parser() -> argparse.ArgumentParser:
    # Imported here, so that `main` can set GRPC_VERBOSITY before they import grpc.
    from kvpool_server.commands import (
        capture,
        config,
        daemons,
        demo,
        doctor,
        explain,
        plan,
        replay,
        route,
        status,
    )
    from kvpool_server.commands.admin import drain, forget, ls, pause, pin, purge, quota

    parser: argparse.ArgumentParser = _StrictParser(prog="kvpool")
    parser.description = "A KV-cache pool for LLM serving."
    parser.epilog = _EPILOG
    parser.add_argument("--version", action="version", version=importlib.metadata.version("kvpool"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    admin = (ls, pause, drain, forget, purge, pin, quota)
    sizing = (capture, plan, replay)
    for module in (daemons, route, status, doctor, config, explain, *admin, *sizing, demo):
        module.add_to(commands)
    return parser


def _read_settings(options: argparse.Namespace) -> None:
    """Start logging, check the command's settings, and put their Config in `options.sources`.

    Logging starts first, so that a mistake in another setting is reported in the chosen format.
    """
    from kvpool_server.commands.support.flags import check_values, config_of

    if "setting_names" in options:
        config = config_of(options)
        has_log_format = "log_format" in options.setting_names
        logs.start(config.get("log_format").value if has_log_format else "text")
        config.log_notices()
        check_values(config, options.setting_names)
        options.sources = config
