"""Calls one engine over HTTP, and keeps track of whether it is up."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import aiohttp

from kvpool_server.route.prefixes import Json

logger = logging.getLogger(__name__)

Headers = Mapping[str, str]

_HEALTH_INTERVAL_S = 1.0
_HEALTH_TIMEOUT_S = 3.0
_HTTP_ERRORS = (aiohttp.ClientError, asyncio.TimeoutError)
_CONNECT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ServerTimeoutError)
_MAX_CRASHES = 3


class EngineFailed(Exception):
    """The fault is the engine's and not the request's, so another engine may succeed."""


class _EngineUnreachable(EngineFailed):
    """No connection was made, so the engine never saw the request."""


class TooManyCrashes(Exception):
    """Several engines went down while they had one request, which may be the cause."""


class CrashCounter:
    """Counts the engines that went down with one request, so that it cannot crash them all."""

    def __init__(self) -> None:
        self._count = 0

    def record_failure(self, engine: "EngineClient", error: EngineFailed) -> None:
        """Raises TooManyCrashes once no more engines should get the request."""
        if not engine.is_up and not isinstance(error, _EngineUnreachable):
            self._count += 1
        if self._count >= _MAX_CRASHES:
            raise TooManyCrashes(
                f"{self._count} engines died with this request, so no more get it. See their logs."
            )


def open_http_client() -> aiohttp.ClientSession:
    """Open the connection pool that every EngineClient shares."""
    return aiohttp.ClientSession(
        # vLLM closes a connection that has been idle for 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=_HEALTH_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class EngineClient:
    """The HTTP client of one engine.

    Its calls have no timeout, since a long generation looks the same as a frozen engine. Instead,
    they are all aborted once the engine has ignored health checks for `timeout_s`.
    """

    def __init__(self, url: str, http: aiohttp.ClientSession, timeout_s: float) -> None:
        self.url = url
        self.is_up = True
        self._http = http
        self._timeout_s = timeout_s
        self._answered_at = time.monotonic()  # The last health check that had any reply.
        self._abort_callbacks: set[Callable[[], None]] = set()  # One for each open call.

    @contextlib.asynccontextmanager
    async def call(
        self, method: str, path: str, headers: Headers, data: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request, and yield the response once its headers arrive. Raises EngineFailed.

        Leaving early closes the connection, which is how vLLM is told to stop.
        """
        request = self._http.request(
            method, self.url + path, headers=headers, data=data, allow_redirects=False
        )
        sending = asyncio.ensure_future(request)

        def abort() -> None:
            if not sending.done():
                sending.cancel()
            elif not sending.cancelled() and sending.exception() is None:
                sending.result().close()

        self._abort_callbacks.add(abort)
        try:
            await asyncio.wait([sending])
            if sending.cancelled():
                raise EngineFailed("it is silent")
            yield sending.result()
        except _HTTP_ERRORS as error:
            self._record_health(False, repr(error))
            kind = _EngineUnreachable if isinstance(error, _CONNECT_ERRORS) else EngineFailed
            raise kind(repr(error)) from None
        finally:
            self._abort_callbacks.discard(abort)
            abort()

    async def fetch_json(
        self, path: str, headers: Headers, data: bytes | None = None
    ) -> Json | None:
        """POST `data`, or GET without it. Returns the JSON object, or None for any other reply."""
        async with self.call("POST" if data else "GET", path, headers, data) as response:
            document: Any = await response.json() if response.ok else None
        return document if isinstance(document, dict) else None

    async def check_health(self) -> bool:
        """Call /health, and return the new value of `is_up`."""
        timeout = aiohttp.ClientTimeout(_HEALTH_TIMEOUT_S)
        try:
            url = f"{self.url}/health"
            async with self._http.get(url, timeout=timeout, allow_redirects=False) as response:
                self._answered_at = time.monotonic()
                self._record_health(response.status < 500, f"its health is {response.status}")
        except _HTTP_ERRORS as error:
            self._record_health(False, repr(error))
        return self.is_up

    async def monitor_health(self) -> None:
        """Check the engine until cancelled, and abort its calls if it is silent for too long."""
        while True:
            is_up = await self.check_health()
            if not is_up and time.monotonic() > self._answered_at + self._timeout_s:
                for abort in list(self._abort_callbacks):
                    abort()
            await asyncio.sleep(_HEALTH_INTERVAL_S)

    def _record_health(self, is_up: bool, reason_if_down: str) -> None:
        if is_up != self.is_up:
            state = "back" if is_up else f"down: {reason_if_down}"
            logger.warning("engine %s is %s", self.url, state)
        self.is_up = is_up
