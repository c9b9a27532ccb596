"""The `kvpool route` command: its flags, and the start of the router."""

import argparse
import dataclasses

import uvloop

from kvpool_client._common.config.settings import LogSettings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import Address, parse_address
from kvpool_server import logs
from kvpool_server.commands.support.flags import (
    Commands,
    add_client_flags,
    add_flags,
    seconds_of,
    settings_of,
)
from kvpool_server.listening import listen
from kvpool_server.process import raise_file_limit, stop_event, watching_descriptors


def add_to(commands: Commands) -> None:
    text = "Run a proxy for the OpenAI and Anthropic APIs that sends each prompt where its KV is."
    parser = commands.add_parser("route", help=text, description=text)
    add_client_flags(parser)
    add_flags(parser, LogSettings)
    parser.add_argument(
        "--listen",
        metavar="H:P",
        default="127.0.0.1:7450",
        help="where clients connect (default %(default)s)",
    )
    parser.add_argument(
        "--engine",
        metavar="URL",
        action="append",
        required=True,
        help="a vLLM server that answers requests; give one for each. dns+http://NAME:PORT "
        "means one at each address of NAME, and file:PATH those in a file, as they come and go",
    )
    parser.add_argument(
        "--prefill",
        metavar="URL",
        action="append",
        default=[],
        help="a vLLM server that only prefills, and hands over through the pool; it takes the "
        "same forms as --engine",
    )
    parser.add_argument(
        "--engine-timeout",
        metavar="SECONDS",
        default="20",
        help="how long an engine may be silent or asleep before its requests move "
        "(default %(default)s)",
    )
    parser.set_defaults(run=run)


def run(
    options: argparse.Namespace, master_timeout_s: float = 1.0, scoring_timeout_s: float = 0.25
) -> int:
    """Run the router until it is stopped.

    `master_timeout_s` limits one call to the master. `scoring_timeout_s` is the longest that a
    request waits to learn which hosts hold its prompt.
    """
    raise_file_limit()
    uvloop.run(_serve(options, master_timeout_s, scoring_timeout_s))
    return 0


async def _serve(
    options: argparse.Namespace, master_timeout_s: float, scoring_timeout_s: float
) -> None:
    try:
        from kvpool_server.route.engines.discovery import read_source
        from kvpool_server.route.server import running_router
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"the router needs {error.name}. In kvpool's source folder, run: pip install '.[route]'"
        ) from None
    engines = [read_source("--engine", text) for text in options.engine]
    prefillers = [read_source("--prefill", text) for text in options.prefill]
    names = [source.name for source in engines + prefillers]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"{name} is named twice. Give each engine once, in one role.")
    engine_timeout_s = seconds_of("--engine-timeout", options.engine_timeout)
    settings = dataclasses.replace(settings_of(options), timeout_s=master_timeout_s)
    address = parse_address("--listen", options.listen)

    stop = stop_event()
    listener = listen("--listen", address)
    async with running_router(
        listener,
        settings,
        engines,
        prefillers,
        engine_timeout_s=engine_timeout_s,
        scoring_timeout_s=scoring_timeout_s,
    ):
        bound = Address(address.host, listener.getsockname()[1])
        logs.say(f"kvpool route serves http://{bound}/v1")
        with watching_descriptors():
            await stop.wait()
