"""The rule that chooses an engine, by cached prefix and by load. It uses no I/O and no clock."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kvpool_server.route.prefixes import PromptPrefixes

# About two million tokens of text for each engine.
_MAX_REMEMBERED_PREFIXES = 16_384
# An engine is skipped while its load is above _LOAD_FACTOR times the mean, plus _LOAD_SLACK.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 2
# A block in the pool must still be loaded, so it counts for less than one in the engine's cache.
_POOL_WEIGHT = 0.5
# Scores this close to the best count as equal: so small a gain is not worth a longer queue.
_SCORE_MARGIN = 0.1


@dataclass
class _EngineHistory:
    """What the router has sent to one engine, from which it guesses what that engine has cached."""

    load: int = 0  # Requests in flight.
    last_request_number: int = 0
    digests: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # The oldest first.

    def had_previous_turn(self, prompt: PromptPrefixes) -> bool:
        """Whether this engine was sent the request whose answer the prompt continues."""
        return bool(prompt.num_answered) and prompt.digests[prompt.num_answered - 1] in self.digests

    def cached_share(self, prompt: PromptPrefixes) -> float:
        """The share of the prompt, from 0 to 1, in the longest prefix that this engine has seen."""
        num_seen = sum(1 for _ in itertools.takewhile(self.digests.__contains__, prompt.digests))
        return prompt.sizes_bytes[num_seen - 1] / prompt.size_bytes if num_seen else 0.0


class RoutingPolicy:
    """Prefers the engine that has most of a prompt, unless it is overloaded.

    Engines are given by name. Call `start` and `finish` around each request.
    """

    def __init__(self, engines: Iterable[str] = ()) -> None:
        self._histories = defaultdict(_EngineHistory, {name: _EngineHistory() for name in engines})
        self._request_numbers = itertools.count(1)

    def choose(
        self, engines: Sequence[str], prompt: PromptPrefixes, pool_shares: Mapping[str, float]
    ) -> str:
        """`pool_shares` is the share of the prompt, from 0 to 1, that each engine's host holds."""
        histories = self._histories
        mean_load = sum(histories[engine].load for engine in engines) / len(engines)
        scores = {
            engine: histories[engine].cached_share(prompt)
            + _POOL_WEIGHT * pool_shares.get(engine, 0.0)
            for engine in engines
            if histories[engine].load <= _LOAD_FACTOR * mean_load + _LOAD_SLACK
        }
        threshold = max(scores.values()) - _SCORE_MARGIN
        best = [engine for engine, score in scores.items() if score >= threshold]
        # Agents share long system prompts, so a conversation's own part is often within the margin.
        return self.least_loaded(
            [e for e in best if histories[e].had_previous_turn(prompt)] or best
        )

    def least_loaded(self, engines: Sequence[str]) -> str:
        """The engine with the fewest requests in flight. Of equals, the least recently used."""
        histories = self._histories
        return min(engines, key=lambda e: (histories[e].load, histories[e].last_request_number))

    def start(self, engine: str, prompt: PromptPrefixes) -> None:
        history = self._histories[engine]
        history.load += 1
        history.last_request_number = next(self._request_numbers)
        self.remember(engine, prompt)

    def remember(self, engine: str, prompt: PromptPrefixes) -> None:
        history = self._histories[engine]
        for digest in reversed(prompt.digests):  # Tails are evicted first, as in an engine.
            history.digests[digest] = None
            history.digests.move_to_end(digest)
        while len(history.digests) > _MAX_REMEMBERED_PREFIXES:
            history.digests.popitem(last=False)

    def finish(self, engine: str) -> None:
        self._histories[engine].load -= 1

    def forget(self, engine: str) -> None:
        self._histories.pop(engine, None)
