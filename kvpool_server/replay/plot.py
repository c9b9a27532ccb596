"""Plots hit rate against capacity."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvpool_client._common.errors import ConfigError
from kvpool_server.replay.player import ReplayResult

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Check that a plot can be written to `path`, so as not to fail after a long replay."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"--plot {path} must end in one of {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise ConfigError(f"--plot {path} is in a folder that does not exist.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ConfigError(
            "--plot needs matplotlib. In kvpool's source folder, run: pip install '.[plot]'"
        ) from None


def plot(path: Path, traces: Mapping[str, Sequence[ReplayResult]]) -> None:
    """Write a figure with a panel for each trace, and in it a line for each eviction policy."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(traces), 3.5), layout="constrained")
    for number, (name, results) in enumerate(traces.items(), 1):
        axes = figure.add_subplot(1, len(traces), number)
        for eviction in dict.fromkeys(result.eviction for result in results):
            points = [
                (r.capacity_blocks, 100 * r.hit_rate) for r in results if r.eviction == eviction
            ]
            axes.plot(*zip(*sorted(points), strict=True), marker="o", label=eviction)
        axes.set_title(name, parse_math=False)
        axes.set(xscale="log", xlabel="Capacity, blocks", ylabel="Hit rate, %", ylim=(0, None))
        capacities = sorted({result.capacity_blocks for result in results})
        ticks = capacities[:: 1 + len(capacities) // 7]
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    save_figure(figure, path)


def save_figure(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path, dpi=90)
    except OSError as error:
        raise ConfigError(f"cannot write --plot {path}: {error.strerror}") from None
