"""The command `kvpool forget`, which removes a lost node from the status and the metrics."""

import argparse

from kvpool_client._common.errors import ConfigError
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.support.connection import connect
from kvpool_server.commands.support.flags import Commands, add_client_flags


def add_to(commands: Commands) -> None:
    text = "Stop showing a node as lost, unreachable or slow."
    more = " A live node is shown so again if its clients still have trouble with it."
    parser = commands.add_parser("forget", help=text, description=text + more)
    parser.add_argument("node", metavar="NODE", help="a name from 'kvpool status', or its host")
    add_client_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    with connect(options) as master:
        try:
            reply = master.forget(pb.ForgetRequest(node=options.node))
        except KeyError as error:  # The master knows no such node.
            raise ConfigError(error.args[0]) from None
    if reply.forgotten_segments:
        print(f"Forgot {options.node}.")
    else:
        print(f"{options.node} is in the pool, so there is nothing to forget.")
    return 0
