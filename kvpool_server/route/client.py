"""The client's side of one request."""

import json
from collections.abc import Mapping

from aiohttp import web

from kvpool_server.route.prompts import Json

DONE = b"data: [DONE]"
# These are about one connection, or about a body that the router may have changed.
_NOT_PASSED_ON = frozenset((
    *("connection", "keep-alive", "proxy-authorization", "te", "trailer", "transfer-encoding"),
    *("upgrade", "expect", "host", "accept-encoding", "content-encoding", "content-length"),
))  # fmt: skip


def passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    lowered = ((name.lower(), value) for name, value in headers.items())
    return {name: value for name, value in lowered if name not in _NOT_PASSED_ON}


def error_document(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def error_response(status: int, message: str) -> web.Response:
    return web.json_response(error_document(status, message), status=status)


class Client:
    """Sends nothing before the first event, so that until then any engine can start afresh."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.stream = web.StreamResponse()
        self.has_data = False  # Comments, which keep a connection open, are none.

    @property
    def has_begun(self) -> bool:
        return self.stream.prepared

    async def send(self, event: bytes, headers: Mapping[str, str]) -> None:
        self.has_data |= not event.startswith(b":")
        try:
            if not self.has_begun:
                self.stream.headers.update(headers)
                await self.stream.prepare(self._request)
            await self.stream.write(event + b"\n\n")
        except ConnectionError:  # aiohttp's own would pass for a fault of the engine.
            raise ClientLeft from None

    async def end(self, status: int, body: bytes, headers: Mapping[str, str]) -> web.StreamResponse:
        """Once a stream has begun, a whole response can only be an error."""
        if not self.has_begun:
            return web.Response(status=status, body=body, headers=headers)
        return await self.fail(502, f"an engine refused to go on: {body.decode(errors='replace')}")

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        if not self.has_begun:
            return error_response(status, message)
        for event in (b"data: " + json.dumps(error_document(status, message)).encode(), DONE):
            await self.send(event, {})
        return self.stream


class ClientLeft(Exception):
    pass
