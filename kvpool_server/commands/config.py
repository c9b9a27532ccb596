"""The command `kvpool config check`, which shows each setting's value and its source."""

import argparse
import json
from typing import Any

from kvpool_client._common.config import kinds
from kvpool_client._common.config.settings import (
    SCHEMA,
    ConnectorSettings,
    MasterSettings,
    NodeSettings,
    Settings,
)
from kvpool_client._common.config.sources import Config
from kvpool_server.commands.support.daemon_settings import (
    master_settings_of,
    node_settings_of,
    segment_size_of,
)
from kvpool_server.commands.support.flags import (
    Commands,
    add_client_flags,
    add_flag,
    add_flags,
    add_transport_flags,
    value_of,
)
from kvpool_server.commands.support.terminal import table
from kvpool_server.sizes import format_size


def add_to(commands: Commands) -> None:
    text = "Check settings, and show each value and where it came from."
    group = commands.add_parser("config", help=text, description=text)
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    parser = actions.add_parser("check", help=text, description=f"{text} It needs no master.")
    parser.add_argument(
        "config",
        metavar="FILE",
        nargs="?",
        default=argparse.SUPPRESS,
        help="the same as --config",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    add_client_flags(parser)
    add_flags(parser, MasterSettings)
    add_flag(parser, "--advertise")
    add_flags(parser, NodeSettings)
    add_transport_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    config = options.sources
    values = {name: _value_to_show(config, name) for name in SCHEMA}
    sources = {name: config.get(name).source for name in SCHEMA}
    values["segment_size"], sources["segment_size"] = segment_size_of(config)
    # Build the settings of every kind of process, for the errors that this raises.
    shared = config.build(Settings)
    config.build(ConnectorSettings).check_with(shared)
    master_settings_of(config, shared.tls)
    node_settings_of(config, shared)
    if options.json:
        print(json.dumps(values | {"sources": sources}, indent=2))
    else:
        rows = [(name, _format_value(name, values[name]), sources[name]) for name in SCHEMA]
        print("\n".join(table(("Setting", "Value", "From"), rows)).lstrip())
    return 0


def _value_to_show(config: Config, name: str) -> Any:
    value = value_of(config, name)
    return "(hidden)" if value and SCHEMA[name].metadata["kind"] is kinds.SECRET else value


def _format_value(name: str, value: Any) -> str:
    if value is None or value == "":
        return "-"
    if SCHEMA[name].metadata["kind"] is kinds.SIZE and value:
        return f"{value} ({format_size(value)})"
    return value if isinstance(value, str) else json.dumps(value)
