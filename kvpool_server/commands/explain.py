"""`kvpool explain`."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import (
    KEY_BYTES,
    MAX_EXPLAIN_KEYS,
    MAX_REQUEST_ID_BYTES,
)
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
from kvpool_server.commands.support.terminal import printable

_WORDS = {
    "present": "present{node}",
    "never_stored": "never stored, or forgotten",
    "evicted": "evicted{when}",
    "write_unfinished": "write not finished{node}",
    "write_abandoned": "write abandoned{when}",
    "write_refused": "write refused{when}: saves were paused, or there was no room",
    "node_down": "its node is down{node}",
    "node_left": "lost with its node{when}",
    "purged": "purged{when}",
    "checksum": "failed its checksum and was dropped{when}",
    "other_namespace": "stored in another namespace, {other}",
    "other_tenant": "stored in another namespace, {other}",
    "paused": "present{node}, but loads are paused",
}


def add_to(commands: Commands) -> None:
    text = "Say why a request or a key missed."
    parser = commands.add_parser("explain", help=text, description=text)
    parser.add_argument(
        "subject",
        metavar="REQUEST_ID|NAMESPACE",
        help=f"the id in vLLM's response; with --key or --hash, {NAMESPACE_HELP}",
    )
    add_key_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    add_client_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    if len(keys := keys_of(options)) > MAX_EXPLAIN_KEYS * KEY_BYTES:
        raise ConfigError(f"explain takes at most {MAX_EXPLAIN_KEYS:,} keys. Give fewer.")
    with connect(options) as master:
        if keys:
            ids = find_namespaces(master, options.subject)
            parts = [_ask(master, pb.ExplainRequest(namespace_id=id_, keys=keys)) for id_ in ids]
            document = {"namespaces": parts}
            lines = [_describe_keys(part, [*options.key, *options.hash]) for part in parts]
        else:
            document = _ask(master, pb.ExplainRequest(request_id=_read_id(options.subject)))
            lines = [*map(_describe_sequence, document["sequences"])]
    text = "\n\n".join("\n".join(map(printable, part)) for part in lines)
    print(json.dumps(document, indent=2) if options.json else text)
    return 0


def _read_id(text: str) -> str:
    if len(text.encode()) > MAX_REQUEST_ID_BYTES:
        raise ConfigError(f"the master keeps no request id over {MAX_REQUEST_ID_BYTES:,} bytes.")
    return text


def _ask(master: MasterClient, request: pb.ExplainRequest) -> dict[str, Any]:
    try:
        reply = master.explain(request)
    except KeyError as error:
        raise ConfigError(error.args[0]) from None
    document: dict[str, Any] = json.loads(reply.json)
    return document


def _describe_keys(part: dict[str, Any], names: list[str]) -> Iterator[str]:
    yield f"In {_place(part)}:"
    for name, finding in zip(names, part["keys"], strict=True):
        yield f"  {name!r}: {_why(finding, 'ago')}"
    yield from (f"Note: {warning}" for warning in part["warnings"])


def _describe_sequence(sequence: dict[str, Any]) -> Iterator[str]:
    total, hit, loaded = (sequence[f"{name}_tokens"] for name in ("prompt", "hit", "loaded"))
    failed = 0 if loaded is None else max(0, hit - loaded)
    rows = [
        (sequence["held_tokens"], "in the engine's own cache"),
        (hit - failed, "found in the pool" if loaded is None else "loaded from the pool"),
        (failed, "found, but the load failed or was cancelled"),
        (sequence["skipped_tokens"], "found, but left to a faster recompute or another connector"),
        *((miss["tokens"], f"missed: {_why(miss, 'earlier')}") for miss in sequence["misses"]),
        (sequence["barred_tokens"], "not looked up: this request may not load them"),
    ]
    rest = "at the end, which the engine always computes"
    if sequence["unanswered"]:
        rest = "missed: the master did not answer within lookup_timeout_s"
    rows.append((total - sum(tokens for tokens, _ in rows), rest))
    age = _duration(sequence["age_s"])
    yield f"{sequence['sequence_id']}: {total:,} tokens, admitted {age} ago in {_place(sequence)}"
    yield from (f"  {n:>{len(f'{total:,}')},}  {words}" for n, words in rows if n > 0)
    yield from (f"Note: {warning}" for warning in sequence["warnings"])


def _place(part: dict[str, Any]) -> str:
    return f"namespace {part['namespace'][:8]}" + (f" of {part['model']}" if part["model"] else "")


def _why(finding: dict[str, Any], ago: str) -> str:
    has_left = finding["reason"] == "node_down" and "age_s" in finding
    words = _WORDS["node_left" if has_left else finding["reason"]].format(
        when=f" {_duration(finding.get('age_s', 0))} {ago}",
        node=f" ({finding['node']})" if "node" in finding else "",
        other=finding.get("other_namespace", "")[:8],
    )
    differences = finding.get("differences", {}).items()
    words += "".join(f"; {name} is {a!r} here and {b!r} there" for name, (a, b) in differences)
    if group := finding.get("cache_group"):
        return f"cache group {group} lacked the block to go on from: {words}"
    return words


def _duration(seconds: int) -> str:
    for unit, length_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds // length_s} {unit}"
    return f"{seconds} s"
