"""Chooses the engine for a request, from the engines' health and load and the pool's scores."""

import contextlib
from collections.abc import Iterator, Sequence

from kvpool_server.route.engines import EngineClient, Headers
from kvpool_server.route.locality import LocalityScorer
from kvpool_server.route.policy import RoutingPolicy
from kvpool_server.route.pool_client import PoolClient
from kvpool_server.route.prefixes import Json, PromptPrefixes


class EngineSelector:
    """The router's engines, and the state that all requests share to choose between them."""

    def __init__(
        self,
        pool: PoolClient,
        locality: LocalityScorer,
        decoders: list[EngineClient],
        prefillers: list[EngineClient],
    ) -> None:
        self.pool = pool
        self.locality = locality
        self.decoders = decoders
        self.prefillers = prefillers
        self._engines = {engine.url: engine for engine in (*decoders, *prefillers)}
        self._policy = RoutingPolicy(self._engines)

    async def choose(
        self, engines: Sequence[EngineClient], prompt: PromptPrefixes, headers: Headers, body: Json
    ) -> EngineClient:
        """Choose one of `engines`. It is one that is down only if all are.

        Enter `track_request` before the next await, so that the next choice sees this request.
        """
        engines = [engine for engine in engines if engine.is_up] or engines
        urls = [engine.url for engine in engines]
        least_loaded = self._engines[self._policy.least_loaded(urls)]
        if not self.pool.is_up:
            return least_loaded
        pool_shares = await self.locality.shares(engines, least_loaded, headers, body)
        return self._engines[self._policy.choose(urls, prompt, pool_shares)]

    @contextlib.contextmanager
    def track_request(self, engine: EngineClient, prompt: PromptPrefixes) -> Iterator[None]:
        """Count a request in the engine's load for the duration, and remember its prompt."""
        self._policy.start(engine.url, prompt)
        try:
            yield
        finally:
            self._policy.finish(engine.url)
