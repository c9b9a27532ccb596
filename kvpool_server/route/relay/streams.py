"""Reads a streamed answer as server-sent events, and checks that it is whole and well formed."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.engines.client import HTTP_ERRORS, EngineClient
from kvpool_server.route.errors import EngineFailed, MalformedReply
from kvpool_server.route.prefixes import Json
from kvpool_server.route.relay import replies

# It is longer than the router takes to notice that an engine is asleep.
_MAX_HOLD_S = 2.0
_FINISH = re.compile(rb'"finish_reason": ?"')
_ONLY_ROLE = re.compile(rb'"delta": ?\{"role": ?"\w+", ?"content": ?""\}')
_OPENING_TYPES = ("message_start", "response.created", "response.queued", "response.in_progress")
_CLOSING_TYPES = ("message_stop", "response.completed", "response.incomplete", "response.failed")


@dataclass
class StreamEvent:
    """One server-sent event."""

    raw: bytes
    kind: str  # Its name, or else the `type` in its data.
    data: bytes | None  # A keep-alive comment has none.
    document: Json | None = None  # The data, if that was parsed.
    is_last: bool = False

    @property
    def is_done(self) -> bool:
        return self.data == b"[DONE]"

    @property
    def is_error(self) -> bool:
        return self.kind == "error" or bool(self.document and self.document.get("error"))


class AnswerStream:
    """One engine's streamed answer. With `must_parse`, even long events get a `document`."""

    def __init__(
        self,
        engine: EngineClient,
        reply: aiohttp.ClientResponse,
        api: GenerationApi,
        must_parse: bool,
    ) -> None:
        self._engine = engine
        self._splitter = _EventSplitter(reply.content)
        self._api = api
        self._must_parse = must_parse
        self._has_output = False
        self._has_ending = False  # An event has said why the answer ends.
        self._is_complete = False

    async def events(self) -> AsyncIterator[StreamEvent]:
        """Yield the events. Raises EngineFailed if the answer is aborted, malformed or cut off.

        The first events hold no output. They are held back for a moment, so that the request can
        restart on any engine if this one fails before its first token.
        """
        held: list[StreamEvent] = []
        while True:
            try:
                raw = await self._next_raw(_MAX_HOLD_S if held else None)
            except _NothingYet:
                while held:
                    yield held.pop(0)
                continue
            if raw is None:
                break
            event = self._parse(raw)
            if event.data is None:
                if raw.startswith(b":"):
                    yield event
                continue
            if event.is_error and not await self._engine.check_health():
                raise EngineFailed(f"it is down, and sent {event.data[:300]!r}")
            self._check(event)
            event.is_last = self._is_complete
            held.append(event)
            if self._has_output or not (event.kind in _OPENING_TYPES or _ONLY_ROLE.search(raw)):
                self._has_output = True
                while held:
                    yield held.pop(0)
        if not self._is_complete:
            raise MalformedReply("its stream broke off")

    async def _next_raw(self, timeout_s: float | None) -> bytes | None:
        try:
            return await asyncio.wait_for(self._splitter.next_event(), timeout_s)
        except asyncio.TimeoutError:
            if timeout_s is None:
                raise
            raise _NothingYet from None
        except HTTP_ERRORS:
            if self._is_complete:
                return None
            raise

    def _parse(self, raw: bytes) -> StreamEvent:
        kind, lines = "", []
        for line in raw.split(b"\n"):
            name, _, value = line.partition(b":")
            if name == b"data":
                lines.append(value.removeprefix(b" "))
            elif name == b"event":
                kind = value.strip().decode(errors="replace")
            elif name not in (b"", b"id", b"retry"):
                raise MalformedReply(f"it sent {line[:100]!r}, which is not a server-sent event")
        event = StreamEvent(raw, kind, b"\n".join(lines) if lines else None)
        if event.data is not None and not event.is_done:
            event.document = replies.read_document(self._api, event.data, self._must_parse)
            event.kind = kind or str((event.document or {}).get("type", ""))
        return event

    def _check(self, event: StreamEvent) -> None:
        document = event.document or {}
        if self._api.has_choices:
            self._has_ending |= event.is_error or bool(_FINISH.search(event.raw))
            is_only_usage = document.get("choices") == [] and document.get("usage")
            # If vLLM aborts a request before its first token, it sends no finish reason.
            if not self._has_ending and (event.is_done or is_only_usage):
                raise EngineFailed("it ended the stream without an answer")
            self._is_complete |= event.is_done
            return
        if self._is_aborted(event.kind, document):
            raise EngineFailed("it aborted the request")
        self._is_complete |= event.is_error or event.kind in _CLOSING_TYPES

    def _is_aborted(self, kind: str, document: Json) -> bool:
        response, delta, usage = (document.get(name) for name in ("response", "delta", "usage"))
        if kind in _CLOSING_TYPES and isinstance(response, dict):
            return replies.is_aborted(self._api, response)
        if kind == "message_delta" and isinstance(delta, dict) and isinstance(usage, dict):
            # Before the first token, vLLM reports an abort as a normal end.
            is_empty = not self._has_output and usage.get("output_tokens") == 0
            return is_empty or not delta.get("stop_reason")
        return False


class _NothingYet(Exception):
    """No event arrived in time."""


class _EventSplitter:
    """Cuts a stream into events. One can be long: the first may hold every token of the prompt."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content
        self._whole: deque[bytes] = deque()
        self._rest = bytearray()

    async def next_event(self) -> bytes | None:
        """Returns None at the end of the stream. Cancelling it loses nothing."""
        while not self._whole:
            if not (data := await self._content.readany()):
                return None
            searched = max(0, len(self._rest) - 1)
            self._rest += data.replace(b"\r", b"")  # Lines may end with CRLF.
            if (end := self._rest.rfind(b"\n\n", searched)) >= 0:
                events = bytes(self._rest[:end]).split(b"\n\n")
                self._whole.extend(filter(None, (event.strip(b"\n") for event in events)))
                del self._rest[: end + 2]
            elif len(self._rest) > replies.MAX_REPLY_BYTES:
                raise MalformedReply("it sent an event with no end")
        return self._whole.popleft()
