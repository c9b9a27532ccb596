"""The command `kvpool status`, which prints the master's status document as text or JSON."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from kvpool_server.commands.support.connection import connect, read_status
from kvpool_server.commands.support.flags import Commands, add_client_flags
from kvpool_server.commands.support.terminal import table
from kvpool_server.sizes import format_size


def add_to(commands: Commands) -> None:
    text = "Show a pool's nodes, use, hits and failures."
    parser = commands.add_parser("status", help=text, description=text)
    add_client_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    with connect(options) as master:
        status = read_status(master)
    print(json.dumps(status, indent=2) if options.json else "\n".join(_describe(status)))
    return 0


def _describe(status: dict[str, Any]) -> Iterator[str]:
    # Every integer, formatted as a size. Only those named *_bytes are used.
    size = {name: format_size(value) for name, value in status.items() if type(value) is int}
    prompts = status.get("prompts")  # An older master has none.
    # An engine asks for a key again while its request waits, so a rate of keys suits only agents.
    has_engines = any(row["lookup_tokens"] for row in status["models"])
    has_key_rate = status["lookups"] and not has_engines
    hit_rate = f" ({status['hits'] / status['lookups']:.1%})" if has_key_rate else ""
    for operation, ids in status["paused"].items():
        if ids:
            where = "every namespace" if "*" in ids else ", ".join(ids)
            yield f"PAUSED     {operation} in {where}"
    yield from _describe_prompts(prompts)
    yield f"Blocks     {status['blocks']:,}, of which {status['leased_blocks']:,} are leased"
    if status["rebuilding"]:
        yield "           Rebuilding: the master or a node is new, so some may not hit yet."
    yield f"Memory     {size['used_bytes']} used of {size['capacity_bytes']}"
    if status["disks"]:
        used = "{disk_used_bytes} used of {disk_capacity_bytes}".format(**size)
        yield f"Disk       {used}, {status['disk_blocks']:,} blocks"
    yield f"Lookups    {status['lookups']:,} keys, {status['hits']:,} hits{hit_rate}"
    yield f"Misses     {_format_counts(status['misses'])}"
    for label, tier, key in (("Estimate", "memory", ""), ("", "disk", "_by_disk")):
        if estimate := status.get(f"estimated_hit_rate{key}"):
            rates = ", ".join(f"{rate:.1%} at {factor}x" for factor, rate in estimate.items())
            yield f"{label:11}keys found {rates} the {tier}"
    yield f"Puts       {_format_counts(status['puts'])}"
    # `get_bytes` counts every ticket, and an engine reads only some of its tickets.
    got = sum(row["moved_bytes"] for row in status["transfers"] if row["direction"] == "get")
    size["got"] = format_size(got)
    yield "Bytes      {put_bytes} put, {got} got, {spared_bytes} spared".format(**size)
    if any(status.get("shed", {}).values()):
        yield f"Shed       {_format_counts(status['shed'])} keys, since the master was overloaded"
    yield f"Evictions  {status['evictions']:,} ({status['eviction']})"
    yield f"Failures   {_format_counts(status['failures'])}"
    if not any(node["up"] for node in status["nodes"]):
        yield "\nNo node lends memory. Start one with 'kvpool node'."
    yield from _model_table(status["models"], prompts)
    yield from table(
        ("Node", "State", "Protocol", "Blocks", "Used", "Capacity"),
        [_segment_row(node, node["protocol"]) for node in status["nodes"]]
        + [
            _segment_row(disk, f"disk {disk.get('folder', '')}".strip()) for disk in status["disks"]
        ],
    )
    yield from table(
        ("Transfers", "Moved", "Staged", "Count", "Mean", "p99 under"),
        [
            (
                f"{row['direction']} by {row['path']}",
                format_size(row["moved_bytes"]),
                format_size(row["staged_bytes"]),
                *_latency_cells(row["seconds"]),
            )
            for row in status["transfers"]
        ],
    )
    yield from table(
        ("Requests", "Count", "Mean", "p99 under"),
        [(name, *_latency_cells(seconds)) for name, seconds in status["request_seconds"].items()],
    )
    yield from table(
        ("Namespace", "Model", "Fields that set it apart"), _namespace_rows(status["namespaces"])
    )


def _describe_prompts(prompts: dict[str, Any] | None) -> Iterator[str]:
    if prompts is None:
        yield "Hit rate   unknown: the master is too old to count it. Upgrade it."
        return
    if not prompts["tokens"]:
        yield "Hit rate   none yet: no engine has had a prompt that may load from the pool"
        return
    yield (
        f"Hit rate   {prompts['hit_rate']:.1%} of prompt tokens came from the pool; "
        f"prefill saved {_format_saved(prompts)}; best possible {prompts['best_hit_rate']:.1%}"
    )
    tokens, supplied, held = prompts["tokens"], prompts["supplied_tokens"], prompts["held_tokens"]
    yield (
        f"Tokens     {tokens:,} in prompts: {supplied:,} from the pool, "
        f"{held:,} from engines' own caches, {tokens - supplied - held:,} computed"
    )


def _format_saved(prompts: dict[str, Any]) -> str:
    seconds = prompts["saved_seconds"]
    if prompts["supplied_tokens"] and not seconds:
        return "unknown"  # No engine has timed a prefill yet.
    for unit, length_s in (("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds / length_s:,.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 or not seconds else f"{1e3 * seconds:.1f} ms"


def _model_table(models: list[dict[str, Any]], prompts: dict[str, Any] | None) -> Iterator[str]:
    """An older master counts no prompts, so its table has the tokens that were looked up."""
    by_model = {row["model"]: row for row in prompts["models"]} if prompts else {}
    headers: tuple[str, ...] = ("Prompt tokens", "Hit rate", "Best possible", "Prefill saved")
    if not prompts:
        headers = ("Tokens looked up", "Hit", "Rate")

    def token_cells(model: dict[str, Any]) -> tuple[str, ...]:
        if (row := by_model.get(model["model"])) and (tokens := row["tokens"]):
            rates = (f"{row[name] / tokens:.1%}" for name in ("supplied_tokens", "reusable_tokens"))
            return (f"{tokens:,}", *rates, _format_saved(row))
        if not prompts and (tokens := model["lookup_tokens"]):
            return (
                f"{tokens:,}",
                f"{model['hit_tokens']:,}",
                f"{model['hit_tokens'] / tokens:.1%}",
            )
        return ("-",) * len(headers)

    return table(
        ("Model", *headers, "Used", "Evictions"),
        [
            (
                row["model"],
                *token_cells(row),
                format_size(row["used_bytes"]),
                f"{row['evictions']:,}",
            )
            for row in models
        ],
    )


def _segment_row(segment: dict[str, Any], protocol: str) -> tuple[str, ...]:
    # An older master gives no state.
    state = segment.get("state") or ("draining" if segment["draining"] else "up")
    if not segment["up"] and state != "lost":
        state = "silent"
    if clients := segment.get("troubled_clients"):
        who = f"{clients} client{'s' * (clients > 1)}"
        state += f" for {who}" if state in ("slow", "unreachable") else f", avoided by {who}"
    sizes = (format_size(segment[name]) for name in ("used_bytes", "capacity_bytes"))
    return (segment["name"], state, protocol, f"{segment['blocks']:,}", *sizes)


def _namespace_rows(namespaces: list[dict[str, Any]]) -> list[tuple[str, str, str]]:
    """List each namespace with the fields in which it differs from others of the same kind."""
    rows = []
    for namespace in namespaces:
        fields = namespace["fields"]
        peers = [other["fields"] for other in namespaces if other["fields"].keys() == fields.keys()]
        differing = [name for name in fields if any(peer[name] != fields[name] for peer in peers)]
        listed = " ".join(f"{name}={fields[name]}" for name in differing or fields)
        rows.append((namespace["id"][:8], namespace["model"] or "-", listed))
    return rows


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"


def _latency_cells(seconds: dict[str, Any]) -> tuple[str, str, str]:
    """Return a histogram's count, its mean, and the bound of the bucket that holds its p99."""
    count = seconds["count"]
    p99 = next(bound for bound, below in seconds["buckets"].items() if below >= 0.99 * count)
    mean_ms = 1e3 * seconds["sum"] / (count or 1)
    return f"{count:,}", f"{mean_ms:.3f} ms", f"{1e3 * float(p99):g} ms"
