"""The engines, and which of them gets a request."""

import contextlib
from collections.abc import Iterator, Sequence

from kvpool_server.route.engines import Engine, Headers
from kvpool_server.route.locality import Locality
from kvpool_server.route.policy import Policy
from kvpool_server.route.pool import Pool
from kvpool_server.route.prompts import Json, Prompt


class Fleet:
    def __init__(self, pool: Pool, decoders: list[Engine], prefillers: list[Engine]) -> None:
        self.pool, self.decoders, self.prefillers = pool, decoders, prefillers
        self.locality = Locality(pool)
        self._engines = {engine.url: engine for engine in (*decoders, *prefillers)}
        self._policy = Policy(self._engines)

    async def choose(
        self, engines: Sequence[Engine], prompt: Prompt, headers: Headers, body: Json
    ) -> Engine:
        """Enter `serving` before the next await, so that a burst of requests sees its own load."""
        engines = [engine for engine in engines if engine.is_up] or engines
        urls = [engine.url for engine in engines]
        idlest = self._engines[self._policy.least_loaded(urls)]
        if not self.pool.is_up:
            return idlest
        shares = await self.locality.shares(engines, idlest, headers, body)
        return self._engines[self._policy.choose(urls, prompt, shares)]

    @contextlib.contextmanager
    def serving(self, engine: Engine, prompt: Prompt) -> Iterator[None]:
        self._policy.start(engine.url, prompt)
        try:
            yield
        finally:
            self._policy.finish(engine.url)
