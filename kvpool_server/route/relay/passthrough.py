"""Sends a request to an engine unchanged, for the routes that have no prefix to go by."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import quote

import aiohttp
from aiohttp import web

from kvpool_server.route.bodies.body import OutgoingBody
from kvpool_server.route.bodies.uploads import Upload
from kvpool_server.route.engines.client import EngineClient, parse_object, read_past
from kvpool_server.route.errors import EngineFailed, RequestFailed
from kvpool_server.route.prefixes import PromptPrefixes
from kvpool_server.route.relay import replies
from kvpool_server.route.relay.failover import Failover
from kvpool_server.route.relay.response_writer import (
    ResponseWriter,
    forwarded_headers,
    reply_headers,
)
from kvpool_server.route.relay.stored_responses import unavailable_message
from kvpool_server.route.selector import EngineSelector


def target_of(request: web.Request, path: str) -> str:
    """`path` with the request's query, as it is sent to an engine."""
    query = quote(request.rel_url.raw_query_string, safe="%&=+[]", errors="replace")
    return f"{path}?{query}" if query else path


class PassthroughRelay:
    """One such request. `path` is its percent-encoded path on an engine."""

    def __init__(
        self, selector: EngineSelector, request: web.Request, writer: ResponseWriter, path: str
    ) -> None:
        self._selector = selector
        self._method = "POST" if request.method == "POST" else "GET"
        self._target = target_of(request, path)
        self._headers = forwarded_headers(request.headers)
        self._writer = writer
        self._upload: Upload | None = None

    async def compute(self, upload: Upload) -> None:
        """Have the least loaded engine that is awake answer."""
        self._upload = upload
        await self._try_engines(self._selector.least_loaded)

    async def look_up(self, owner: EngineClient | None = None) -> None:
        """Have `owner`, or any engine, answer from memory. It can do that while it sleeps."""

        def first_of(engines: list[EngineClient]) -> EngineClient | None:
            return min(engines, key=lambda e: (not e.is_up, e.is_asleep), default=None)

        await self._try_engines(first_of, owner)

    async def _try_engines(
        self,
        choose: Callable[[list[EngineClient]], EngineClient | None],
        owner: EngineClient | None = None,
    ) -> None:
        failover = Failover()
        while True:
            engines = [owner] if owner else self._selector.roster.decoders
            if not (engine := choose(failover.untried(engines))):
                raise failover.give_up(engines, unavailable_message(owner) if owner else "")
            try:
                with contextlib.ExitStack() as stack:
                    body = None
                    if upload := self._upload:
                        stack.enter_context(self._selector.track_request(engine, PromptPrefixes()))
                        on_sent = stack.enter_context(upload.attempt())
                        body = replace(OutgoingBody.of_bytes(upload.data), on_sent=on_sent)
                    return await self._attempt(engine, body)
            except EngineFailed as error:
                failover.record(engine, error)
                if self._writer.has_sent_data:
                    raise RequestFailed(502, "the engine failed in mid-answer") from None
                if self._upload:
                    self._upload.check_kept()

    async def _attempt(self, engine: EngineClient, body: OutgoingBody | None) -> None:
        writer = self._writer
        async with engine.call(
            self._method, self._target, self._headers, body, lambda: writer.last_data_at
        ) as reply:
            headers = reply_headers(reply.headers, engine.url)
            is_stream = reply.content_type == "text/event-stream"
            content = await read_past(reply, 0 if is_stream else replies.MAX_CHECKED_BYTES)
            await replies.check_status(engine, reply.status, content)
            if not content or not (is_stream or len(content) > replies.MAX_CHECKED_BYTES):
                if reply.ok and self._target.startswith("/v1/completions/render"):
                    parse_object(b'{"prompts": ' + content + b"}")  # This answer is a list.
                elif reply.ok and self._should_be_json(reply):
                    parse_object(content)
                return await writer.send_whole(reply.status, content, headers)
            if self._upload:
                self._upload.release()
            await writer.send_as_it_arrives(reply, content, headers)

    def _should_be_json(self, reply: aiohttp.ClientResponse) -> bool:
        """A transcript can be plain text, and embeddings can be raw bytes."""
        if self._target.startswith("/v1/audio/"):
            return reply.content_type == "application/json"
        return reply.headers.get("content-type") != "application/octet-stream"
