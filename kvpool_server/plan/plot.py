"""Plots a plan: hit rate, prefill saved and bandwidth, for each size of memory and disk."""

from collections.abc import Sequence
from pathlib import Path

from kvpool_server.plan.simulation import Prediction
from kvpool_server.replay.plot import save_figure
from kvpool_server.sizes import format_size

_GIB = 1 << 30
# A panel's label, its field of Prediction, and what to multiply that by.
_PANELS = (
    ("Hit rate, %", "hit_rate", 100),
    ("Reads, GiB/s", "read_bytes_per_s", 1 / _GIB),
    ("Disk reads, GiB/s", "disk_read_bytes_per_s", 1 / _GIB),
    ("Prefill saved, %", "prefill_saved", 100),
    ("Writes, GiB/s", "write_bytes_per_s", 1 / _GIB),
    ("Disk writes, GiB/s", "disk_write_bytes_per_s", 1 / _GIB),
)


def plot_plan(path: Path, title: str, predictions: Sequence[Prediction]) -> None:
    """Write a panel for each figure, with memory along the bottom and a line for each disk."""
    from matplotlib.figure import Figure

    memories = sorted({each.memory_bytes for each in predictions})
    disks = sorted({each.disk_bytes for each in predictions})
    panels = [
        (label, name, scale)
        for label, name, scale in _PANELS
        if getattr(predictions[0], name) is not None and (disks[-1] or not name.startswith("disk"))
    ]
    figure = Figure(figsize=(2.2 * len(panels), 6.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for number, (label, name, scale) in enumerate(panels, 1):
        axes = figure.add_subplot(2, len(panels) // 2, number)
        for disk in disks:
            row = [each for each in predictions if each.disk_bytes == disk]
            axes.plot(
                [each.memory_bytes for each in row],
                [scale * getattr(each, name) for each in row],
                marker="o",
                clip_on=False,
                label=f"{format_size(disk)} of disk" if disk else "No disk",
            )
        axes.set(xscale="log", xlabel="Memory", ylabel=label)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        ticks = memories[:: 1 + len(memories) // 6]
        axes.set_xticks(ticks, [format_size(tick) for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].legend(loc="lower right")
    save_figure(figure, path)
