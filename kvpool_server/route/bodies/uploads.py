"""Receives requests' bodies, and bounds the memory that they take."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvpool_server.route.errors import ClientDisconnected, RequestFailed

MAX_BODY_BYTES = 64 << 20
LARGE_BODY_BYTES = 4 << 20
# A body never waits before it has this size. A connection's buffers hold as much anyway.
_FREE_BYTES = 64 << 10
_ORDINARY_BYTES = 1 << 20  # Only a smaller body may use the last part of the total.
_MAX_WAITING_UPLOADS = 512
_POLL_INTERVAL_S = 0.1
_TOO_LARGE = f"a request takes at most {MAX_BODY_BYTES >> 20} MiB. Send media by URL."
_NO_ROOM = "the router's memory for requests is full. Try again, or run more routers."
_DROPPED = (
    "the engine did not finish, and the router had no memory left to keep the request for another. "
    "Send it again, or run more routers."
)


class BodyLimits(NamedTuple):
    """An upload waits while the router holds this much."""

    unfinished_bytes: int
    total_bytes: int  # With the bodies that have arrived, which are kept for a retry.


@dataclass(frozen=True)
class UploadRules:
    """How much memory bodies may take, and for how long."""

    large: BodyLimits = BodyLimits(256 << 20, 768 << 20)  # noqa: RUF009 (it is immutable)
    # These are higher, so that large bodies cannot make small ones wait.
    small: BodyLimits = BodyLimits(384 << 20, 1024 << 20)  # noqa: RUF009
    max_wait_s: float = 30.0  # For room.
    max_silence_s: float = 30.0
    # While other uploads wait for room, one is ended if its client is silent for this long,
    contended_silence_s: float = 1.0
    # or has been for this long in all.
    contended_total_s: float = 5.0


class Upload:
    """One request's body, while it arrives and for as long as it may be sent to an engine."""

    def __init__(self, budget: "UploadBudget") -> None:
        self.data = bytearray()
        self.is_finished = False
        self._budget = budget
        self._is_released = False
        self._declared_bytes = 0
        self._waited_s = 0.0  # For the client, and not for room.

    @property
    def is_large(self) -> bool:
        return max(self._declared_bytes, len(self.data)) > LARGE_BODY_BYTES

    async def receive(self, request: web.BaseRequest) -> None:
        """Read the whole body into `data`. Raises RequestFailed."""
        self._declared_bytes = request.content_length or 0
        if self._declared_bytes > MAX_BODY_BYTES:
            raise RequestFailed(413, _TOO_LARGE)
        while chunk := await self._next_chunk(request):
            if len(self.data) + len(chunk) > MAX_BODY_BYTES:
                raise RequestFailed(413, _TOO_LARGE)
            if len(self.data) + len(chunk) > _FREE_BYTES:
                await self._budget.wait_for_room(self)
            self.data += chunk
            self._budget.add(len(chunk))
        self._finish()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[Callable[[], None]]:
        """Yields a function to call once an engine has the whole body.

        From then until the attempt ends, the body is spare: it is kept only for a retry, and is
        dropped if another upload needs its room.
        """
        is_running = True

        def on_sent() -> None:
            if is_running and not self._is_released:
                self._budget.spare[self] = len(self.data)

        try:
            yield on_sent
        finally:
            is_running = False
            self._budget.spare.pop(self, None)

    def check_kept(self) -> None:
        """Raises RequestFailed if the body is no longer there for another attempt."""
        if self._is_released:
            raise RequestFailed(503, _DROPPED)

    def release(self) -> None:
        """Empty `data`, and return its memory to the budget."""
        self._finish()
        self._is_released = True
        self._budget.spare.pop(self, None)
        self._budget.total_bytes -= len(self.data)
        self.data.clear()

    def _finish(self) -> None:
        if not self.is_finished:
            self.is_finished = True
            self._budget.finish(self)

    async def _next_chunk(self, request: web.BaseRequest) -> bytes:
        """Returns nothing at the end of the body."""
        rules, started_at = self._budget.rules, time.monotonic()
        try:
            chunk = request.content.read_nowait()
            while not chunk and not request.content.at_eof():
                silence_s = time.monotonic() - started_at
                is_slow = (
                    silence_s > rules.contended_silence_s
                    or self._waited_s + silence_s > rules.contended_total_s
                )
                if silence_s > rules.max_silence_s or (is_slow and self._is_in_the_way()):
                    message = "the request's body arrived too slowly. Send it again."
                    raise RequestFailed(408, message)
                with contextlib.suppress(asyncio.TimeoutError):
                    timeout_s = rules.contended_silence_s / 2
                    chunk = await asyncio.wait_for(request.content.readany(), timeout_s)
        except ConnectionError:
            raise ClientDisconnected from None
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise RequestFailed(400, f"the request's body is not valid HTTP: {error}") from None
        self._waited_s += time.monotonic() - started_at
        return chunk

    def _is_in_the_way(self) -> bool:
        return len(self.data) > _FREE_BYTES and self._budget.is_contended(self)


