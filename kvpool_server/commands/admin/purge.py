"""The command `kvpool purge`, which removes the blocks of a namespace, a tag or a request."""

import argparse
import json
import time
from collections.abc import Iterator
from typing import Any

from kvpool_client._common.config import kinds
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import KEY_BYTES, MAX_PURGE_KEYS
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.support.connection import connect
from kvpool_server.commands.support.flags import Commands, add_client_flags
from kvpool_server.commands.support.naming import (
    NAMESPACE_HELP,
    add_key_flags,
    find_namespaces,
    keys_of,
)
from kvpool_server.commands.support.selectors import (
    add_selector_flags,
    report_problems,
    selector_of,
)

_OLD_MASTER = "nothing was purged: the master is too old for a tag, a salt, a request or a wipe"


def add_to(commands: Commands) -> None:
    text = "Remove the blocks of a namespace, a tag, a cache salt or a request, for good."
    parser = commands.add_parser("purge", help=text, description=text)
    parser.add_argument("namespace", metavar="NAMESPACE", nargs="?", help=NAMESPACE_HELP)
    add_key_flags(parser)
    add_selector_flags(parser, required=False)
    parser.add_argument("--wipe", action="store_true", help="also overwrite their bytes")
    parser.add_argument(
        "--timeout", metavar="SECONDS", default="600", help="how long to wait for a wipe (600)"
    )
    parser.add_argument("--json", action="store_true", help="print the result for a program")
    add_client_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    selector = selector_of(options)
    if (selector is None) == (options.namespace is None) or (selector and keys_of(options)):
        raise ConfigError("give either a NAMESPACE, or one of --tag, --cache-salt and --request.")
    deadline_s = time.monotonic() + kinds.DURATION.read("--timeout", options.timeout)
    replies, gaps = [], []
    with connect(options) as master:
        try:
            if (selector or options.wipe) and not master.knows_policies():
                raise KeyError(_OLD_MASTER)
            for request in _requests(master, options, selector):
                replies.append(master.purge(request))
                if not replies[-1].number and (selector or options.wipe):  # After a failover.
                    raise KeyError(_OLD_MASTER.replace("nothing was purged", "no wipe was made"))
                while options.wipe and replies[-1].is_under_way and time.monotonic() < deadline_s:
                    replies[-1] = master.purge(pb.PurgeRequest(awaited_number=replies[-1].number))
        except KeyError as error:  # The master does not know the request, or no longer the purge.
            gaps.append(error.args[0])
    result = _result_of(replies, gaps, options.wipe)
    if options.json:
        print(json.dumps(result))
    elif selector and replies:
        print(
            f"Purged {result['blocks']:,} blocks, and spared {result['spared_blocks']:,} that "
            "others also supplied."
        )
    return report_problems(result["problems"])


def _requests(
    master: MasterClient, options: argparse.Namespace, selector: pb.Selector | None
) -> Iterator[pb.PurgeRequest]:
    if selector:
        yield pb.PurgeRequest(selector=selector, wipe=options.wipe)
        return
    keys, batch_bytes = keys_of(options), MAX_PURGE_KEYS * KEY_BYTES
    batches = [keys[start : start + batch_bytes] for start in range(0, len(keys), batch_bytes)]
    for namespace_id in find_namespaces(master, options.namespace):
        for batch in batches or [b""]:  # A request with no keys purges the whole namespace.
            yield pb.PurgeRequest(namespace_id=namespace_id, keys=batch, wipe=options.wipe)
        if not options.json:
            print(f"Purged {'the given keys of ' if keys else ''}namespace {namespace_id.hex()}.")


def _result_of(replies: list[pb.PurgeReply], gaps: list[str], wipes: bool) -> dict[str, Any]:
    """What `--json` prints."""

    def all_of(field: str) -> list[str]:
        return sorted({text for reply in replies for text in getattr(reply, field)})

    unrecorded, absent, unwiped = map(
        all_of, ("unrecorded_nodes", "absent_segments", "unwiped_nodes")
    )
    undone = []
    if unrecorded:
        undone.append(
            f"the blocks miss now, but {unrecorded!a} did not record the purge. Repeat it later"
        )
    elif replies and not replies[-1].recorded_segments:
        undone.append(
            "the blocks miss now, but no node was there to record the purge. Repeat it later"
        )
    undone += [
        f"the blocks miss now, but {segment} is away and could bring them back. Repeat the purge "
        "when it has returned, or run 'kvpool forget' if it never will"
        for segment in absent
    ]
    is_durable = bool(replies) and not undone and not gaps
    unsearched = [f"some blocks could not be searched: {gap}" for gap in all_of("gaps")]
    too_old = [f"{unwiped!a} are too old to wipe. Upgrade them, and repeat"] if unwiped else []
    return {
        "blocks": sum(reply.blocks for reply in replies),
        "spared_blocks": sum(reply.spared_blocks for reply in replies),
        "durable": is_durable,
        "complete": not (gaps or unsearched),
        "wiped": wipes and is_durable and not unwiped,
        "problems": [*gaps, *undone, *unsearched, *too_old],
    }
