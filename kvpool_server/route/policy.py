"""Chooses an engine. It does no I/O and reads no clock."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kvpool_server.route.prompts import Prompt

# About two million tokens of text for each engine.
_REMEMBERED_MARKS = 16_384
# An engine is passed over while it has more requests than this allows beside the mean.
_LOAD_FACTOR, _LOAD_SLACK = 1.25, 2
# A block in its host's memory must still be loaded, and one in its own cache need not be.
_POOL_WEIGHT = 0.5
# Holding this much more of a prompt than another engine is not worth a longer queue.
_MARGIN = 0.1


@dataclass
class _Record:
    load: int = 0  # Requests in flight.
    last_turn: int = 0
    marks: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # The oldest first.

    def share_of(self, prompt: Prompt) -> float:
        known = sum(1 for _ in itertools.takewhile(self.marks.__contains__, prompt.marks))
        return prompt.ends[known - 1] / prompt.size if known else 0.0


class Policy:
    def __init__(self, engines: Iterable[str]) -> None:
        self._records = {engine: _Record() for engine in engines}
        self._turns = itertools.count(1)

    def choose(self, engines: Sequence[str], prompt: Prompt, pooled: Mapping[str, float]) -> str:
        """`pooled` is the share of the prompt, from 0 to 1, that each engine's host holds."""
        records = self._records
        mean = sum(records[engine].load for engine in engines) / len(engines)
        shares = {
            engine: records[engine].share_of(prompt) + _POOL_WEIGHT * pooled.get(engine, 0.0)
            for engine in engines
            if records[engine].load <= _LOAD_FACTOR * mean + _LOAD_SLACK
        }
        enough = max(shares.values()) - _MARGIN
        return self.least_loaded([engine for engine, share in shares.items() if share >= enough])

    def least_loaded(self, engines: Sequence[str]) -> str:
        """Equals take turns."""
        return min(engines, key=lambda e: (self._records[e].load, self._records[e].last_turn))

    def start(self, engine: str, prompt: Prompt) -> None:
        record = self._records[engine]
        record.load += 1
        record.last_turn = next(self._turns)
        for mark in reversed(prompt.marks):  # Tails are forgotten first, as engines do.
            record.marks[mark] = None
            record.marks.move_to_end(mark)
        while len(record.marks) > _REMEMBERED_MARKS:
            record.marks.popitem(last=False)

    def finish(self, engine: str) -> None:
        self._records[engine].load -= 1
