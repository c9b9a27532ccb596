"""What one check found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    state: Literal["ok", "warn", "fail"]
    check: str
    detail: str
    fix: str = ""
