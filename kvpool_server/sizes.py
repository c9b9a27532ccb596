"""Parses and formats sizes such as 4GB. Every size setting of kvpool is parsed here."""

import re
from fractions import Fraction

from kvpool_client._common.errors import ConfigError

SMALLEST_BYTES = 4096
LARGEST_BYTES = 1 << 50

_PREFIXES = ("", "K", "M", "G", "T")  # By their power of 1024.
_SIZE = re.compile(
    r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(?:([kmgt])(?:i?b|i)?|b)?", re.ASCII | re.IGNORECASE
)


def parse_size(setting: str, value: object) -> int:
    """Return the bytes, rounded down: 0, or 4 KiB to 1,024 TiB. All units are powers of 1024."""
    text = " ".join(str(value).split())
    shown = f"{setting}={text[:64]!r}"
    match = _SIZE.fullmatch(text) if len(text) <= 64 else None
    if not match:
        raise ConfigError(
            f"{shown} is not a size. Write bytes, or a number and one of B, KB, MB, GB, TB or KiB "
            "to TiB, such as 4GB."
        )
    number, prefix = match.groups(default="")
    size = Fraction(number) * 1024 ** _PREFIXES.index(prefix.upper())
    if 0 < size < SMALLEST_BYTES:
        raise ConfigError(
            f"{shown} is only {float(size):g} bytes, and the least is {SMALLEST_BYTES}. "
            f"Did you mean {number}GB?"
        )
    if size > LARGEST_BYTES:
        raise ConfigError(f"{shown} is past the limit of 1024TB. Check its unit.")
    return int(size)


def format_size(size_bytes: int) -> str:
    """Write a size in the largest unit that fits, such as "1.5 GiB"."""
    power = min(len(_PREFIXES) - 1, max(0, size_bytes.bit_length() - 1) // 10)
    if power == 0:
        return f"{size_bytes} B"
    return f"{size_bytes / 1024**power:.1f} {_PREFIXES[power]}iB"
