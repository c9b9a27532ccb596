"""The command `kvpool ls`, which lists what the pool holds."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from kvpool_client._common.config import kinds
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.support.connection import connect
from kvpool_server.commands.support.flags import Commands, add_client_flags
from kvpool_server.commands.support.terminal import table
from kvpool_server.sizes import format_size

_PREFIX_COLUMNS = (
    "Tenant",
    "Blocks",
    "Size",
    "Reads",
    "Age",
    "Tier",
    "Expires in",
    "Retained",
    "Tags",
)


def add_to(commands: Commands) -> None:
    text = (
        "List what the pool holds by tenant, model and tag, and its largest and hottest prefixes."
    )
    parser = commands.add_parser("ls", help=text, description=text)
    parser.add_argument("--rows", metavar="N", default="20", help="of each table (20)")
    parser.add_argument("--json", action="store_true", help="print it for a program")
    add_client_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    request = pb.ListRequest(rows=kinds.NUMBER.read("--rows", options.rows))
    with connect(options) as master:
        text = master.list_contents(request).json
    print(
        text
        if options.json
        else "\n".join(_describe(json.loads(text))).strip() or "The pool is empty."
    )
    return 0


def _describe(listing: dict[str, Any]) -> Iterator[str]:
    for kind in ("tenant", "model"):
        rows = [
            (row[kind] or "(none)", *_sizes(row), format_size(row["retained_bytes"]))
            for row in listing[f"{kind}s"]
        ]
        yield from table((kind.capitalize(), "Blocks", "In memory", "On disk", "Retained"), rows)
    tags = [
        (row["tag"] or f"(salt {row['salt_digest']})", *_sizes(row), f"{row['retained_blocks']:,}")
        for row in listing["tags"]
    ]
    yield from table(("Tag", "Blocks", "In memory", "On disk", "Retained blocks"), tags)
    if listing["tag_count"] > len(tags):
        yield f"and {listing['tag_count'] - len(tags):,} more"
    for kind in ("largest", "hottest"):
        prefixes = [*map(_prefix_cells, listing[f"{kind}_prefixes"])]
        yield from table((f"{kind.capitalize()} prefixes", *_PREFIX_COLUMNS), prefixes)


def _sizes(row: dict[str, Any]) -> tuple[str, ...]:
    blocks = max(row["blocks"], row["disk_blocks"])
    return f"{blocks:,}", format_size(row["used_bytes"]), format_size(row["disk_used_bytes"])


def _prefix_cells(row: dict[str, Any]) -> tuple[str, ...]:
    times = [
        "-" if row[key] is None else f"{row[key]:,.0f} s"
        for key in ("expires_in_s", "retained_for_s")
    ]
    return (
        f"{row['namespace'][:8]}/{row['last_key'][:8]}",
        row["tenant"] or "-",
        f"{row['blocks']:,}",
        format_size(row["bytes"]),
        f"{row['reads']:,}",
        f"{row['age_s']:,} s",
        row["tier"],
        *times,
        ", ".join(row["tags"]) or "-",
    )
