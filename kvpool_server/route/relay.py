"""Takes one request to an engine, and on to others until it is answered."""

import json
import logging

import aiohttp
from aiohttp import web

from kvpool_server.route import handover, replies
from kvpool_server.route.answer import Answer, BrokenAnswer, is_resumable
from kvpool_server.route.client import DONE, Client, passed_on
from kvpool_server.route.engines import DeadlyRequest, Deaths, Engine, EngineFailed
from kvpool_server.route.fleet import Fleet
from kvpool_server.route.prompts import Json, read_prompt
from kvpool_server.route.tokens import drop_unfinished_character

logger = logging.getLogger(__name__)

NO_ENGINE = "no engine answers. Start one, or correct the router's --engine."
_DATA = b"data: "


class Relay:
    def __init__(self, fleet: Fleet, request: web.Request, body: Json) -> None:
        self._fleet, self._body, self._path = fleet, body, request.path
        self._client, self._prompt = Client(request), read_prompt(body)
        self._headers = passed_on(request.headers) | {"content-type": "application/json"}
        is_chat = self._path.endswith("/chat/completions")
        self._answer = Answer(body, is_chat) if is_resumable(body, is_chat) else None
        self._response_id = ""  # The latest engine's.
        self._is_handed_over = False
        self._deaths = Deaths()

    async def run(self) -> web.StreamResponse:
        try:
            return await self._try_engines()
        except (BrokenAnswer, DeadlyRequest) as error:
            return await self._client.fail(502, str(error))

    async def _try_engines(self) -> web.StreamResponse:
        untried, giver, fault = list(self._fleet.decoders), None, ""
        await self._prefill(self._path, self._body)
        while untried:
            others = [engine for engine in untried if engine.is_up and engine is not giver]
            engine = await self._fleet.choose(
                others or untried, self._prompt, self._headers, self._prompt_so_far()
            )
            try:
                with self._fleet.serving(engine, self._prompt):
                    response = await self._attempt(engine)
                if self._response_id:
                    self._fleet.locality.learn(engine, self._headers, self._response_id)
                if response is not None:
                    return response
                giver = engine
                await self._await_blocks(giver)
            except EngineFailed as error:
                logger.warning("engine %s failed a request: %s", engine.url, error)
                self._deaths.note(engine, error)
                untried.remove(engine)
                fault = f"{engine.url} was tried last: {error}"
                if self._client.has_data and not self._can_go_on():
                    return await self._client.fail(
                        502, "the engine failed. Send the request again."
                    )
        return await self._client.fail(503, f"{NO_ENGINE} {fault}")

    async def _attempt(self, engine: Engine) -> web.StreamResponse | None:
        """None if the engine gave the request back."""
        body, self._response_id = self._body, ""
        if self._answer:
            await drop_unfinished_character(engine, self._headers, self._answer.token_ids)
            body = self._answer.next_request()
        data = json.dumps(handover.marked(body) if self._is_handed_over else body).encode()
        async with engine.call("POST", self._path, self._headers, data) as reply:
            headers = passed_on(reply.headers) | {"x-kvpool-engine": engine.url}
            if reply.content_type == "text/event-stream":
                return await self._stream(engine, reply, headers)
            whole: bytes | None = await reply.read()
        if reply.status in (502, 503, 504) or (reply.status >= 500 and not await engine.check()):
            raise EngineFailed(f"its status is {reply.status}, with {(whole or b'')[:300]!r}")
        if whole and reply.ok:
            replies.check_not_aborted(whole)
            whole = self._take(whole)
        return None if whole is None else await self._client.end(reply.status, whole, headers)

    async def _stream(
        self, engine: Engine, reply: aiohttp.ClientResponse, headers: dict[str, str]
    ) -> web.StreamResponse | None:
        is_done = False
        async for event in replies.events(reply):
            if event == DONE:
                is_done = True
            elif event.startswith(_DATA + b'{"error"') and not await engine.check():
                break
            elif not event.startswith(_DATA):
                await self._client.send(event, headers)
            elif data := self._take(event.removeprefix(_DATA)):
                await self._client.send(_DATA + data, headers)
        if self._answer and self._answer.is_given_back:
            return None
        if not is_done:
            raise EngineFailed("its stream broke off")
        await self._client.send(DONE, headers)
        return self._client.stream

    def _take(self, data: bytes) -> bytes | None:
        if self._response_id and not self._answer:
            return data
        try:
            document = json.loads(data)
            self._response_id = str(document.get("id", ""))
        except (ValueError, AttributeError):
            raise EngineFailed("it sent something other than a JSON object") from None
        if not self._answer or "error" in document:
            return data
        shown = self._answer.take(document)
        return None if shown is None else json.dumps(shown, separators=(",", ":")).encode()

    async def _prefill(self, path: str, body: Json) -> None:
        self._is_handed_over = bool(self._fleet.prefillers) and await handover.prefill(
            self._fleet, path, self._headers, body, self._prompt, self._deaths
        )

    async def _await_blocks(self, giver: Engine) -> None:
        logger.info("engine %s gave %r back", giver.url, self._response_id)
        if not await handover.is_saved(self._fleet.pool, self._response_id):
            await self._prefill("/v1/completions", self._prompt_so_far())

    def _prompt_so_far(self) -> Json:
        if not (self._answer and self._answer.token_ids):
            return self._body
        kept = {name: self._body[name] for name in ("model", "cache_salt") if name in self._body}
        return kept | {"prompt": self._answer.prompt_ids + self._answer.token_ids}

    def _can_go_on(self) -> bool:
        answer = self._answer
        return bool(
            answer and answer.prompt_ids and not answer.is_finished and not answer.has_reasoning
        )
