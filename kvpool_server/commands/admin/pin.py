"""The commands `kvpool pin` and `kvpool prefetch`, for the blocks of a tag or a request."""

import argparse
import math
from collections.abc import Callable

from kvpool_client._common.config import kinds
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.policy import MAX_DURATION_S, describe_unretained
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.support.connection import connect
from kvpool_server.commands.support.flags import Commands, add_client_flags, add_flag
from kvpool_server.commands.support.selectors import (
    add_selector_flags,
    report_problems,
    selector_of,
)


def add_to(commands: Commands) -> None:
    text = "Keep the blocks of a tag or a request ahead of all others."
    parser = commands.add_parser("pin", help=text, description=text)
    add_selector_flags(parser, required=True)
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--for", dest="seconds", metavar="SECONDS", help="how long (366 days)")
    when.add_argument("--undo", action="store_true", help="release them")
    add_client_flags(parser)
    parser.set_defaults(run=_pin)

    text = "Start to bring the blocks of a tag or a request into memory, on this host if it lends."
    parser = commands.add_parser("prefetch", help=text, description=text)
    add_selector_flags(parser, required=True)
    add_client_flags(parser)
    add_flag(parser, "--socket-dir")
    parser.set_defaults(run=_prefetch)


def _pin(options: argparse.Namespace) -> int:
    seconds = (
        MAX_DURATION_S if options.seconds is None else kinds.LIFETIME.read("--for", options.seconds)
    )
    if not seconds:
        raise ConfigError("--for must be above 0. To release the blocks, use --undo.")
    duration_ms = 0 if options.undo else math.ceil(1000 * seconds)
    request = pb.PinRequest(selector=selector_of(options), duration_ms=duration_ms)
    return _ask(
        options, "Released" if options.undo else "Pinned", lambda master: master.pin(request)
    )


def _prefetch(options: argparse.Namespace) -> int:
    request = pb.PrefetchRequest(selector=selector_of(options))
    return _ask(options, "Prefetching", lambda master: master.prefetch(request))


def _ask(
    options: argparse.Namespace, verb: str, call: Callable[[MasterClient], pb.SelectionReply]
) -> int:
    with connect(options) as master:
        try:
            reply = call(master)
        except KeyError as error:  # The master does not know the request.
            return report_problems([error.args[0]])
    print(f"{verb} {reply.blocks:,} blocks.")
    problems = [*reply.gaps]
    if reply.refused_blocks:
        problems.append(f"{describe_unretained(reply.refused_blocks)}. See --retain-share")
    elif not reply.blocks and verb != "Released":
        problems.append("the pool has no such block. 'kvpool ls' lists its tags")
    return report_problems(problems)
