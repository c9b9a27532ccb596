"""Sends one request to an engine, and then to others until the client has its response."""

import json
import logging

import aiohttp
from aiohttp import web

from kvpool_server.route import handover, replies
from kvpool_server.route.engines import CrashCounter, EngineClient, EngineFailed, TooManyCrashes
from kvpool_server.route.prefixes import Json, prefixes_of
from kvpool_server.route.response_writer import DONE_EVENT, ResponseWriter, forwarded_headers
from kvpool_server.route.resumable import ResumableResponse, ResumeError, is_resumable
from kvpool_server.route.selector import EngineSelector
from kvpool_server.route.tokenizer import drop_unfinished_character

logger = logging.getLogger(__name__)

NO_ENGINE = "no engine answers. Start one, or correct the router's --engine."
_DATA_PREFIX = b"data: "


class RequestRelay:
    """One client request, from its hand-over through each attempt on an engine.

    It moves to another engine when one fails or gives the request back.
    """

    def __init__(self, selector: EngineSelector, request: web.Request, body: Json) -> None:
        self._selector = selector
        self._path = request.path
        self._headers = forwarded_headers(request.headers) | {"content-type": "application/json"}
        self._body = body
        self._prompt = prefixes_of(body)
        self._writer = ResponseWriter(request)
        is_chat = self._path.endswith("/chat/completions")
        self._resumable = ResumableResponse(body, is_chat) if is_resumable(body, is_chat) else None
        self._response_id = ""  # From the latest attempt.
        self._is_handed_over = False
        self._crashes = CrashCounter()

    async def run(self) -> web.StreamResponse:
        try:
            return await self._try_engines()
        except (ResumeError, TooManyCrashes) as error:
            return await self._writer.send_error(502, str(error))

    async def _try_engines(self) -> web.StreamResponse:
        candidates = list(self._selector.decoders)  # Those that have not failed this request.
        gave_back: EngineClient | None = None
        last_failure = ""
        await self._prefill(self._path, self._body)
        while candidates:
            preferred = [e for e in candidates if e.is_up and e is not gave_back]
            engine = await self._selector.choose(
                preferred or candidates, self._prompt, self._headers, self._body_so_far()
            )
            try:
                with self._selector.track_request(engine, self._prompt):
                    response = await self._attempt(engine)
                if self._response_id:
                    locality = self._selector.locality
                    locality.refresh_location(engine, self._headers, self._response_id)
                if response is not None:
                    return response
                gave_back = engine
                await self._ensure_blocks_are_saved(engine)
            except EngineFailed as error:
                logger.warning("engine %s failed a request: %s", engine.url, error)
                self._crashes.record_failure(engine, error)
                candidates.remove(engine)
                last_failure = f"{engine.url} was tried last: {error}"
                if self._writer.has_sent_data and not self._can_resume():
                    return await self._writer.send_error(
                        502, "the engine failed. Send the request again."
                    )
        return await self._writer.send_error(503, f"{NO_ENGINE} {last_failure}")

    async def _attempt(self, engine: EngineClient) -> web.StreamResponse | None:
        """Send the request to an engine. Returns None if the engine gave it back."""
        self._response_id = ""
        body = self._body
        if self._resumable:
            await drop_unfinished_character(engine, self._headers, self._resumable.token_ids)
            body = self._resumable.next_request()
        if self._is_handed_over:
            body = handover.with_handover_mark(body)
        data = json.dumps(body).encode()
        async with engine.call("POST", self._path, self._headers, data) as reply:
            headers = forwarded_headers(reply.headers) | {"x-kvpool-engine": engine.url}
            if reply.content_type == "text/event-stream":
                return await self._forward_stream(engine, reply, headers)
            content = await reply.read()
        is_unavailable = reply.status in (502, 503, 504)
        if is_unavailable or (reply.status >= 500 and not await engine.check_health()):
            raise EngineFailed(f"its status is {reply.status}, with {content[:300]!r}")
        if content and reply.ok:
            replies.check_not_aborted(content)
            rewritten = self._rewrite(content)
            if rewritten is None:
                return None
            content = rewritten
        return await self._writer.send_whole(reply.status, content, headers)

    async def _forward_stream(
        self, engine: EngineClient, reply: aiohttp.ClientResponse, headers: dict[str, str]
    ) -> web.StreamResponse | None:
        """Forward an engine's events. Returns None if the engine gave the request back."""
        is_done = False
        async for event in replies.read_events(reply):
            if event == DONE_EVENT:
                is_done = True
            elif event.startswith(_DATA_PREFIX + b'{"error"') and not await engine.check_health():
                break
            elif not event.startswith(_DATA_PREFIX):
                await self._writer.send_event(event, headers)
            elif data := self._rewrite(event.removeprefix(_DATA_PREFIX)):
                await self._writer.send_event(_DATA_PREFIX + data, headers)
        if self._resumable and self._resumable.is_given_back:
            return None
        if not is_done:
            raise EngineFailed("its stream broke off")
        await self._writer.send_event(DONE_EVENT, headers)
        return self._writer.stream

    def _rewrite(self, data: bytes) -> bytes | None:
        """Record a JSON document's id, and return it as the client should see it, if at all."""
        if self._response_id and not self._resumable:
            return data
        try:
            document = json.loads(data)
            self._response_id = str(document.get("id", ""))
        except (ValueError, AttributeError):
            raise EngineFailed("it sent something other than a JSON object") from None
        if not self._resumable or "error" in document:
            return data
        shown = self._resumable.merge(document)
        return None if shown is None else json.dumps(shown, separators=(",", ":")).encode()

    async def _prefill(self, path: str, body: Json) -> None:
        if self._selector.prefillers:
            self._is_handed_over = await handover.prefill(
                self._selector, path, self._headers, body, self._prompt, self._crashes
            )

    async def _ensure_blocks_are_saved(self, gave_back: EngineClient) -> None:
        """Wait for the blocks of a request that was given back. If any are lost, prefill again."""
        logger.info("engine %s gave %r back", gave_back.url, self._response_id)
        if not await handover.wait_until_saved(self._selector.pool, self._response_id):
            await self._prefill("/v1/completions", self._body_so_far())

    def _body_so_far(self) -> Json:
        """A request whose prompt is the original one, followed by any output so far."""
        if not (self._resumable and self._resumable.token_ids):
            return self._body
        kept = {name: self._body[name] for name in ("model", "cache_salt") if name in self._body}
        return kept | {"prompt": self._resumable.prompt_ids + self._resumable.token_ids}

    def _can_resume(self) -> bool:
        """Whether another engine can continue a stream that the client has partly received."""
        response = self._resumable
        if response is None or not response.prompt_ids:
            return False
        return not response.is_finished and not response.has_reasoning
