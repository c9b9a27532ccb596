"""The command `kvpool drain`, which moves a node's blocks to the other nodes."""

import argparse
import sys
import time

from kvpool_client._common.errors import ConfigError
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.support.connection import connect
from kvpool_server.commands.support.flags import Commands, add_client_flags, seconds_of


def add_to(commands: Commands) -> None:
    text = "Move a node's blocks to the others, and give it no new ones."
    parser = commands.add_parser("drain", help=text, description=text)
    parser.add_argument("node", metavar="NODE", help="a name from 'kvpool status', or its host")
    parser.add_argument("--undo", action="store_true", help="let it take blocks again")
    parser.add_argument("--timeout", metavar="SECONDS", default="600", help="default 600")
    add_client_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + seconds_of("--timeout", options.timeout)
    request = pb.DrainRequest(
        node=options.node.encode(errors="replace").decode(), undo=options.undo
    )
    with connect(options) as master:
        while True:
            try:
                reply = master.drain(request)
            except KeyError as error:  # The master knows no such node.
                raise ConfigError(error.args[0]) from None
            if reply.settled or time.monotonic() >= deadline:
                break
            time.sleep(0.1)
    if options.undo:
        print(f"{options.node} takes blocks again.")
        return 0
    if reply.settled and not reply.blocks_left:
        print(f"{options.node} is drained.")
        return 0
    if reply.settled:  # No block is being moved, so those that are left have nowhere to go.
        why = reply.cause or "they have nowhere to go"  # An older master gives no cause.
    else:
        why = " and ".join(filter(None, ("--timeout has passed", reply.cause)))
    print(f"kvpool: {reply.blocks_left:,} blocks are left, since {why}.", file=sys.stderr)
    return 1
