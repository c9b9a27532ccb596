"""Calls one engine over HTTP, and keeps track of whether it is alive."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import aiohttp

from kvpool_server.route.prompts import Json

logger = logging.getLogger(__name__)

Headers = Mapping[str, str]

_CHECK_EVERY_S, _CHECK_TIMEOUT_S = 1.0, 3.0
_FAULTS = (aiohttp.ClientError, asyncio.TimeoutError)
_NOT_REACHED = (aiohttp.ClientConnectorError, aiohttp.ServerTimeoutError)
_MAX_DEATHS = 3


class EngineFailed(Exception):
    """The fault is the engine's and not the request's, so another engine may succeed."""


class _NotReached(EngineFailed):
    pass


class DeadlyRequest(Exception):
    pass


class Deaths:
    """Keeps a request that crashes an engine from being passed on until all have crashed."""

    def __init__(self) -> None:
        self._count = 0

    def note(self, engine: "Engine", error: EngineFailed) -> None:
        self._count += not (engine.is_up or isinstance(error, _NotReached))
        if self._count >= _MAX_DEATHS:
            raise DeadlyRequest(
                f"{self._count} engines died with this request, so no more get it. See their logs."
            )


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # vLLM closes a connection that has been idle for 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=_CHECK_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class Engine:
    def __init__(self, url: str, session: aiohttp.ClientSession, patience_s: float) -> None:
        self.url, self._session, self._patience_s = url, session, patience_s
        self.is_up = True
        self._answered_at = time.monotonic()
        self._hang_ups: set[Callable[[], object]] = set()  # One for each open call.

    @contextlib.asynccontextmanager
    async def call(
        self, method: str, path: str, headers: Headers, data: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving early closes the connection, which is how vLLM is told to stop."""
        request = self._session.request(
            method, self.url + path, headers=headers, data=data, allow_redirects=False
        )
        opening = asyncio.ensure_future(request)

        def hang_up() -> None:
            if not opening.cancel() and not opening.cancelled() and not opening.exception():
                opening.result().close()

        self._hang_ups.add(hang_up)
        try:
            await asyncio.wait([opening])
            if opening.cancelled():
                raise EngineFailed("it is silent")
            yield opening.result()
        except _FAULTS as error:
            self._set_up(False, repr(error))
            kind = _NotReached if isinstance(error, _NOT_REACHED) else EngineFailed
            raise kind(repr(error)) from None
        finally:
            self._hang_ups.discard(hang_up)
            hang_up()

    async def ask(self, path: str, headers: Headers, data: bytes | None = None) -> Json | None:
        """None if the engine refuses."""
        async with self.call("POST" if data else "GET", path, headers, data) as response:
            document: Any = await response.json() if response.ok else None
        return document if isinstance(document, dict) else None

    async def check(self) -> bool:
        timeout = aiohttp.ClientTimeout(_CHECK_TIMEOUT_S)
        try:
            url = f"{self.url}/health"
            async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
                self._answered_at = time.monotonic()
                self._set_up(response.status < 500, f"its health is {response.status}")
        except _FAULTS as error:
            self._set_up(False, repr(error))
        return self.is_up

    async def watch(self) -> None:
        """A long answer and a frozen engine look alike, but for the health check."""
        while True:
            if not await self.check() and time.monotonic() > self._answered_at + self._patience_s:
                for hang_up in list(self._hang_ups):
                    hang_up()
            await asyncio.sleep(_CHECK_EVERY_S)

    def _set_up(self, is_up: bool, fault: str) -> None:
        if is_up != self.is_up:
            logger.warning("engine %s is %s", self.url, "back" if is_up else f"down: {fault}")
        self.is_up = is_up
