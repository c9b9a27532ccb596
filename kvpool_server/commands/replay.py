"""The command `kvpool replay`, which measures a pool's hit rate on a trace of requests."""

import argparse
import dataclasses
import json
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvpool_client._common.errors import ConfigError
from kvpool_server.commands.support.flags import Commands, add_flag
from kvpool_server.replay.player import MAX_CAPACITY_BLOCKS, ReplayResult, replay
from kvpool_server.replay.plot import check_plot, plot
from kvpool_server.replay.progress import progress_bar
from kvpool_server.replay.trace import BLOCK_TOKENS, Trace, read_trace


def add_to(commands: Commands) -> None:
    text = "Measure the hit rate that a pool would have on a trace of requests."
    parser = commands.add_parser("replay", help=text, description=text)
    parser.add_argument(
        "trace",
        metavar="TRACE",
        type=Path,
        help="JSON lines in Mooncake's format: plain, gzip or xz",
    )
    parser.add_argument(
        "--capacity-blocks",
        metavar="N",
        nargs="+",
        action="extend",
        required=True,
        help="the pool's size; several, with spaces or commas between, give a curve",
    )
    add_trace_flags(parser)
    parser.set_defaults(run=_run)


def add_trace_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `kvpool plan` has too."""
    add_flag(parser, "--eviction")
    parser.add_argument(
        "--block-tokens",
        metavar="N",
        default=str(BLOCK_TOKENS),
        help="tokens for each of the trace's hash_ids (default %(default)s)",
    )
    parser.add_argument("--plot", metavar="FILE", type=Path, help="draw it as .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def load_trace(options: argparse.Namespace) -> Trace:
    """Check the flags of `add_trace_flags`, and read `options.trace`."""
    block_tokens = _parse_count("--block-tokens", options.block_tokens)
    if options.plot:
        check_plot(options.plot)
    with progress_bar("reading") as show_progress:
        return read_trace(options.trace, block_tokens, show_progress)


def _run(options: argparse.Namespace) -> int:
    # The master would log that a node has joined, but that node is simulated.
    logging.getLogger("kvpool_server.master").setLevel(logging.WARNING)
    eviction = options.sources.get("eviction").value
    for text in options.capacity_blocks:
        if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
            raise ConfigError(
                f"--capacity-blocks {text} could be one number or several. Drop the commas, or "
                "put spaces between capacities."
            )
    texts = ",".join(options.capacity_blocks).split(",")
    capacities = sorted({_parse_count("--capacity-blocks", text) for text in texts})
    trace = load_trace(options)
    for warning in trace.warnings:
        print(f"kvpool: {warning}", file=sys.stderr)
    results = []
    for capacity in capacities:
        with progress_bar(f"{eviction} at {capacity:,} blocks") as show_progress:
            results.append(replay(trace.prompts, capacity, eviction, show_progress))
    if options.json:
        rows = [dataclasses.asdict(result) for result in results]
        print(json.dumps(rows[0] if len(texts) == 1 else {"curve": rows}, indent=2))
    else:
        print(*_describe(results), sep="\n")
    if options.plot:
        plot(options.plot, {options.trace.name: results})
    return 0


def _parse_count(flag: str, text: str) -> int:
    if not (text.isdecimal() and len(text) < 20 and 0 < int(text) <= MAX_CAPACITY_BLOCKS):
        raise ConfigError(f"{flag}={text!r} is not a whole number from 1 to {MAX_CAPACITY_BLOCKS}.")
    return int(text)


def _describe(results: Sequence[ReplayResult]) -> Iterator[str]:
    first = results[0]
    yield f"{first.requests:,} requests, {first.prompt_blocks:,} prompt blocks, {first.eviction}"
    yield f"\n{'Capacity':>12}  {'Evictions':>12}  Hit rate"
    for result in results:
        row = f"{result.capacity_blocks:12,}  {result.evictions:12,}  {result.hit_rate:8.2%}"
        yield f"{row}  {'#' * round(40 * result.hit_rate)}".rstrip()
