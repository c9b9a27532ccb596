"""Keeps the list of engines current as they come and go."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

import aiohttp

from kvpool_server.route.engines.client import HEALTH_TIMEOUT_S, EngineClient
from kvpool_server.route.engines.discovery import EngineSource

logger = logging.getLogger(__name__)

_REMOVAL_INTERVAL_S = 1.0


class EngineRoster:
    """The engines that the sources list now. One that is in both roles only decodes."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        timeout_s: float,
        decoder_sources: Sequence[EngineSource],
        prefill_sources: Sequence[EngineSource],
    ) -> None:
        self.decoders: list[EngineClient] = []
        self.prefillers: list[EngineClient] = []
        self._http = http
        self._timeout_s = timeout_s
        self._decoder_sources = decoder_sources
        self._prefill_sources = prefill_sources
        self._engines: dict[str, EngineClient] = {}  # With those that are no longer listed.
        self._tasks: set[asyncio.Task[None]] = set()
        self._on_removed: Callable[[str], None] = lambda url: None

    @contextlib.asynccontextmanager
    async def running(self, on_removed: Callable[[str], None]) -> AsyncIterator[None]:
        """Follow the sources and check the engines, for the duration.

        `on_removed` is given the URL of an engine that has left and has no more requests.
        """
        self._on_removed = on_removed
        try:
            self._update()
            for source in (*self._decoder_sources, *self._prefill_sources):
                self._start(source.follow(self._update))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wait_for_first_checks(), HEALTH_TIMEOUT_S)
            yield
        finally:
            for task in self._tasks:
                task.cancel()

    async def _wait_for_first_checks(self) -> None:
        for source in (*self._decoder_sources, *self._prefill_sources):
            await source.has_answered.wait()
        for engine in self.decoders + self.prefillers:
            await engine.checked.wait()

    def _update(self) -> None:
        decoding = dict.fromkeys(url for source in self._decoder_sources for url in source.urls)
        listed = decoding | {url: None for source in self._prefill_sources for url in source.urls}
        for url in listed:
            if url not in self._engines:
                logger.info("engine %s has joined", url)
                self._engines[url] = EngineClient(url, self._http, self._timeout_s)
                self._start(self._monitor_until_removed(self._engines[url]))
        for url, engine in self._engines.items():
            engine.is_listed = url in listed
        self.decoders = [self._engines[url] for url in decoding]
        self.prefillers = [self._engines[url] for url in listed if url not in decoding]

    async def _monitor_until_removed(self, engine: EngineClient) -> None:
        monitor = self._start(engine.monitor())
        while engine.is_listed or engine.is_busy:
            await asyncio.sleep(_REMOVAL_INTERVAL_S)
        monitor.cancel()
        del self._engines[engine.url]
        self._on_removed(engine.url)
        logger.info("engine %s has left", engine.url)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
