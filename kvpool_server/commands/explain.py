"""The command `kvpool explain`, which says where a request's time went and why blocks missed."""

import argparse
import itertools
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
from kvpool_server.sizes import format_size

# The text for each reason that the master gives. "node_left" is "node_down" once the node is gone.
_REASON_TEXTS = {
    "present": "present{node}",
    "never_stored": "never stored, or forgotten",
    "evicted": "evicted{when}",
    "write_unfinished": "write not finished{node}",
    "write_abandoned": "write abandoned{when}",
    "write_refused": "write refused{when}: saves were paused, or there was no room",
    "node_down": "its node is down{node}",
    "node_left": "lost with its node{when}",
    "expired": "expired{when}",
    "purged": "purged{when}",
    "checksum": "failed its checksum and was dropped{when}",
    "other_namespace": "stored in another namespace, {other}",
    "other_tenant": "stored in another namespace, {other}",
    "paused": "present{node}, but loads are paused",
}
_FAILURE_TEXTS = {
    "lookup": "the master did not answer",
    "load": "some blocks failed, and were recomputed",
    "save": "some blocks were not saved",
}


def add_to(commands: Commands) -> None:
    text = "Say why a request was slow, or why it or a key missed."
    parser = commands.add_parser("explain", help=text, description=text)
    parser.add_argument(
        "subject",
        metavar="REQUEST_ID|NAMESPACE",
        help="the id in vLLM's response, or the X-Request-Id that was sent; "
        f"with --key or --hash, {NAMESPACE_HELP}",
    )
    add_key_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    add_client_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    keys = keys_of(options)
    if len(keys) > MAX_EXPLAIN_KEYS * KEY_BYTES:
        raise ConfigError(f"explain takes at most {MAX_EXPLAIN_KEYS:,} keys. Give fewer.")
    with connect(options) as master:
        if keys:
            ids = find_namespaces(master, options.subject)
            namespaces = [
                _explain(master, pb.ExplainRequest(namespace_id=id_, keys=keys)) for id_ in ids
            ]
            document = {"namespaces": namespaces}
            paragraphs = [
                _describe_keys(explanation, [*options.key, *options.hash])
                for explanation in namespaces
            ]
        else:
            document = _explain(
                master, pb.ExplainRequest(request_id=_checked_request_id(options.subject))
            )
            paragraphs = [*_describe_request(document)]
    text = "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs)
    print(json.dumps(document, indent=2) if options.json else text)
    return 0


def _checked_request_id(text: str) -> str:
    if len(text.encode()) > MAX_REQUEST_ID_BYTES:
        raise ConfigError(f"the master keeps no request id over {MAX_REQUEST_ID_BYTES:,} bytes.")
    return text


def _explain(master: MasterClient, request: pb.ExplainRequest) -> dict[str, Any]:
    try:
        reply = master.explain(request)
    except KeyError as error:  # The master has no record of that request.
        raise ConfigError(error.args[0]) from None
    document: dict[str, Any] = json.loads(reply.json)
    return document


def _describe_keys(explanation: dict[str, Any], names: list[str]) -> Iterator[str]:
    yield f"In {_describe_namespace(explanation)}:"
    for name, verdict in zip(names, explanation["keys"], strict=True):
        yield f"  {name!r}: {_describe_reason(verdict, 'ago')}"
    yield from (f"Note: {warning}" for warning in explanation["warnings"])


def _describe_request(document: dict[str, Any]) -> Iterator[Iterator[str]]:
    """Yield a paragraph for each sequence. An older master or engine gives no timelines."""
    timelines = {each["sequence_id"]: each for each in document.get("timelines", ())}
    for sequence in document["sequences"]:
        timeline = timelines.pop(sequence["sequence_id"], None)
        yield itertools.chain(_describe_sequence(sequence), _describe_timeline(timeline))
    for name, timeline in timelines.items():
        cause = "it never left the queue, or the master was unreachable or overloaded then"
        yield itertools.chain(
            [f"{name}: no record of its tokens: {cause}"], _describe_timeline(timeline)
        )


