"""Formats text and tables so that they are safe to print."""

from collections.abc import Iterator, Sequence


def printable(text: str) -> str:
    """Escape control codes. Names come from clients, and must not control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield a blank line and then the aligned table, or nothing if there are no rows."""
    if not rows:
        return
    cells = [[*map(printable, row)] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
