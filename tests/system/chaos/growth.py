"""Detects leaks, as growth in a process's memory, descriptors or threads over a run."""

from statistics import median

# Connections open when they are first needed, and an allocator keeps some of what is freed.
SLACK = {"MiB": 8, "descriptors": 10, "threads": 6}


def early_and_late(samples):
    """Returns, by process and measure, the medians of the first and last third of the samples."""
    levels = {}
    for name in sorted({name for sample in samples for name in sample}):
        own = [sample[name] for sample in samples if name in sample]
        third = max(1, len(own) // 3)
        for measure in SLACK:
            series = [usage[measure] for usage in own]
            levels[name, measure] = (median(series[:third]), median(series[-third:]))
    return levels


def leaks(samples):
    """Describes each measure that grew by more than its slack."""
    return [
        f"{name} grew from {early:.0f} to {late:.0f} {measure}"
        for (name, measure), (early, late) in early_and_late(samples).items()
        if late > early + SLACK[measure]
    ]
