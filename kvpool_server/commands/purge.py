"""The command `kvpool purge`, which removes a namespace's blocks, or some of them."""

import argparse
import sys

from kvpool_client._common.protocol.constants import KEY_BYTES, MAX_PURGE_KEYS
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.support.connection import connect
from kvpool_server.commands.support.flags import Commands, add_client_flags
from kvpool_server.commands.support.naming import (
    NAMESPACE_HELP,
    add_key_flags,
    find_namespaces,
    keys_of,
)


def add_to(commands: Commands) -> None:
    text = "Remove a namespace's blocks, or some of them, for good."
    parser = commands.add_parser("purge", help=text, description=text)
    parser.add_argument("namespace", metavar="NAMESPACE", help=NAMESPACE_HELP)
    add_key_flags(parser)
    add_client_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    keys = keys_of(options)
    batch_bytes = MAX_PURGE_KEYS * KEY_BYTES
    batches = [keys[start : start + batch_bytes] for start in range(0, len(keys), batch_bytes)]
    unrecorded: set[str] = set()  # The nodes that did not confirm the purge.
    with connect(options) as master:
        for namespace_id in find_namespaces(master, options.namespace):
            for batch in batches or [b""]:  # A request with no keys purges the whole namespace.
                reply = master.purge(pb.PurgeRequest(namespace_id=namespace_id, keys=batch))
                unrecorded.update(reply.unrecorded_nodes)
            what = "the given keys of " if keys else ""
            print(f"Purged {what}namespace {namespace_id.hex()}.")
    if not unrecorded and reply.recorded_segments:
        return 0
    who = f"{sorted(unrecorded)!a} did not record" if unrecorded else "no node was there to record"
    print(f"kvpool: the blocks miss now, but {who} the purge. Repeat it later.", file=sys.stderr)
    return 1