class UploadBudget:
    """Counts the bytes of all bodies, and makes uploads wait while there are too many.

    It counts the bytes that have arrived, so a Content-Length alone takes nothing from others.
    """

    def __init__(self, rules: UploadRules) -> None:
        self.rules = rules
        self.total_bytes = 0
        self.spare: dict[Upload, int] = {}  # The size of each body that may be dropped.
        self._unfinished_bytes = 0
        self._queues = {is_large: asyncio.Lock() for is_large in (False, True)}
        self._num_waiting = dict.fromkeys(self._queues, 0)
        # One upload may pass the limits. Otherwise unfinished ones could all wait for each other.
        self._exempt: Upload | None = None

    @contextlib.contextmanager
    def upload(self) -> Iterator[Upload]:
        upload = Upload(self)
        try:
            yield upload
        finally:
            upload.release()

    def add(self, size_bytes: int) -> None:
        self.total_bytes += size_bytes
        self._unfinished_bytes += size_bytes

    def finish(self, upload: Upload) -> None:
        self._unfinished_bytes -= len(upload.data)
        if self._exempt is upload:
            self._exempt = None

    def is_contended(self, upload: Upload) -> bool:
        """Whether others wait for its room. Large ones can go on beside small ones, in turn."""
        counts_large = upload.is_large or self._exempt is upload
        return bool(self._num_waiting[False] or self._num_waiting[counts_large])

    async def wait_for_room(self, upload: Upload) -> None:
        """Return once `upload` may grow by one chunk. Raises RequestFailed if that takes long."""
        if self._admit(upload):
            return
        is_large = upload.is_large
        if self._num_waiting[is_large] >= _MAX_WAITING_UPLOADS:
            raise RequestFailed(503, _NO_ROOM)
        self._num_waiting[is_large] += 1
        try:
            await asyncio.wait_for(self._wait_in_turn(upload), self.rules.max_wait_s)
        except asyncio.TimeoutError:
            raise RequestFailed(503, _NO_ROOM) from None
        finally:
            self._num_waiting[is_large] -= 1

    async def _wait_in_turn(self, upload: Upload) -> None:
        async with self._queues[upload.is_large]:
            while not self._admit(upload):
                await asyncio.sleep(_POLL_INTERVAL_S)

    def _admit(self, upload: Upload) -> bool:
        limits = self.rules.large if upload.is_large else self.rules.small
        max_total_bytes = limits.total_bytes
        if len(upload.data) > _ORDINARY_BYTES:
            max_total_bytes = (max_total_bytes + self.rules.large.total_bytes) // 2
        while self.spare and self.total_bytes >= max_total_bytes:
            max(self.spare, key=self.spare.__getitem__).release()
        if self.total_bytes < max_total_bytes:
            if self._unfinished_bytes < limits.unfinished_bytes:
                return True
            self._exempt = self._exempt or upload
        return self._exempt is upload
