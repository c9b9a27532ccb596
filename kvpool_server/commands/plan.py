"""The command `kvpool plan`, which predicts what each size of pool would do for a model."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvpool_client._common.errors import ConfigError
from kvpool_server.commands.replay import add_trace_flags, load_trace
from kvpool_server.commands.support.flags import Commands
from kvpool_server.commands.support.terminal import printable, table
from kvpool_server.plan.families import DTYPES, cache_of
from kvpool_server.plan.model_cache import ModelCache
from kvpool_server.plan.model_config import load_config
from kvpool_server.plan.plot import plot_plan
from kvpool_server.plan.simulation import Prediction, predict
from kvpool_server.plan.workload import Workload, was_captured_from, workload_of
from kvpool_server.replay.progress import progress_bar
from kvpool_server.replay.trace import Trace
from kvpool_server.sizes import format_size, parse_size

_COLUMNS = ("Memory", "Disk", "Hit rate", "Prefill saved", "Reads", "Writes")


def add_to(commands: Commands) -> None:
    text = "Predict the hit rate, bandwidth and prefill saved for each size of memory and disk."
    parser = commands.add_parser("plan", help=text, description=text)
    parser.add_argument(
        "model", metavar="MODEL", help="its name on the Hugging Face Hub, or its folder"
    )
    parser.add_argument(
        "--trace",
        metavar="FILE",
        type=Path,
        required=True,
        help="from 'kvpool capture', or JSON lines in Mooncake's format: plain, gzip or xz",
    )
    for flag, help_text in (
        ("--memory", "the whole pool's memory, such as 256GB 1TB"),
        ("--disk", "the whole pool's disk, such as 0 8TB (default none)"),
    ):
        parser.add_argument(
            flag,
            metavar="SIZE",
            nargs="+",
            action="extend",
            required=flag == "--memory",
            help=help_text,
        )
    parser.add_argument(
        "--kv-cache-dtype",
        metavar="DTYPE",
        default="auto",
        help="as the engines have it, such as fp8 (default %(default)s)",
    )
    add_trace_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    eviction = options.sources.get("eviction").value
    memories = _parse_sizes("--memory", options.memory)
    disks = _parse_sizes("--disk", options.disk or ["0"])
    if (dtype := options.kv_cache_dtype) not in DTYPES:
        raise ConfigError(f"--kv-cache-dtype={dtype!r} must be one of {', '.join(DTYPES)}.")
    config = load_config(options.model)
    model = cache_of(options.model, config, dtype)
    trace = load_trace(options)
    if dtype == "auto" and not was_captured_from(trace, model):
        model = _as_captured(options.model, config, trace) or model
    workload = workload_of(trace, model)
    for flag, size in (("--memory", memories[0]), *(("--disk", disk) for disk in disks if disk)):
        if size < max(1, workload.largest_block_bytes):
            raise ConfigError(
                f"{flag} {format_size(size)} cannot hold one block of the trace, which takes "
                f"{format_size(workload.largest_block_bytes)}. Give a size such as 64GB."
            )
    for warning in workload.warnings:
        print(f"kvpool: {warning}", file=sys.stderr)
    predictions = []
    for disk, memory in itertools.product(disks, memories):
        label = f"{format_size(memory)} of memory, {format_size(disk)} of disk"
        with progress_bar(label) as show_progress:
            predictions.append(predict(workload, memory, disk, eviction, show_progress))
    if options.json:
        token_bytes = model.token_bytes
        document = {
            "model": options.model,
            "bytes_per_token": (int if token_bytes.denominator == 1 else float)(token_bytes),
            "checkpoint_bytes": model.checkpoint_bytes,
            "eviction": eviction,
            "requests": len(workload.requests),
            "seconds": workload.duration_s,
            "curve": [dataclasses.asdict(prediction) for prediction in predictions],
        }
        print(json.dumps(document, indent=2))
    else:
        print(*_describe(options.model, model, workload, eviction, predictions), sep="\n")
    if options.plot:
        plot_plan(options.plot, f"{options.model} on {options.trace.name}", predictions)
    return 0


def _as_captured(name: str, config: dict[str, Any], trace: Trace) -> ModelCache | None:
    """The model's cache in another dtype, if that is how the trace's engines stored it."""
    for dtype in ("fp8", "bfloat16", "float32"):
        with contextlib.suppress(ConfigError):  # Not every model has every dtype.
            if was_captured_from(trace, model := cache_of(name, config, dtype)):
                print(
                    f"kvpool: the trace's blocks fit this model in {dtype}, so the plan is for "
                    "that. To choose another, set --kv-cache-dtype.",
                    file=sys.stderr,
                )
                return model
    return None


def _parse_sizes(flag: str, texts: Sequence[str]) -> list[int]:
    return sorted({parse_size(flag, text) for text in ",".join(texts).split(",")})


def _describe(
    name: str, model: ModelCache, workload: Workload, eviction: str, rows: Sequence[Prediction]
) -> Iterator[str]:
    stored = f"{round(model.token_bytes):,} bytes a token"
    if model.checkpoint_bytes:
        stored += f", and {format_size(model.checkpoint_bytes)} a checkpoint"
    yield f"Model  {printable(name)}: {stored}"
    seconds = f" in {workload.duration_s:,.1f} s" if workload.duration_s else ""
    tokens = f"{workload.prompt_tokens:,} prompt tokens"
    yield f"Trace  {len(workload.requests):,} requests and {tokens}{seconds}, with {eviction}"
    columns = (*_COLUMNS, "Disk reads", "Disk writes") if rows[-1].disk_bytes else _COLUMNS
    yield from table(columns, [_cells(row)[: len(columns)] for row in rows])
    if not workload.duration_s:
        yield "\nBandwidth needs a timestamp on every line, in milliseconds, and not all the same."
    if any(not row.evictions for row in rows):
        yield "\n* The trace does not fill this size. A longer one may hit more."


def _cells(row: Prediction) -> tuple[str, ...]:
    rates = (
        row.read_bytes_per_s,
        row.write_bytes_per_s,
        *(
            (row.disk_read_bytes_per_s, row.disk_write_bytes_per_s)
            if row.disk_bytes
            else [None] * 2
        ),
    )
    return (
        format_size(row.memory_bytes),
        format_size(row.disk_bytes) if row.disk_bytes else "-",
        f"{row.hit_rate:.1%}{'' if row.evictions else ' *'}",
        f"{row.prefill_saved:.1%}",
        *("-" if rate is None else f"{format_size(round(rate))}/s" for rate in rates),
    )
