"""The command `kvpool pause`, which stops or resumes loads and saves."""

import argparse
import sys

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.support.connection import connect
from kvpool_server.commands.support.flags import Commands, add_client_flags
from kvpool_server.commands.support.naming import NAMESPACE_HELP, find_namespaces


def add_to(commands: Commands) -> None:
    text = "Stop or resume loads or saves, with no engine restarted."
    more = " Loads then miss, and saves store nothing. A pause outlives a restart of the master."
    parser = commands.add_parser("pause", help=text, description=text + more)
    parser.add_argument("what", choices=("loads", "saves", "both"), help="what to stop or resume")
    parser.add_argument(
        "namespace", metavar="NAMESPACE", nargs="?", help=f"{NAMESPACE_HELP} (default: all)"
    )
    parser.add_argument("--undo", action="store_true", help="resume")
    add_client_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    operations = ("loads", "saves") if options.what == "both" else (options.what,)
    request = pb.PauseRequest(
        loads="loads" in operations, saves="saves" in operations, undo=options.undo
    )
    with connect(options) as master:
        if options.namespace is not None:
            request.namespace_ids.extend(find_namespaces(master, options.namespace))
        reply = master.pause(request)
    is_paused_everywhere = {"loads": reply.all_loads, "saves": reply.all_saves}
    still_paused = [name for name in operations if is_paused_everywhere[name]]
    if options.undo and still_paused:
        print(
            f"kvpool: {' and '.join(still_paused)} stay paused for the whole pool. Repeat this "
            "without a namespace.",
            file=sys.stderr,
        )
        return 1
    what = " and ".join(operations)
    namespaces = [f"namespace {id_.hex()}" for id_ in request.namespace_ids]
    for where in namespaces or ["every namespace"]:
        if options.undo:
            print(f"Resumed {what} in {where}.")
        else:
            print(f"Paused {what} in {where}, until --undo.")
    return 0
