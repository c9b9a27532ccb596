"""Decides which engines a request may still try, and what its client is told when none is left."""

import logging
from collections.abc import Iterable

from kvpool_server.route.engines.client import EngineClient
from kvpool_server.route.errors import (
    ConnectionLost,
    EngineFailed,
    EngineUnreachable,
    MalformedReply,
    RequestFailed,
)

logger = logging.getLogger(__name__)

_MAX_CRASHES = 3


class Failover:
    """The failures of one request."""

    def __init__(self) -> None:
        self._failures: dict[EngineClient, EngineFailed] = {}  # The latest last.
        self._num_crashes = 0

    def untried(self, engines: Iterable[EngineClient]) -> list[EngineClient]:
        """Those of `engines` that have not failed this request."""
        return [engine for engine in engines if engine.is_listed and engine not in self._failures]

    def record(self, engine: EngineClient, error: EngineFailed) -> None:
        """Raises RequestFailed if the request may be what crashes engines, so that no more do."""
        logger.warning("engine %s failed a request: %s", engine.url, error)
        engine.num_failures += 1
        self._failures[engine] = error
        went_down = not engine.is_up and not isinstance(error, EngineUnreachable)
        if went_down or isinstance(error, ConnectionLost):
            self._num_crashes += 1
        if self._num_crashes >= _MAX_CRASHES:
            died = f"{self._num_crashes} engines died with this request"
            raise RequestFailed(502, f"{died}, so no more get it. See their logs.")

    def give_up(self, engines: Iterable[EngineClient], problem: str = "") -> RequestFailed:
        """The error for the client, once none of `engines` can take the request."""
        listed = set(engines)
        failures = [(e.url, error) for e, error in self._failures.items() if e in listed]
        for url, error in failures:
            if isinstance(error, MalformedReply):
                message = f"the answer of {url} is malformed: {error}. See that engine's log."
                return RequestFailed(502, message)
        if not problem and listed and all(engine.is_asleep for engine in listed):
            problem = "every engine is asleep. Wake one with its /wake_up."
        problem = problem or "no engine answers. Start one, or correct the router's --engine."
        if failures:
            problem += " {} was tried last: {}".format(*failures[-1])
        return RequestFailed(503, problem)