def _describe_timeline(timeline: dict[str, Any] | None) -> Iterator[str]:
    if not timeline:
        yield "No timeline: it has no first token yet, or its engine or the master is too old."
        return
    rows = [("Start", "Took", "Span")]
    for span in timeline["spans"]:
        text = span["name"] + (f", in {span['count']:,} parts" if span["count"] > 1 else "")
        if span["failed"]:
            text += f": {_FAILURE_TEXTS.get(span['name'], 'failed')}"
        rows.append((*_format_times(span), text))
        direction = "to" if span["name"] == "save" else "from"
        rows += [
            (*_format_times(transfer), f"  {_describe_transfer(transfer, direction)}")
            for transfer in span["transfers"]
        ]
    width = max(len(time) for *times, _ in rows for time in times)
    yield from (f"  {start:>{width}}  {took:>{width}}  {text}" for start, took, text in rows)
    if not timeline["finished"]:
        yield "It is still running or saving, so its timeline is not complete."


def _describe_transfer(transfer: dict[str, Any], direction: str) -> str:
    text = f"transfer of {format_size(transfer['moved_bytes'])} {direction} {transfer['node']}"
    if transfer["tier"]:
        text += f" ({transfer['tier']}, by {transfer['path']})"
    failed = transfer["failed_blocks"]
    return f"{text}: {failed:,} block{'s' * (failed > 1)} failed" if failed else text


def _format_times(row: dict[str, Any]) -> tuple[str, str]:
    return f"{1e3 * row['start_s']:,.1f} ms", f"{1e3 * row['seconds']:,.1f} ms"


def _describe_sequence(sequence: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that account for every token of one sequence's prompt."""
    total = sequence["prompt_tokens"]
    hit = sequence["hit_tokens"]
    loaded = sequence["loaded_tokens"]  # None if the engine has not reported its load.
    failed = 0 if loaded is None else max(0, hit - loaded)
    rows = [
        (sequence["held_tokens"], "in the engine's own cache"),
        (hit - failed, "found in the pool" if loaded is None else "loaded from the pool"),
        (failed, "found, but the load failed or was cancelled"),
        (sequence["skipped_tokens"], "found, but left to a faster recompute or another connector"),
        *(
            (miss["tokens"], f"missed: {_describe_reason(miss, 'earlier')}")
            for miss in sequence["misses"]
        ),
        (sequence["barred_tokens"], "not looked up: this request may not load them"),
    ]
    rest = "at the end, which the engine always computes"
    if sequence["unanswered"]:
        rest = "missed: the master did not answer within lookup_timeout_s"
    rows.append((total - sum(tokens for tokens, _ in rows), rest))
    age = _format_duration(sequence["age_s"])
    namespace = _describe_namespace(sequence)
    yield f"{sequence['sequence_id']}: {total:,} tokens, admitted {age} ago in {namespace}"
    width = len(f"{total:,}")
    yield from (f"  {tokens:>{width},}  {text}" for tokens, text in rows if tokens > 0)
    yield from (f"Note: {warning}" for warning in sequence["warnings"])


def _describe_namespace(explanation: dict[str, Any]) -> str:
    text = f"namespace {explanation['namespace'][:8]}"
    return f"{text} of {explanation['model']}" if explanation["model"] else text


def _describe_reason(verdict: dict[str, Any], ago: str) -> str:
    """Put the master's verdict on a key into words. `ago` is the word that follows its age."""
    has_left = verdict["reason"] == "node_down" and "age_s" in verdict
    text = _REASON_TEXTS["node_left" if has_left else verdict["reason"]].format(
        when=f" {_format_duration(verdict.get('age_s', 0))} {ago}",
        node=f" ({verdict['node']})" if "node" in verdict else "",
        other=verdict.get("other_namespace", "")[:8],
    )
    for field, (here, there) in verdict.get("differences", {}).items():
        text += f"; {field} is {here!r} here and {there!r} there"
    if group := verdict.get("cache_group"):
        return f"cache group {group} lacked the block to go on from: {text}"
    return text


def _format_duration(seconds: int) -> str:
    for unit, length_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds // length_s} {unit}"
    return f"{seconds} s"
