"""Writes the HTTP response to one client: whole, streamed, or an error in its API's format."""

import asyncio
import json
import math
import time
from collections.abc import Mapping

from aiohttp import ClientResponse, web

from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.errors import ClientDisconnected, RequestFailed
from kvpool_server.route.prefixes import Json

DONE_EVENT = b"data: [DONE]"
# A client that takes nothing for this long is disconnected, which frees its request's memory.
_WRITE_TIMEOUT_S = 60.0
_CHUNK_BYTES = 256 << 10
# These describe one connection, or a body that the router may have changed.
_UNFORWARDED_HEADERS = frozenset((
    *("connection", "keep-alive", "proxy-authorization", "te", "trailer", "transfer-encoding"),
    *("upgrade", "expect", "host", "accept-encoding", "content-encoding", "content-length"),
))  # fmt: skip
_ANTHROPIC_ERRORS = {404: "not_found_error", 413: "request_too_large"}


def forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that a proxy should forward, with their names in lower case."""
    return {
        name.lower(): value
        for name, value in headers.items()
        # aiohttp refuses to send a value that is not text.
        if name.lower() not in _UNFORWARDED_HEADERS and value.replace("\t", "").isprintable()
    }


def reply_headers(headers: Mapping[str, str], engine_url: str) -> dict[str, str]:
    """The headers for the client, given those of an engine's reply."""
    return forwarded_headers(headers) | {"x-kvpool-engine": engine_url}


class ResponseWriter:
    """The response to one request.

    It sends no headers before the first bytes, so until then the request can restart on any engine.
    """

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response = web.StreamResponse()
        self.status = 200  # It is that of the error, if one ends a stream.
        self.began_at: float | None = None
        self.is_complete = False  # A client may disconnect as soon as it has a stream's last event.
        self.last_data_at = -math.inf  # Keep-alive comments are not data.
        self._has_events = False
        self._num_data_events = 0

    @property
    def has_sent_data(self) -> bool:
        return self.last_data_at > -math.inf

    async def send_event(self, event: bytes, headers: Mapping[str, str]) -> None:
        """Send one server-sent event. `headers` are used only with the first."""
        self._has_events = True
        if not event.startswith(b":"):
            self.last_data_at = time.monotonic()
            self._num_data_events += 1
        await self._write(200, event + b"\n\n", headers)

    async def send_part(
        self, status: int, data: bytes | bytearray, headers: Mapping[str, str]
    ) -> None:
        """Send the next bytes of a reply. `status` and `headers` are used only with the first."""
        self.last_data_at = time.monotonic()
        await self._write(status, data, headers)

    async def send_as_it_arrives(
        self, reply: ClientResponse, start: bytes | bytearray, headers: Mapping[str, str]
    ) -> None:
        """Pass on an engine's reply, of which `start` has been read already."""
        await self.send_part(reply.status, start, headers)
        async for chunk in reply.content.iter_any():
            await self.send_part(reply.status, chunk, headers)

    async def send_whole(
        self, status: int, body: bytes | bytearray, headers: Mapping[str, str]
    ) -> None:
        """Send a reply that is not a stream. If a stream has begun, it can only be an error."""
        if self.response.prepared:
            text = body[:1000].decode(errors="replace")
            raise RequestFailed(502, f"an engine refused to go on: {text}")
        self.response.content_length = len(body)
        await self.send_part(status, body, headers)

    async def send_error(self, error: RequestFailed) -> None:
        """End the response with an error: a status, or a last event if a stream has begun."""
        document = self._error_document(error)
        if not self.response.prepared:
            if not self._request.content.is_eof():
                self.response.force_close()
            headers = {"content-type": "application/json"}
            await self.send_whole(error.status, json.dumps(document).encode(), headers)
        elif self._has_events:
            await self.send_event(self._error_events(document), {})
        else:
            self._disconnect()  # Nothing else tells the client that its reply is incomplete.
        self.status = error.status

    def _error_document(self, error: RequestFailed) -> Json:
        status, message = error.status, str(error)
        if self._request.path.startswith(GenerationApi.MESSAGES.value):
            kind = "invalid_request_error" if status < 500 else "api_error"
            details = {"type": _ANTHROPIC_ERRORS.get(status, kind), "message": message}
            return {"type": "error", "error": details}
        kind = "invalid_request_error" if status < 500 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    def _error_events(self, document: Json) -> bytes:
        if self._request.path == GenerationApi.RESPONSES.value:
            # The API puts the details in the event itself, but OpenAI's client looks for `error`.
            event = {"type": "error", "code": "server_error"}
            document |= document["error"] | event | {"sequence_number": self._num_data_events}
        data = b"data: " + json.dumps(document).encode()
        return b"event: error\n" + data if "type" in document else data + b"\n\n" + DONE_EVENT

    async def _write(
        self, status: int, data: bytes | bytearray, headers: Mapping[str, str]
    ) -> None:
        try:
            if not self.response.prepared:
                self.status, self.began_at = status, time.monotonic()
                self.response.set_status(status)
                self.response.headers.update(headers)
                await self.response.prepare(self._request)
            size_bytes = 0 if self._request.method == "HEAD" else len(data)
            for start in range(0, size_bytes, _CHUNK_BYTES):
                timer = asyncio.get_running_loop().call_later(_WRITE_TIMEOUT_S, self._disconnect)
                try:
                    await self.response.write(data[start : start + _CHUNK_BYTES])
                finally:
                    timer.cancel()
        except ConnectionError:  # aiohttp's error would be mistaken for a failure of the engine.
            raise ClientDisconnected from None

    def _disconnect(self) -> None:
        if transport := self._request.transport:
            transport.abort()
