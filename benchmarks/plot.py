"""Draws the figure of docs/performance.md from that page's tables: `python -m benchmarks.plot`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# The columns that give kvpool's cost as a multiple of a peer's, by their table's first heading.
_COSTS = {
    "Master": {"Master CPU for a request": 2},
    "A conversation stays on one host": {"Eight hosts: network bytes": 4, "Eight hosts: load": 5},
    "Setup": {"vLLM: time to first token on a hit": 4},
    "Backend": {"SGLang: load of a hit": 3},
}


def ratios() -> dict[str, float]:
    """Returns how many times better kvpool is than Mooncake's best variant, by measure."""
    found = {}
    for table in re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE):
        header, _, *rows = (re.split(r" *\| *", line)[1:-1] for line in table.splitlines())
        peers = [row for row in rows if "Mooncake" in row[0]]
        if header[1] == "Put, GB/s":
            for name, column in (("put", 3), ("get", 4)):
                found[f"{header[0]}: {name}"] = min(float(row[column]) for row in peers)
        elif header[0] == "Work":
            found |= {row[0].rpartition(",")[0]: float(row[4]) for row in rows}
        elif header[0] in _COSTS:
            for name, column in _COSTS[header[0]].items():
                found[name] = 1 / max(float(row[column].split()[0]) for row in peers)
    return found


def main() -> None:
    figure, found = Figure(figsize=(8, 5.2), layout="constrained"), ratios()
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in found.values()]
    bars = axes.barh([*found], [ratio - 1 for ratio in found.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in found.values()], padding=3)
    axes.set(xscale="log", xlim=(0.1, 60), xlabel="Times better than Mooncake Store")
    axes.set_xticks([0.1, 0.3, 1, 3, 10, 30], ["0.1", "0.3", "1", "3", "10", "30"])
    axes.invert_yaxis()
    figure.savefig(DOCS / "img/speed.png", dpi=100)


if __name__ == "__main__":
    main()
