"""Calls one engine over HTTP, and keeps track of whether it is up and awake."""

import asyncio
import contextlib
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from kvpool_server.route.bodies.body import OutgoingBody
from kvpool_server.route.errors import (
    ConnectionLost,
    EngineFailed,
    EngineUnreachable,
    MalformedReply,
    TruncatedReply,
)
from kvpool_server.route.prefixes import Json

logger = logging.getLogger(__name__)

Headers = Mapping[str, str]

HEALTH_TIMEOUT_S = 3.0
HTTP_ERRORS = (aiohttp.ClientError, HttpProcessingError, asyncio.TimeoutError)
_HEALTH_INTERVAL_S = 1.0
# An engine without /is_sleeping cannot be put to sleep, and logs each request for it.
_NO_SLEEP_MODE_INTERVAL_S = 10.0
_MAX_JSON_BYTES = 16 << 20


def open_http_client() -> aiohttp.ClientSession:
    """Open the connection pool that every EngineClient shares."""
    return aiohttp.ClientSession(
        # vLLM closes a connection that has been idle for 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=HEALTH_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def read_past(reply: aiohttp.ClientResponse, limit_bytes: int) -> bytearray:
    """Read a reply until it ends, or until more than `limit_bytes` have been read."""
    content = bytearray()
    while len(content) <= limit_bytes and (chunk := await reply.content.readany()):
        content += chunk
    return content


def parse_object(data: bytes | bytearray) -> Json:
    """Parse what an engine sent. Raises MalformedReply unless it is a JSON object."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(data), dict):
            return document
    raise MalformedReply(f"it sent {bytes(data[:100])!r}, which is not a JSON object")


@dataclass(eq=False)
class _OpenCall:
    """A request that an engine has not finished answering."""

    sending: asyncio.Future[aiohttp.ClientResponse]
    last_output_at: Callable[[], float]
    started_at: float = field(default_factory=time.monotonic)
    abort_reason: str = ""

    def abort(self, reason: str) -> None:
        self.abort_reason = reason
        if not self.sending.done():
            self.sending.cancel()
        elif not self.sending.cancelled() and self.sending.exception() is None:
            self.sending.result().close()


class EngineClient:
    """The HTTP client of one engine.

    Its calls have no timeout, since a long generation looks the same as a frozen engine. Instead,
    they are aborted once the engine has ignored health checks, or has slept, for `timeout_s`.
    """

    def __init__(self, url: str, http: aiohttp.ClientSession, timeout_s: float) -> None:
        self.url = url
        self.is_up = False
        self.is_asleep = False
        self.is_listed = True  # Once it is not, it only finishes the requests that it has.
        self.checked = asyncio.Event()  # Set after the first health check.
        self.num_in_flight = 0
        self.num_requests = 0
        self.num_failures = 0
        self._encoded_url = str(URL(url)).rstrip("/")
        self._http = http
        self._timeout_s = timeout_s
        self._answered_at = time.monotonic()  # The last health check that had any reply.
        self._awake_at = -math.inf  # The last time at which it was known to be awake.
        self._asleep_since = math.inf
        self._calls: set[_OpenCall] = set()

    @property
    def is_ready(self) -> bool:
        return self.is_up and not self.is_asleep

    @property
    def is_busy(self) -> bool:
        return bool(self.num_in_flight or self._calls)

    @contextlib.asynccontextmanager
    async def call(
        self,
        method: str,
        target: str,
        headers: Headers,
        body: OutgoingBody | None = None,
        last_output_at: Callable[[], float] = lambda: -math.inf,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request, and yield the response once its headers arrive. Raises EngineFailed.

        `target` is a path and a query, percent-encoded. `last_output_at` gives the time at which
        the caller last passed some of the answer on. Leaving early closes the connection, which
        is how vLLM is told to stop.
        """
        if body:
            headers = {**headers, "content-length": str(body.size_bytes)}
        request = self._http.request(
            method,
            URL(self._encoded_url + target, encoded=True),
            headers=headers,
            data=body.chunks() if body else None,
            allow_redirects=False,
        )
        call = _OpenCall(asyncio.ensure_future(request), last_output_at)
        self._calls.add(call)
        try:
            await asyncio.wait([call.sending])
            if call.sending.cancelled():
                raise EngineFailed(call.abort_reason)
            yield call.sending.result()
        except HTTP_ERRORS as error:
            raise self._failure_of(call, error) from None
        finally:
            self._calls.discard(call)
            call.abort("it has ended")

    async def fetch_json(
        self, path: str, headers: Headers, body: OutgoingBody | None = None
    ) -> Json | None:
        """POST `body`, or GET without it. Returns the JSON object, or None for an error status."""
        async with self.call("POST" if body else "GET", path, headers, body) as reply:
            content = await read_past(reply, _MAX_JSON_BYTES)
        return parse_object(content) if reply.ok and len(content) <= _MAX_JSON_BYTES else None

    async def check_health(self) -> bool:
        """Call /health, and return the new value of `is_up`."""
        timeout = aiohttp.ClientTimeout(HEALTH_TIMEOUT_S)
        try:
            url = f"{self.url}/health"
            async with self._http.get(url, timeout=timeout, allow_redirects=False) as response:
                self._answered_at = time.monotonic()
                self._record_health(response.status < 500, f"its health is {response.status}")
        except HTTP_ERRORS as error:
            self._record_health(False, _describe(error))
        return self.is_up

    async def monitor(self) -> None:
        """Keep `is_up` and `is_asleep` current, until cancelled."""
        interval_s = await self._check_sleep()  # So it is never taken for ready while it sleeps.
        await asyncio.gather(self._monitor_health(), self._monitor_sleep(interval_s))

    async def _monitor_health(self) -> None:
        while True:
            is_up = await self.check_health()
            if not is_up and time.monotonic() > self._answered_at + self._timeout_s:
                for call in list(self._calls):
                    call.abort("it is silent")
            await asyncio.sleep(_HEALTH_INTERVAL_S)

    async def _monitor_sleep(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            interval_s = await self._check_sleep()
            # An engine can finish its running requests before it sleeps, so leave those that move.
            for call in list(self._calls):
                active_at = max(self._asleep_since, call.started_at, call.last_output_at())
                if time.monotonic() > active_at + self._timeout_s:
                    call.abort("it is asleep")

    async def _check_sleep(self) -> float:
        """Call /is_sleeping, and return the time until the next call.

        A sleeping vLLM passes its health check, and holds requests until it wakes.
        """
        asked_at = time.monotonic()
        try:
            reply = await asyncio.wait_for(self.fetch_json("/is_sleeping", {}), HEALTH_TIMEOUT_S)
        except MalformedReply:
            reply = None
        except (EngineFailed, asyncio.TimeoutError):
            return _HEALTH_INTERVAL_S
        is_asleep = reply is not None and reply.get("is_sleeping") is True
        if is_asleep != self.is_asleep:
            logger.info("engine %s is %s", self.url, "asleep" if is_asleep else "awake")
        if not is_asleep:
            self._awake_at, self._asleep_since = asked_at, math.inf
        elif not self.is_asleep:
            self._asleep_since = time.monotonic()
            for call in list(self._calls):
                if call.started_at > max(self._awake_at, call.last_output_at()):
                    call.abort("it is asleep")  # The request may have arrived too late to start.
        self.is_asleep = is_asleep
        return _NO_SLEEP_MODE_INTERVAL_S if reply is None else _HEALTH_INTERVAL_S

    def _failure_of(self, call: _OpenCall, error: Exception) -> EngineFailed:
        """Only a failure to connect marks the engine as down. One request may cause any other."""
        reason = _describe(error)
        if call.abort_reason:
            return EngineFailed(call.abort_reason)
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ServerTimeoutError):
            if self.checked.is_set():
                self._record_health(False, reason)
            return EngineUnreachable(reason)
        if isinstance(error, aiohttp.ClientPayloadError):
            return TruncatedReply(reason)
        if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
            return MalformedReply(reason)
        return ConnectionLost(reason)

    def _record_health(self, is_up: bool, reason_if_down: str) -> None:
        was_up = self.is_up or not self.checked.is_set()
        if is_up != was_up:
            state = "back" if is_up else f"down: {reason_if_down}"
            logger.warning("engine %s is %s", self.url, state)
        self.is_up = is_up
        self.checked.set()


def _describe(error: Exception) -> str:
    """One line for a log. The repr of some of aiohttp's errors has the client's API key."""
    return f"{type(error).__name__}({str(error)[:300]!r})"
