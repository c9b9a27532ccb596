"""A progress bar on stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_WIDTH = 25


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the fraction done."""
    step = 1 if sys.stderr.isatty() else 20  # A log gets few redraws.
    shown = -1

    def show(fraction: float) -> None:
        nonlocal shown
        if (percent := int(100 * min(fraction, 1)) // step * step) > shown:
            shown = percent
            bar = "#" * (percent * _WIDTH // 100)
            print(f"\r[{bar:<{_WIDTH}}] {percent:3}% {label}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if shown >= 0:
            print(file=sys.stderr)
