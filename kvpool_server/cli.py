"""The `kvpool` command."""

import argparse
import importlib.metadata
import logging
import os
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Read when grpc is imported.
    from kvpool_client import ConfigError, PoolUnavailable
    from kvpool_server.commands import admin, daemons, demo, replay, route, status

    parser = argparse.ArgumentParser(prog="kvpool", description="A KV-cache pool for LLM serving.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("kvpool"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (daemons, route, status, admin, replay, demo):
        module.add_to(commands)
    options = parser.parse_args(arguments)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        return int(options.run(options))
    except (ConfigError, PoolUnavailable) as error:
        print(f"kvpool: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
