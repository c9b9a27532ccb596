"""Chooses the engine for a request, from the engines' health and load and the pool's scores."""

import contextlib
from collections.abc import Iterator, Sequence

from kvpool_server.route.bodies.body import RequestBody
from kvpool_server.route.engines.client import EngineClient, Headers
from kvpool_server.route.engines.roster import EngineRoster
from kvpool_server.route.locality import LocalityScorer
from kvpool_server.route.policy import RoutingPolicy
from kvpool_server.route.pool_client import PoolClient
from kvpool_server.route.prefixes import PromptPrefixes

# Only so many of a prompt's prefixes are remembered before an engine accepts it. Otherwise a few
# prompts that are too long for any engine would push out those of every other client.
_MAX_UNCONFIRMED_PREFIXES = 256


class EngineSelector:
    """The router's engines, and the state that all requests share to choose between them."""

    def __init__(self, pool: PoolClient, locality: LocalityScorer, roster: EngineRoster) -> None:
        self.pool = pool
        self.locality = locality
        self.roster = roster
        self._policy = RoutingPolicy()

    async def choose(
        self, engines: Sequence[EngineClient], headers: Headers, body: RequestBody
    ) -> EngineClient | None:
        """Choose one of `engines`. Returns None if they have all left or gone to sleep.

        Enter `track_request` before the next await, so that the next choice sees this request.
        """
        least_loaded = self.least_loaded(engines)
        if not least_loaded or not self.pool.is_up:
            return least_loaded
        shares = await self.locality.shares(
            [*_usable(engines).values()], least_loaded, headers, body
        )
        if not (usable := _usable(engines)):
            return None
        return usable[self._policy.choose([*usable], body.outline.prefixes, shares)]

    def least_loaded(self, engines: Sequence[EngineClient]) -> EngineClient | None:
        usable = _usable(engines)
        return usable[self._policy.least_loaded([*usable])] if usable else None

    @contextlib.contextmanager
    def track_request(self, engine: EngineClient, prompt: PromptPrefixes) -> Iterator[None]:
        """Count a request in the engine's load for the duration, and remember how it starts."""
        self._policy.start(engine.url, prompt.head(_MAX_UNCONFIRMED_PREFIXES))
        engine.num_requests += 1
        engine.num_in_flight += 1
        try:
            yield
        finally:
            engine.num_in_flight -= 1
            self._policy.finish(engine.url)

    def record_accepted(self, engine: EngineClient, prompt: PromptPrefixes) -> None:
        """Remember the whole of a prompt that an engine has begun to answer."""
        self._policy.remember(engine.url, prompt)

    def forget(self, url: str) -> None:
        """Drop what is known of an engine that has left."""
        self._policy.forget(url)
        self.locality.forget(url)


def _usable(engines: Sequence[EngineClient]) -> dict[str, EngineClient]:
    """The engines that may get a request, by URL. Those that are down may only if all are."""
    awake = {e.url: e for e in engines if e.is_listed and not e.is_asleep}
    return {url: engine for url, engine in awake.items() if engine.is_up} or awake
