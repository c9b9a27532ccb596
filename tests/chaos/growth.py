"""Whether the processes' memory, descriptors and threads stay flat."""

from statistics import median

# Connections open when they are first needed, and an allocator keeps some of what is freed.
SLACK = {"MiB": 8, "descriptors": 10, "threads": 6}


def early_and_late(samples):
    """By process and measure, the medians of the first and the last third of the samples."""
    third = max(1, len(samples) // 3)
    return {
        (name, measure): tuple(
            median(sample[name][measure] for sample in part)
            for part in (samples[:third], samples[-third:])
        )
        for name in samples[0]
        for measure in SLACK
    }


def leaks(samples):
    return [
        f"{name} grew from {early:.0f} to {late:.0f} {measure}"
        for (name, measure), (early, late) in early_and_late(samples).items()
        if late > early + SLACK[measure]
    ]
