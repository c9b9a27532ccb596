"""Writes the HTTP response to one client: whole, streamed, or an error in OpenAI's format."""

import json
from collections.abc import Mapping

from aiohttp import web

from kvpool_server.route.prefixes import Json

DONE_EVENT = b"data: [DONE]"
# These describe one connection, or a body that the router may have changed.
_UNFORWARDED_HEADERS = frozenset((
    *("connection", "keep-alive", "proxy-authorization", "te", "trailer", "transfer-encoding"),
    *("upgrade", "expect", "host", "accept-encoding", "content-encoding", "content-length"),
))  # fmt: skip


class ClientDisconnected(Exception):
    """The client closed its connection before the response ended."""


def forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that a proxy should forward, with their names in lower case."""
    lowered = ((name.lower(), value) for name, value in headers.items())
    return {name: value for name, value in lowered if name not in _UNFORWARDED_HEADERS}


def error_document(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def error_response(status: int, message: str) -> web.Response:
    return web.json_response(error_document(status, message), status=status)


class ResponseWriter:
    """The response to one request.

    It sends no headers before the first event, so until then the request can restart on any engine.
    """

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.stream = web.StreamResponse()
        self.has_sent_data = False  # Keep-alive comments do not count.

    async def send_event(self, event: bytes, headers: Mapping[str, str]) -> None:
        """Send one server-sent event. `headers` are used only with the first."""
        if not event.startswith(b":"):
            self.has_sent_data = True
        try:
            if not self.stream.prepared:
                self.stream.headers.update(headers)
                await self.stream.prepare(self._request)
            await self.stream.write(event + b"\n\n")
        except ConnectionError:  # aiohttp's error would be mistaken for a failure of the engine.
            raise ClientDisconnected from None

    async def send_whole(
        self, status: int, body: bytes, headers: Mapping[str, str]
    ) -> web.StreamResponse:
        """Forward a reply that is not a stream. If a stream has begun, it can only be an error."""
        if not self.stream.prepared:
            return web.Response(status=status, body=body, headers=headers)
        message = f"an engine refused to go on: {body.decode(errors='replace')}"
        return await self.send_error(502, message)

    async def send_error(self, status: int, message: str) -> web.StreamResponse:
        """End the response with an error: a status, or a last event if a stream has begun."""
        if not self.stream.prepared:
            return error_response(status, message)
        await self.send_event(b"data: " + json.dumps(error_document(status, message)).encode(), {})
        await self.send_event(DONE_EVENT, {})
        return self.stream
