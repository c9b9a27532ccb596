"""Turns the samples into a JSON document, and prints that as tables."""

import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from benchmarks.gpu.measure import ONE_WAY, Plan, Samples
from benchmarks.gpu.timing import Direction
from benchmarks.harness import print_table

Row = dict[str, Any]

STAND_IN_NOTICE = (
    f"torch {torch.__version__} sees no GPU, so this uses the stand-in CUDA driver, which runs on "
    "the CPU. No figure here is a GPU's."
)
_OVERALL_NOTE = (
    "The overall ratios are the medians of the rows, and one above 1 is given as 1. "
    "The rows are not capped."
)
_OVERALL_KEYS = ("busy_over_idle", "host_busy_over_idle", "of_pinned_copy")
_LEAST_OF_PINNED_COPY = 0.9
_LEAST_BUSY_OVER_IDLE = 0.8
_MOST_EXTRA_POINTS = 2.0

# Each table's headings, by the key in a row.
_BUSY_COLUMNS = {
    "busy_over_idle": "Device path, busy over idle",
    "host_busy_over_idle": "Host path, busy over idle",
}
_RATE_COLUMNS = {
    "gb_per_s": "kvpool, GB/s",
    "pinned_copy_gb_per_s": "Pinned copy, GB/s",
    "of_pinned_copy": "Of a pinned copy",
    "portable_gb_per_s": "Portable path, GB/s",
}
_PRODUCT_COLUMNS = {
    "product_slowdown_percent": "Products slowed by kvpool, %",
    "dma_product_slowdown_percent": "By plain DMA, %",
    "product_extra_points": "Difference, points",
    "beside_products_gb_per_s": "kvpool meanwhile, GB/s",
}


def summarize(samples: Mapping[str, Samples], errors: list[str], plan: Plan) -> dict[str, Any]:
    """Returns the report's document, in which a figure that was not measured is None."""

    def rows_for(*directions: Direction) -> list[Row]:
        return [
            {"layout": name, "direction": direction, **_figures(of_layout, direction, plan.is_gpu)}
            for name, of_layout in samples.items()
            for direction in directions
        ]

    rows = rows_for(*ONE_WAY)
    medians = {key: _median([row[key] for row in rows]) for key in _OVERALL_KEYS}
    overall = {key: None if value is None else min(1.0, value) for key, value in medians.items()}
    targets = []
    if rows:
        targets = _gpu_targets(rows) if plan.is_gpu else [_stand_in_target(overall)]
    return {
        "driver": "cuda" if plan.is_gpu else "stand-in",
        **overall,
        "note": _OVERALL_NOTE,
        "gpu": None,
        "torch": str(torch.__version__),
        "rows": rows,
        "both_directions": rows_for("both") if plan.is_gpu else None,
        "targets": targets,
        "errors": errors,
    }


def print_report(document: Mapping[str, Any]) -> None:
    rows = document["rows"]
    if document["driver"] == "cuda":
        _print_rows(document["gpu"], rows + document["both_directions"], _RATE_COLUMNS)
        _print_rows(document["gpu"], rows, _BUSY_COLUMNS)
        _print_rows(document["gpu"], rows, _PRODUCT_COLUMNS)
    else:
        _print_rows("The stand-in, not a GPU", rows, _BUSY_COLUMNS)
        print(f"\n{STAND_IN_NOTICE}")
    print()
    for target in document["targets"]:
        print(f"{'MET' if target['met'] else 'MISSED':6}  {target['target']}: {target['measured']}")
    for error in document["errors"]:
        print(f"FAILED  {error}")


def _figures(samples: Samples, direction: Direction, is_gpu: bool) -> Row:
    """Returns one row's figures. A ratio is the median of the ratios within each round."""
    rates = {name: x for (name, way), x in samples.bytes_per_s.items() if way == direction}
    percent = {
        name: [100 * (time - 1) for time in times]
        for (name, way), times in samples.product_time.items()
        if way == direction
    }

    def ratio(name: str, other: str) -> float | None:
        return _median([*map(operator.truediv, rates.get(name, ()), rates.get(other, ()))])

    def gb_per_s(name: str) -> float | None:
        return _median([rate / 1e9 for rate in rates.get(name, ())]) if is_gpu else None

    beside_native, beside_dma = percent.get("native", []), percent.get("pinned", [])
    return {
        "busy_over_idle": ratio("native, busy", "native"),
        "host_busy_over_idle": ratio("host, busy", "host"),
        "of_pinned_copy": ratio("native", "pinned"),
        "gb_per_s": gb_per_s("native"),
        "pinned_copy_gb_per_s": gb_per_s("pinned"),
        "portable_gb_per_s": gb_per_s("portable"),
        "beside_products_gb_per_s": gb_per_s("native, products"),
        "product_slowdown_percent": _median(beside_native),
        "dma_product_slowdown_percent": _median(beside_dma),
        "product_extra_points": _median([*map(operator.sub, beside_native, beside_dma)]),
    }


def _median(values: Sequence[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return round(statistics.median(measured), 3) if measured else None


def _gpu_targets(rows: Sequence[Row]) -> list[Row]:
    """Judges each target by the worst row."""

    def judge(target: str, key: str, worse: Callable[..., Any], limit: float) -> Row:
        worst = worse(rows, key=operator.itemgetter(key))
        return {
            "target": target.format(limit),
            "measured": f"{worst[key]:.3f} at worst ({worst['layout']}; {worst['direction']})",
            "met": worse(worst[key], limit) == limit,
        }

    return [
        judge("{:g} of a plain pinned copy", "of_pinned_copy", min, _LEAST_OF_PINNED_COPY),
        judge("{:g} of that beside a busy thread", "busy_over_idle", min, _LEAST_BUSY_OVER_IDLE),
        judge(
            "Matrix products slowed by at most {:g} points beyond plain DMA",
            "product_extra_points",
            max,
            _MOST_EXTRA_POINTS,
        ),
    ]


def _stand_in_target(overall: Row) -> Row:
    device, host = overall["busy_over_idle"], overall["host_busy_over_idle"]
    return {
        "target": "A busy thread costs the device path no greater share than the host path",
        "measured": f"they keep {device:.3f} and {host:.3f} of their idle rates",
        "met": device >= host,
    }


def _print_rows(title: str, rows: Sequence[Row], columns: Mapping[str, str]) -> None:
    def cells(row: Row) -> list[str]:
        figures = ("" if row[key] is None else f"{row[key]:.2f}" for key in columns)
        return [row["layout"], row["direction"], *figures]

    if rows:
        print_table((title, "Direction", *columns.values()), [*map(cells, rows)])
