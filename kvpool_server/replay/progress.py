"""A progress bar on stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_WIDTH = 25


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Show a bar while the context lasts. Yields a function that takes the fraction done."""
    step_percent = 1 if sys.stderr.isatty() else 20  # A log gets few redraws.
    shown_percent = -1

    def show(fraction: float) -> None:
        nonlocal shown_percent
        percent = int(100 * min(fraction, 1)) // step_percent * step_percent
        if percent > shown_percent:
            shown_percent = percent
            bar = "#" * (percent * _WIDTH // 100)
            print(f"\r[{bar:<{_WIDTH}}] {percent:3}% {label}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if shown_percent >= 0:
            print(file=sys.stderr)
