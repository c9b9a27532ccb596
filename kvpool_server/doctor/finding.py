"""Defines the result that every check of `kvpool doctor` returns."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check, which is one line of the report or one object in its JSON."""

    state: Literal["ok", "warn", "fail"]
    check: str  # What was checked, such as "master".
    detail: str  # What was found.
    fix: str = ""  # What the user should do. It is empty if the state is "ok".
